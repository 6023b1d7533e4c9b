"""One linear layer under each recipe, against NumPy."""

import threading

import pytest
import torch
from torch.export import Dim

import turbine_te as tte
from tests.support import (
    RECIPES,
    TARGETS,
    Call,
    assert_same_bits,
    awkward_values,
    randomized,
    reference_values,
    relative_error,
)
from turbine_te import TurbineError, recipe

# A recipe, with the blocks of its activations and weights and whether its scales are powers of two.
DEFINITIONS = {
    "rowwise": (RECIPES["rowwise"], (0,), (0,), False),
    "weight only": (RECIPES["weight only"], None, (0,), False),
    "current": (RECIPES["current"], (0, 0), (0, 0), False),
    "current, powers of two": (recipe.Float8CurrentScaling(use_power_2_scales=True), (0, 0), (0, 0), True),
    "block": (RECIPES["block"], (128,), (128, 128), True),
    "block, float scales": (
        recipe.Float8BlockScaling(w_block_scaling_dim=1, use_f32_scales=True),
        (128,),
        (128,),
        False,
    ),
    "block, tiled inputs": (
        recipe.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
        (128, 128),
        (128,),
        True,
    ),
    "mx": (RECIPES["mx"], (32,), (32,), True),
}


def rounded(x, block, power_of_two, dtype=torch.float8_e4m3fn):
    return (x if block is None else reference_values(x, block, power_of_two=power_of_two, dtype=dtype)).double()


@pytest.mark.parametrize("name", DEFINITIONS)
def test_forward_and_backward_follow_the_definition(name):
    chosen, x_block, weight_block, power = DEFINITIONS[name]
    layer, x = randomized(tte.nn.Linear(150, 131)), torch.randn(133, 150, requires_grad=True)
    gradient = torch.randn(133, 131) * 1e-3
    with torch.enable_grad():
        with tte.autocast(recipe=chosen):
            result = layer(x)
        result.backward(gradient)
    weight = rounded(layer.weight, weight_block, power)
    assert relative_error(result, rounded(x, x_block, power) @ weight.T + layer.bias) < 1e-6
    dtype = torch.float8_e5m2 if chosen.fp8_format == recipe.Format.HYBRID else torch.float8_e4m3fn
    transposed = weight.T if x_block is None else rounded(layer.weight.T, weight_block, power)
    assert relative_error(x.grad, rounded(gradient, x_block, power, dtype) @ transposed.T) < 1e-6
    assert (
        relative_error(layer.weight.grad, rounded(gradient.T, x_block, power, dtype) @ rounded(x.T, x_block, power).T)
        < 1e-6
    )
    assert relative_error(layer.bias.grad, gradient.sum(0)) < 1e-6


@pytest.mark.parametrize("how", ["autocast", "autocast, external", "quantize", "quantize, external"])
@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.sampled(one_in=2)
def test_the_artifact_follows_the_definition(deploy, name, how):
    chosen, x_block, weight_block, power = DEFINITIONS[name]
    layer = randomized(tte.nn.Linear(150, 131))
    is_tiled = x_block == (128, 128)
    options = {"external_params": "external" in how, "dynamic_shapes": None if is_tiled else ({0: Dim("rows", min=1)},)}
    with tte.autocast("autocast" in how, recipe=chosen):
        run = deploy(tte.quantize(layer, chosen) if "quantize" in how else layer, torch.ones(133, 150), **options)
    assert run.manifest.runtime != "iree" or run.manifest.kernels["matmul"] == 1
    for rows in (133,) if is_tiled else (1, 3, 133):
        x = torch.randn(rows, 150) * torch.logspace(-2, 2, 150)
        expected = rounded(x, x_block, power) @ rounded(layer.weight, weight_block, power).T + layer.bias
        assert relative_error(run(x), expected) < 1e-6


@pytest.mark.parametrize("target", TARGETS)
def test_activations_are_quantized_bit_for_bit(build, target):
    """Through an identity weight, the result is the quantized input itself. Each block's largest value makes ties."""
    values = torch.from_numpy(awkward_values())
    x = values[(values.abs() <= 448) & ((values == 0) | (values.abs() > 1e-30))][: 9 * 150].reshape(9, 150) * 4
    x[:, ::32] = 448 * 4
    layer = tte.nn.Linear(150, 150, bias=False)
    layer.weight.copy_(torch.eye(150) * 448)
    layers = torch.nn.ModuleList(tte.quantize(layer, each[0]) for each in DEFINITIONS.values() if each[1])
    run = build(Call(lambda self, x: [each(x) for each in self.layers], layers=layers), x, target=target)
    for actual in run(x):
        assert_same_bits(actual / 448, reference_values(x, (0, 0)) + 0.0)


def test_contexts_nest_and_stay_in_their_thread():
    layer, x = randomized(tte.nn.Linear(16, 16)), torch.randn(4, 16)
    plain, results = layer(x), []
    with tte.fp8_autocast(fp8_recipe=RECIPES["mx"]):
        outer = layer(x)
        with tte.autocast(enabled=False):
            assert torch.equal(layer(x), plain)
        assert torch.equal(layer(x), outer)
        thread = threading.Thread(target=lambda: results.append(layer(x)))
        thread.start()
        thread.join()
    assert not torch.equal(outer, plain)
    assert torch.equal(results[0], plain)
    assert torch.equal(layer(x), plain)


def test_compiled_code_follows_the_context():
    layer, x = randomized(tte.nn.Linear(16, 16)), torch.randn(4, 16)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for enabled, chosen in [
        (False, None),
        (True, None),
        (True, RECIPES["mx"]),
        (True, RECIPES["current"]),
        (False, None),
    ]:
        with tte.autocast(enabled, recipe=chosen):
            assert torch.equal(compiled(x), layer(x))


def test_inside_torch_autocast():
    layer, x = randomized(tte.nn.LayerNormLinear(16, 16)), torch.randn(4, 16)
    with torch.autocast("cpu", torch.bfloat16), tte.autocast():
        result = layer(x.bfloat16())
    assert result.dtype == torch.bfloat16
    assert relative_error(result, layer(x)) < 0.06
    with pytest.raises(TypeError, match="bfloat16"):
        layer(x.bfloat16())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: recipe.DelayedScaling(fp8_format=recipe.Format.E5M2), "fp8_format"),
        (lambda: recipe.DelayedScaling(fp8_dpa=True), "fp8_dpa"),
        (lambda: recipe.DelayedScaling(amax_compute_algo=max), "amax_compute_algo"),
        (lambda: recipe.DelayedScaling(amax_history_len=0), "amax_history_len"),
        (lambda: recipe.Float8BlockScaling(x_block_scaling_dim=2), "w_block_scaling_dim"),
        (lambda: recipe.MXFP8BlockScaling(enable_2d_quantization=True), "enable_2d_quantization"),
        (lambda: tte.autocast(recipe=recipe.DelayedScaling).__enter__(), "call it"),
    ],
)
def test_unsupported_settings_are_errors(make, message):
    with pytest.raises(TurbineError, match=message):
        make()
