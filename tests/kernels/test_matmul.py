import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional

import turbine_te as tte
from tests.support import (
    TARGETS,
    Call,
    assert_same_bits,
    awkward_values,
    reference_codes,
    reference_scale,
    relative_error,
)
from turbine_te import aot, ops

DYNAMIC_ROWS = (({0: Dim("rows", min=1)},),)
ROWS = (1, 2, 3, 4, 5, 7, 8, 9, 13, 144, 145, 301)
SIZES = ((1, 1), (33, 70), (300, 16), (514, 129))  # depth and columns


def assert_product(actual, x, weight, bias):
    """Within float32's rounding of the sum, and the result type's rounding of the exact value."""
    x, weight, bias = x.double(), weight.double(), bias.double()
    expected, magnitude = x @ weight.T + bias, x.abs() @ weight.abs().T + bias.abs()
    info = torch.finfo(actual.dtype)
    bound = magnitude * 1e-6 + (expected.abs() + info.smallest_normal) * info.eps / 2
    assert ((actual.double() - expected).abs() <= bound).all()


def fp8_values(x):
    x = x.float().numpy()
    return torch.from_numpy(reference_codes(x, reference_scale(x)).astype(np.float64) * reference_scale(x))


def all_layers(layers):
    return Call(
        lambda self, x: [layer(x[:, : layer.in_features]) for layer in self.layers], layers=nn.ModuleList(layers)
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "fp8", "fp8 in bfloat16"])
@pytest.mark.sampled(one_in=2)
def test_ragged_sizes_at_any_row_count(build, target, kind):
    if (kind, target) == ("float16", "x86-64-v2"):
        pytest.skip("without F16C, IREE flushes subnormal float16 results to zero")
    dtype = torch.float32 if kind == "fp8" else getattr(torch, kind.split()[-1])
    layers = [nn.Linear(*size, dtype=dtype) for size in SIZES]
    model, rounded = (
        (tte.quantize(all_layers(layers)), fp8_values) if "fp8" in kind else (all_layers(layers), torch.clone)
    )
    run = build(model, torch.ones(2, 600, dtype=dtype), dynamic_shapes=DYNAMIC_ROWS, target=target)
    assert run.manifest.kernels["matmul"] == len(SIZES)
    for rows in ROWS:
        x = torch.randn(rows, 600).to(dtype)
        for layer, actual in zip(layers, run(x), strict=True):
            assert actual.dtype == dtype
            assert_product(actual, rounded(x[:, : layer.in_features]), rounded(layer.weight), layer.bias)


@settings(max_examples=12)
@given(
    rows=st.integers(1, 160),
    depth=st.integers(1, 300),
    columns=st.integers(1, 140),
    fp8=st.booleans(),
    external=st.booleans(),
)
def test_static_sizes(build, rows, depth, columns, fp8, external):
    layer, x = nn.Linear(depth, columns), torch.randn(rows, depth)
    model, rounded = (tte.quantize(layer), fp8_values) if fp8 else (layer, torch.clone)
    assert_product(build(model, x, external_params=external)(x), rounded(x), rounded(layer.weight), layer.bias)


