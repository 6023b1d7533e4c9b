"""Small programs that other exporters get wrong. The right value is eager's, over three calls in a row."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import Call, assert_same


def since_last(self, x):
    y = x - self.last
    self.last.copy_(x)
    return y


def cached(self, x, at):
    self.cache[:, at] = x
    return self.cache.sum(1)


def masked(a, b):
    a[b > 4] = b[b > 4]
    return a


def numbers(x, count, factor, nothing):
    return x * count + factor, x.sum().item(), x.argmax().item(), nothing, 7, 0.5


def vector():
    return (torch.randn(3),)


CASES = {
    "a buffer": (lambda: Call(lambda self, x: x + self.n.add_(1), n=torch.zeros(3)), vector),
    "a parameter": (lambda: Call(lambda self, x: x + self.n.add_(1), n=nn.Parameter(torch.zeros(3))), vector),
    "the last input": (lambda: Call(since_last, last=torch.zeros(3)), vector),
    "a row": (lambda: Call(cached, cache=torch.zeros(3, 5)), lambda: (torch.randn(3), torch.randint(-5, 5, ()))),
    "rows": (lambda: Call(cached, cache=torch.zeros(3, 5)), lambda: (torch.randn(3, 2), torch.randperm(5)[:2])),
    "a mask": (lambda: Call(masked), lambda: tuple(torch.randint(9, (2, 4, 3)))),
    "cond": (
        lambda: Call(
            lambda self, x: torch.cond(x.sum() > 0, self.a, self.b, (x,)), a=nn.Linear(3, 2), b=nn.Linear(3, 2)
        ),
        vector,
    ),
    "bfloat16": (lambda: nn.Linear(64, 64).bfloat16(), lambda: (torch.randn(4, 64).bfloat16(),)),
    "no batch": (lambda: nn.Conv2d(2, 3, 3), lambda: (torch.randn(2, 6, 6),)),
    "numbers": (lambda: Call(numbers), lambda: (torch.randn(3), 3, 0.25, None)),
    "statistics": (lambda: nn.InstanceNorm1d(2, track_running_stats=True), lambda: (torch.randn(3, 2, 5),)),
    "a broadcast mask": (lambda: Call(torch.masked_select), lambda: (torch.randn(3), torch.rand(4, 3) > 0.1)),
}


@pytest.mark.parametrize("name", CASES)
def test_three_calls_match_eager(deploy, name):
    make, inputs = CASES[name]
    model = make()
    run = deploy(model, *inputs())
    for _ in range(3):
        assert_same(run, model, *inputs())


def test_a_position_past_a_cache_is_an_error(deploy):
    model = Call(cached, cache=torch.zeros(3, 5))
    run = deploy(model, torch.ones(3), torch.tensor(0))
    for at in (5, -6):
        with pytest.raises(tte.TurbineError, match="out of range"):
            run(torch.ones(3), torch.tensor(at))
    assert_same(run, model, torch.randn(3), torch.tensor(4))


def test_running_statistics_of_an_instance_norm_are_kept(deploy):
    model = Call(lambda self, x: self.norm(x).sum() * 0 + self.norm.running_mean, norm=CASES["statistics"][0]())
    run = deploy(model, torch.ones(3, 2, 5))
    for _ in range(3):
        assert_same(run, model, torch.randn(3, 2, 5))


@pytest.mark.parametrize("kind", ["decoder", "encoder and decoder"])
def test_a_transformers_model_may_return_its_cache(deploy, kind):
    if kind == "decoder":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50))
        names = ["input_ids"]
    else:
        config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=50)
        model, names = transformers.T5ForConditionalGeneration(config), ["input_ids", "decoder_input_ids"]
    shapes = {name: {1: Dim(name, min=2, max=64)} for name in names}
    run = deploy(model.eval(), kwargs={name: torch.randint(50, (1, 4)) for name in names}, dynamic_shapes=shapes)
    kwargs = {name: torch.randint(50, (1, 7 + place)) for place, name in enumerate(names)}
    assert len(tte.compare(model, run, kwargs=kwargs)) >= 5
    cache = model(**kwargs)[1]
    expected = getattr(cache, "self_attention_cache", cache).layers[-1].values
    torch.testing.assert_close(run(**kwargs)[1][-1][1], expected)
