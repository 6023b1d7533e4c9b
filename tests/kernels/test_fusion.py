import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import turbine_te as tte
from tests.support import RECIPES, Call, assert_same, randomized, relative_error
from turbine_te.ops.cache import move_cache


def test_formulas(build):
    formulas = [
        lambda y, x, gain: 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y**3))),
        lambda y, x, gain: (x - y) / (gain + y.abs()) - y * -0.0,
        lambda y, x, gain: functional.leaky_relu(y.unflatten(1, (4, 5)) * gain[:5], 0.3).clamp(-0.1, 0.7),
        lambda y, x, gain: (y.reshape(4, 30) * gain.repeat(2)[:30], y * gain[:6, None]),  # not by column
        lambda y, x, gain: (y[None] + torch.stack([x, x]), (y * gain[0]).bfloat16().float()),
        lambda y, x, gain: ((half := y * 0.5), half + y),
    ]
    layers = nn.ModuleList(nn.Linear(20, 20) for _ in formulas)
    model = Call(
        lambda self, x, gain: [each(layer(x), x, gain) for each, layer in zip(formulas, self.layers, strict=True)],
        layers=layers,
    )
    for layer in layers:  # so that the products are exact, and the rounding to bfloat16 falls the same way
        layer.weight.mul_(64).round_(), layer.bias.round_()
    x, gain = torch.randn(6, 20).mul(16).round() / 128, torch.rand(20) + 1
    x[0, 0] = torch.nan
    assert_same(build(model, x, gain), model, x, gain)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def siblings():
    def block(self, x):
        first, second, third = self.joint(rms_norm(x, self.gain)).split([70, 7, 23], -1)
        normalized = rms_norm(-x, self.gain + 1)
        gate, up = self.doubled(functional.layer_norm(x, [96])).chunk(2, -1)
        return first, second, third, x + self.down(up * functional.silu(gate)), self.q(normalized), self.k(normalized)

    sizes = {"joint": (96, 100), "doubled": (96, 90), "down": (45, 96), "q": (96, 65)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return randomized(Call(block, gain=nn.Parameter(torch.ones(96)), k=nn.Linear(96, 9, bias=False), **layers))


@pytest.mark.parametrize(("recipe", "external"), [(None, False), ("rowwise", True), ("mx", False)])
def test_products_of_the_same_rows_share_a_kernel(build, recipe, external):
    model = tte.quantize(siblings(), RECIPES[recipe]) if recipe else siblings()
    shapes = (({0: Dim("rows", min=2)},),)
    run = build(model, torch.ones(2, 96), dynamic_shapes=shapes, external_params=external)
    assert run.manifest.kernels == {"matmul": 4, "rows": 4 if recipe else 3}
    for rows in (2, 11, 150):
        x = torch.randn(rows, 96)
        for actual, expected in zip(run(x), model(x), strict=True):
            # A code that rounds the other way changes its own row only.
            assert sorted(map(relative_error, actual, expected))[rows * 3 // 4] < 1e-5


@pytest.mark.parametrize("recipe", [None, "rowwise", "mx"])
def test_a_single_row_is_prepared_inside_its_product(build, recipe):
    model, x = tte.quantize(siblings(), RECIPES[recipe]) if recipe else siblings(), torch.randn(1, 96)
    run = build(model, x)
    assert run.manifest.kernels == {"matmul": 4}
    assert_same(run, model, x)


def test_weights_that_are_chosen_at_run_time_join_no_earlier_product(build):
    def products(self, x):
        scores = functional.linear(x, self.weight[:4])
        start = scores.sum(0).argmax().item()
        torch._check(start >= 0), torch._check(start <= 4)
        return scores, functional.linear(x, self.weight.narrow(0, start, 4))

    model, x = Call(products, weight=torch.randn(8, 5)), torch.randn(6, 5)
    run = build(model, x)
    for each in (x, -x):
        assert_same(run, model, each)


def test_constants_that_are_broadcast_are_stored_once(tmp_path):
    def products(self, x):
        filled = torch.full((64, 128, 40), 2.0) + functional.linear(x, self.left[:40, :16])
        return self.left @ x, x.unflatten(1, (2, 64)) @ self.right, filled

    left, right, x = (torch.randint(-3, 4, shape).float() for shape in ((128, 128), (2, 16, 250), (64, 128, 16)))
    model = Call(products, left=left, right=right)
    tte.aot.export(model, x).compile(path := tmp_path / "broadcast.vmfb")
    run = tte.load(path)
    assert run.manifest.kernels == {"batched": 2, "matmul": 1}
    assert path.stat().st_size < 2 * (left.nbytes + right.nbytes)
    assert_same(run, model, x)


def test_spelled_out_norms_and_their_lookalikes(build):
    def norms(x, weight):
        factor, narrow = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1), x.bfloat16()
        return (
            (factor * x * (1 + weight), (x * 2) * factor, x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1)),
            x * ((x * x).mean(1, keepdim=True) + 0.3) ** -0.5 * weight[:, None],
            rms_norm(narrow, weight.bfloat16()),
        )

    x, weight = torch.randn(24, 24), torch.randn(24)
    run = build(Call(norms), x, weight)
    assert run.manifest.kernels == {"rows": 3}
    assert_same(run, Call(norms), x, weight)


def test_a_norm_that_widens_is_not_rounded(build):
    model = Call(lambda x: x.float() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.25))
    x = torch.tensor([[1.0, 3, -2, 0, 0, 3, 2, 1]]).bfloat16()
    torch.testing.assert_close(build(model, x)(x), model(x.float()))


def test_rotary_positions_in_either_layout(build):
    def rotated(x, cos, sin):
        return x * cos + torch.cat([-x[..., 21:], x[..., :21]], -1) * sin

    def layouts(x, cos, sin):
        by_head = [each.expand(2, 3, -1, -1) * torch.arange(3)[:, None, None] for each in (cos, sin)]
        return rotated(x, cos, sin), rotated(x.transpose(1, 2), cos[:, None], sin[:, None]), rotated(x, *by_head)

    inputs = torch.randn(2, 3, 70, 42), torch.randn(70, 42), torch.randn(70, 42)
    run = build(Call(layouts), *inputs)
    assert run.manifest.kernels == {"rotary": 2}
    assert_same(run, Call(layouts), *inputs)


def test_slots_move_whatever_the_types_and_batches(build):
    def moves(cache, move, angles):
        return move_cache(cache[:1], move, angles), move_cache(cache, move)

    inputs = torch.randn(2, 9, 2, 6), torch.tensor([1, 3, 5], dtype=torch.int32), torch.zeros(2).half()
    run = build(Call(moves), *inputs)
    assert run.manifest.kernels == {"eviction": 1}
    assert_same(run, Call(moves), *inputs)
