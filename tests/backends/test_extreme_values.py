"""Infinities, NaN, signed zeros and numbers of every magnitude, which PyTorch's own samples mostly lack."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional

from tests.support import Call, assert_same

MAGNITUDES = [0.0, 1e-30, 1e-6, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2, 2.5, 3, 9.3, 20.1, 80.5, 1001, 1e7, 1e30, math.inf]
FLOATS = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES), math.nan])
INTEGERS = torch.tensor([1, -1, 2, -3, 7, 2**31, -(2**31) - 1, 2**32 + 5, 2**53 + 1, -(2**62) - 1, 2**63 - 1])


def named(owner, names):
    return {name: getattr(owner, name) for name in names.split()}


UNARY = {
    **named(torch, "abs acos acosh asin asinh atan atanh ceil cosh digamma erf erfc erfinv exp exp2 expm1 floor frac"),
    **named(torch, "frexp i0 isfinite isinf lgamma log log10 log1p log2 logit nan_to_num reciprocal relu round rsqrt"),
    **named(torch, "sigmoid sign sinh sqrt square tanh trunc"),
    **named(functional, "celu elu hardshrink hardsigmoid hardswish leaky_relu logsigmoid mish relu6 selu silu"),
    **named(functional, "softplus softshrink softsign"),
    **{f"to the {power}": partial(torch.pow, exponent=power) for power in (0, 3, -2, 0.5, -0.5, 1.7)},
    "gelu": lambda x: functional.gelu(x.clamp(max=1e30)),  # eager makes NaN of infinity
    "tanh gelu": partial(functional.gelu, approximate="tanh"),
    "bool": torch.Tensor.bool,
}
BINARY = {
    **named(torch, "atan2 eq floor_divide fmax fmin ge heaviside hypot isclose logaddexp logical_xor lt maximum"),
    **named(torch, "minimum ne nextafter pow xlogy"),
    # Eager gives NaN where the quotient overflows.
    "remainders": lambda x, y: [op(x, torch.where(y.abs() == 1e-30, 1, y)) for op in (torch.fmod, torch.remainder)],
    "copysign": lambda x, y: torch.copysign(x, y.nan_to_num(1)),  # a NaN's sign is not kept
}
ALONG_ROWS = {
    **named(torch, "all amax amin any argmax argmin cummax cummin cumprod cumsum log_softmax logcumsumexp logsumexp"),
    **named(torch, "mean median nanmedian nansum prod softmax sum"),
    "sort": lambda x, dim: x.sort(dim=dim, stable=True),
    "descending sort": lambda x, dim: x.sort(dim=dim, stable=True, descending=True),
    "topk": lambda x, dim: x.topk(1, dim)[0],
    "scattered maximum": lambda x, dim: x[:, :1].scatter_reduce(dim, torch.zeros_like(x).long(), x, "amax"),
    "adaptive maximum": lambda x, _: functional.adaptive_max_pool1d(x, 1, return_indices=True),
}
WHOLE = {
    **named(torch, "add bitwise_and bitwise_xor eq floor_divide fmod gcd lt maximum minimum mul remainder sub"),
    "clamp": lambda x, y: (x.clamp(min=y), x.clamp(-(2**40), 2**40), x.relu(), x.abs(), x.sign()),
    "by a number": lambda x, y: (-x, -x.int(), x.fmod(2**33 + 1), x % (2**53 + 1), x // (2**31 + 1), 5 - x),
    "shifts": lambda x, y: (x << (y & 63), x >> (y & 63), x >> 3, x << 2),
    "shifts past the width": lambda x, y: (x << y, x >> y, x >> 70, x << 64, x.byte() >> y.byte()),
    "numbers past the type": lambda x, y: (x.byte() == -1, x.char() > 255, x.int() < 2**40),
    "the least integer": lambda x, y: [op(~x, y) for op in (torch.floor_divide, torch.fmod, torch.remainder)],
    "reductions": lambda x, y: (x.sum(0), x.prod(0), x.amax(0), x.amin(0), x.cumsum(0), x.argmax(0), x.sort(0)[0]),
    "product": torch.matmul,
    "bilinear": lambda x, y: functional.bilinear(x[:, :2], y[:, :3], x[:2, :3][None]),
    "average": lambda x, y: functional.avg_pool2d(x[None] >> 3, 2),
    "narrowing": lambda x, y: (x.int(), x.short(), x.byte(), x.byte() + y.char(), x.char() < y.byte(), x.float()),
}


def assert_each_matches(deploy, functions, *inputs, **tolerance):
    model = Call(lambda *inputs: {name: function(*inputs) for name, function in functions.items()})
    actual, expected, wrong = deploy(model, *inputs)(*inputs), model(*inputs), []
    for name in functions:
        try:
            torch.testing.assert_close(actual[name], expected[name], equal_nan=True, **tolerance)
        except AssertionError as error:
            wrong.append(f"{name}: {error}")
    assert not wrong, "\n".join(wrong)


def grid(values):
    return [each.contiguous() for each in torch.meshgrid(values, values, indexing="ij")]


def test_functions_of_one_float(deploy):
    assert_each_matches(deploy, UNARY, FLOATS, rtol=1e-5, atol=1e-6)


def test_functions_of_two_floats(deploy):
    assert_each_matches(deploy, BINARY, *grid(FLOATS), rtol=1e-5, atol=1e-6)


def test_incomplete_gamma_functions(deploy):
    values = torch.tensor([0, 1e-3, 0.1, 0.9, 1, 2.5, 9, 40, 1000, 1020, -1, math.inf], dtype=torch.float64)
    assert_each_matches(deploy, named(torch, "igamma igammac"), *grid(values), rtol=1e-7, atol=1e-30)


def test_reductions_and_scans(deploy):
    functions = {name: partial(lambda function, x: function(x, 1), function) for name, function in ALONG_ROWS.items()}
    assert_each_matches(deploy, functions, torch.stack(grid(FLOATS), -1).flatten(0, 1), rtol=1e-5, atol=1e-6)


def test_integers_keep_every_bit(deploy):
    assert_each_matches(deploy, WHOLE, *grid(INTEGERS), rtol=0, atol=0)


def test_float64_is_computed_in_float64(deploy):
    functions = named(torch, "exp expm1 log log1p log2 round sigmoid sqrt tanh") | {"power": lambda x: 1.7**x}
    functions["leaky_relu"] = functional.leaky_relu
    functions["log_softmax"] = lambda x: torch.stack([torch.ones_like(x), x], 1).log_softmax(1)
    assert_each_matches(deploy, functions, FLOATS.double(), rtol=1e-12, atol=1e-15)


def test_remainders_in_float64(deploy):
    assert_each_matches(deploy, named(torch, "floor_divide fmod remainder"), *grid(FLOATS.double()), rtol=1e-15, atol=0)


@pytest.mark.parametrize("name", ["erfc", "expm1", "log1p", "asinh", "sinh", "tanh", "atanh"])
def test_small_results_keep_their_digits(deploy, name):
    x = torch.tensor([1e-20, -1e-6, 1e-3, 0.1, 6.0, -30.0])
    torch.testing.assert_close(
        deploy(Call(getattr(torch, name)), x)(x), getattr(torch, name)(x), rtol=1e-5, atol=0, equal_nan=True
    )


def test_clamped_floats_as_small_integers(deploy):
    def forward(x):
        return x.clamp(0, 255).byte(), x.round().clamp(0, 255).byte(), x.clamp(-128, 127).char()

    x = torch.randn(7, 19) * 300
    assert_same(deploy(Call(forward), x), forward, x)
