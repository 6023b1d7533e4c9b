import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te import TurbineError

OUT_OF_RANGE = "out of range|a check in the model failed"
INDEXINGS = {
    "rows": lambda x, i: x[i],
    "middle": lambda x, i: x[:, i],
    "adjacent": lambda x, i: x[:, i[:, None], i],
    "apart": lambda x, i: x[i, :, i],
    "column": lambda x, i: x[:, 1, 2].abs()[i.flip(0)[torch.arange(i.shape[0])]],
    "index_select": lambda x, i: x.index_select(-1, i),
    "gather": lambda x, i: x.gather(1, i.expand(4, 2, -1)[:, :, :4]),
    "scatter_add": lambda x, i: x[0, 0].scatter_add(0, i, i.float()),
    "index_put": lambda x, i: x.index_put((i, i), torch.tensor(7.0)),
    "index_add": lambda x, i: x.index_add(1, i, x[:, i]),
    "embedding": lambda x, i: nn.functional.embedding(i, x[0]),
    "take": lambda x, i: x[0, 0].take(i),
    "put": lambda x, i: x[0, 0].put(i, i.float(), accumulate=True),
    "scatter": lambda x, i: x[0, 0].scatter(0, i, 2.0),
    "scatter_reduce": lambda x, i: x[0].scatter_reduce(1, i.expand(4, -1), x[1], "amax", include_self=False),
    "index_copy": lambda x, i: x.index_copy(2, i, x[:, :, i] * 2),
    "index_fill": lambda x, i: x.index_fill(1, i, 3.0),
    "index_reduce": lambda x, i: x[0, 0].index_reduce(0, i, i.float(), "prod"),
    "embedding_bag": lambda x, i: nn.functional.embedding_bag(i, x[0], i[:1] * 0, mode="mean"),
    "nll_loss": lambda x, i: nn.functional.nll_loss(x[0, :1].expand(i.shape[0], 4), i),
    "one_hot": lambda x, i: nn.functional.one_hot(i, 4),
    "max_unpool": lambda x, i: nn.functional.max_unpool1d(x[0, :1, :1], i[None, -1:], 4),
    "select": lambda x, i: x[i[-1].item()],
    "select_scatter": lambda x, i: x.select_scatter(x[0], 1, i[-1].item()),
    "narrow": lambda x, i: x.narrow(0, i[-1].item(), 1),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_indices_are_right_or_refused(deploy, name):
    forward, x = INDEXINGS[name], torch.randn(4, 4, 4)
    run = deploy(Call(forward), x, torch.tensor([0, 1, 2]), dynamic_shapes=((None, {0: Dim("count", min=1, max=4)}),))
    for indices in ([3], [2, 0, 2, 1]):
        assert_same(run, forward, x, torch.tensor(indices))
    for index in (4, -5, 2**40):
        with pytest.raises(TurbineError, match=OUT_OF_RANGE):
            run(x, torch.tensor([0, index]))
    try:
        forward(x, torch.tensor([-1]))
    except (IndexError, RuntimeError):
        with pytest.raises(TurbineError, match=OUT_OF_RANGE):
            run(x, torch.tensor([-1]))
    else:
        assert_same(run, forward, x, torch.tensor([-1]))


def test_a_token_past_the_vocabulary_names_the_table(deploy):
    run = deploy(nn.Sequential(nn.Embedding(10, 3)), torch.tensor([1]))
    with pytest.raises(TurbineError, match=r"from 'input' is out of range for '0.weight', whose size there is 10"):
        run(torch.tensor([10]))


def test_assigning_through_a_mask(deploy):
    def forward(x):
        y = x.clone()
        y[x > 0] = 3
        y[:, x[0, :, 0] < 0] = -1
        return y

    assert_same(deploy(Call(forward), torch.ones(3, 4, 2)), forward, torch.randn(3, 4, 2))


def test_nothing_is_read_from_an_empty_axis(deploy):
    run = deploy(Call(lambda x, i: x[i]), torch.ones(3), torch.tensor([0]), dynamic_shapes=(({0: Dim("n")}, None),))
    with pytest.raises(TurbineError):
        run(torch.ones(0), torch.tensor([0]))
    run = deploy(Call(lambda x, i: x[x > 0][i]), torch.ones(3), torch.tensor([0]))
    assert run(torch.tensor([0.0, 2.0, 3.0]), torch.tensor([1])).item() == 3
    with pytest.raises(TurbineError, match="out of range"):
        run(torch.zeros(3), torch.tensor([0]))


def test_dividing_an_integer_by_zero_is_an_error(deploy):
    def forward(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a % (b[0].item() + 3), 100 % b

    a, b = torch.tensor([7, -7, 2**62 + 1, -(2**62) - 1]), torch.tensor([-2, 2, 3, 3])
    run = deploy(Call(forward), a, b)
    assert_same(run, forward, a, b)
    with pytest.raises(TurbineError, match="divided by zero"):
        run(a, b - 2)
    with pytest.raises(TurbineError, match="divided by zero"):
        run(a, b - 1)