@pytest.mark.parametrize("target", TARGETS)
def test_every_weight_code_is_decoded_exactly(build, target):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).reshape(256, 1)
    model = Call(lambda self, x: [ops.scaled_matmul(each, self.codes) for each in (x, x.bfloat16())], codes=codes)
    run = build(model, torch.ones(2, 1), dynamic_shapes=DYNAMIC_ROWS, target=target)
    for rows in (1, 9):
        for actual in run(torch.ones(rows, 1)):
            torch.testing.assert_close(actual, codes.float().T.expand(rows, 256), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fused_quantization_gives_the_reference_codes(build, target, dtype):
    def product(self, x):
        return ops.scaled_matmul(ops.quantize(x, self.scale, dtype=dtype), self.one, self.scale)

    model = Call(product, scale=torch.ones(()), one=torch.ones(1, 1).to(torch.float8_e4m3fn))
    x = awkward_values(dtype).reshape(-1, 1)
    run = build(model, torch.from_numpy(x), target=target)
    assert run.manifest.kernels == {"rows": 1, "matmul": 1}
    assert_same_bits(run(x), reference_codes(x, np.float32(1), dtype).astype(np.float32) + 0.0)


def test_a_bad_row_stays_in_its_row(build):
    model, x = tte.quantize(nn.Linear(40, 20)), torch.randn(9, 40)
    x[1, 3], x[2, 5], x[3], x[4] = torch.nan, torch.inf, 0, x[4] * 1e-42
    actual = build(model, x)(x)
    torch.testing.assert_close(actual, model(x), equal_nan=True)
    assert actual.isnan().any(1).tolist() == [row == 1 for row in range(9)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("x_block", "weight_block"), [((32,), (32,)), ((128,), (128, 128)), ((0, 0), (0, 0)), ((0,), (64,))]
)
@pytest.mark.sampled(one_in=2)
def test_block_scales(build, target, x_block, weight_block):
    weight, bias = torch.randn(150, 333) * torch.logspace(-2, 2, 333), torch.randn(150)
    weight_scale = ops.dynamic_scale(weight, weight_block)
    codes = ops.quantize(weight, weight_scale, weight_block)

    def product(x):
        scale = ops.dynamic_scale(x, x_block)
        return ops.scaled_matmul(
            ops.quantize(x, scale, x_block), codes, scale, weight_scale, bias, x_block, weight_block
        )

    run = build(Call(product), torch.ones(2, 333), dynamic_shapes=DYNAMIC_ROWS, target=target)
    assert run.manifest.kernels["matmul"] == 1
    for rows in (1, 3, 20):
        x = torch.randn(rows, 333) * torch.logspace(2, -2, 333)
        scale = ops.dynamic_scale(x, x_block)
        rounded = ops.dequantize(ops.quantize(x, scale, x_block), scale, x_block)
        assert_product(run(x), rounded, ops.dequantize(codes, weight_scale, weight_block), bias)


EPILOGUES = [
    functional.relu,
    functional.gelu,
    lambda y: functional.gelu(y, approximate="tanh"),
    functional.silu,
    torch.sigmoid,
    torch.tanh,
]


@pytest.mark.parametrize("target", TARGETS)
def test_fused_activations_over_the_whole_range(build, target):
    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in EPILOGUES)
    for layer in layers:
        layer.weight.fill_(1)
    model = Call(
        lambda self, x: [each(layer(x)) for each, layer in zip(EPILOGUES, self.layers, strict=True)], layers=layers
    )
    ends = torch.tensor([0, 1e-20, 1e-4, -1e-4, 88, -88, 200, -200, 1e10, -1e10, 1e30, -1e30, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 2001), ends]).reshape(-1, 1)
    for actual, activation in zip(build(model, x, target=target)(x), EPILOGUES, strict=True):
        torch.testing.assert_close(actual.double(), activation(x.double()), rtol=1e-6, atol=5e-7, equal_nan=True)


def test_gates_and_residuals(build):
    def block(self, x):
        hidden = functional.silu(self.gate(x)) * self.up(x)
        shared = self.down(hidden)
        return (
            x + self.down(hidden * 2),
            shared * shared,
            torch.add(x, self.down(-hidden), alpha=2),
            self.up(-x) + hidden[0],
        )

    model = Call(block, gate=nn.Linear(20, 50), up=nn.Linear(20, 50), down=nn.Linear(50, 20))
    x = torch.randn(2, 9, 20)
    torch.testing.assert_close(build(model, x)(x), model(x))


def test_weights_that_are_inputs_or_transposed(build):
    model = Call(
        lambda self, x, w: (x @ w, x @ self.w, torch.addmm(self.w[0], x, self.w), x[0] @ w), w=torch.randn(9, 5)
    )
    x, w = torch.randn(6, 9), torch.randn(9, 5)
    run = build(model, x, w)
    assert run.manifest.kernels["matmul"] == 4
    torch.testing.assert_close(run(x, w), model(x, w))


@pytest.mark.parametrize("rows", [1, 30])
def test_float32_weights_that_fit_bfloat16_are_stored_so_and_lose_nothing(tmp_path, rows):
    exact, x = nn.Linear(512, 512).bfloat16().float(), torch.randn(rows, 512)
    inexact = copy.deepcopy(exact)
    inexact.weight[-1, -1] += 2**-20
    for name, model in (("exact", exact), ("inexact", inexact)):
        aot.export(model, x).compile(tmp_path / name)
        assert relative_error(tte.load(tmp_path / name)(x), model(x)) < 1e-6
    assert (tmp_path / "exact").stat().st_size < 0.6 * (tmp_path / "inexact").stat().st_size
