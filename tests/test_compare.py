import copy
import math
import re
from collections import OrderedDict
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same, mlp, relative_error
from turbine_te import aot, ops
from turbine_te.comparison.layers import examine_layers
from turbine_te.comparison.measures import difference
from turbine_te.errors import MismatchError, UsageError


def test_each_output_gets_its_error(deploy):
    model = Call(lambda self, x: {"y": self.layers(x), "best": x.argmax(1), "none": None, "n": 3}, layers=mlp())
    x = torch.randn(5, 8)
    run = deploy(model, x)
    result = tte.compare(model, run, args=(x,))
    assert list(result) == ["output['y']", "output['best']", "output['none']", "output['n']"]
    assert result["output['y']"].error == pytest.approx(relative_error(run(x)["y"], model(x)["y"]))
    assert result["output['y']"].tolerance == 1e-4
    model.layers[2].bias[0] += 0.01
    with pytest.raises(MismatchError, match=r"output\['y'\].*FAILED") as caught:
        tte.compare(model, run, args=(x,))
    assert [each.passed for each in caught.value.comparison.outputs] == [False, True, True, True]
    assert tte.compare(model, run, args=(x,), tolerance=0.5).passed


def test_the_tolerance_follows_the_types_computed_in(tmp_path):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layers(x).float()

    x, weight_only = torch.randn(4, 8), tte.recipe.Float8WeightOnly()
    models = {5e-2: Call(forward, layers=mlp()), 0.15: tte.quantize(mlp()), 1e-4: tte.quantize(mlp(), weight_only)}
    for tolerance, model in models.items():
        aot.export(model, x).save_onnx(tmp_path / "m.onnx")
        assert tte.compare(model, tmp_path / "m.onnx", args=(x,))["output"].tolerance == tolerance


def test_a_reference_tells_the_loss_from_the_compiler_s_error(deploy):
    model, x = mlp(64, 128, 32), torch.randn(16, 64)
    fp8 = tte.quantize(model)
    run = deploy(fp8, x)
    found = tte.compare(fp8, run, args=(x,), reference=model)["output"]
    assert found.quantization_loss == pytest.approx(relative_error(fp8(x), model(x)))
    assert found.total_error == pytest.approx(relative_error(run(x), model(x)))
    assert found.error < found.quantization_loss / 5
    # An error that FP8's own tolerance would let through, and that this model's loss does not explain.
    off = deploy(Call(lambda self, x: self.model(x) * 1.1, model=fp8), x)
    assert tte.compare(fp8, off, args=(x,)).passed
    with pytest.raises(MismatchError, match="quantization_loss"):
        tte.compare(fp8, off, args=(x,), reference=model)


def test_state_and_arguments_stay_as_they_were(deploy):
    def forward(self, x, at):
        self.keys[at], self.values[at] = x[0], x[1]
        self.calls = self.calls + 1
        self.gain.data *= 2
        x.mul_(self.calls)
        return self.norm(x) * self.gain + self.keys.sum(0) - self.values.sum(0)

    state = {"keys": torch.zeros(4, 3), "values": torch.zeros(4, 3), "calls": torch.ones(())}
    model = Call(forward, norm=nn.BatchNorm1d(3), gain=nn.Parameter(torch.ones(3)), **state)
    fresh, run = copy.deepcopy(model), deploy(model, torch.ones(2, 3), torch.tensor([0]))
    for at in range(3):
        before, x = copy.deepcopy(model.state_dict()), torch.randn(2, 3)
        given = x.clone()
        assert list(tte.compare(model, run, args=(given, torch.tensor([3])))) == ["output", "argument[0]"]
        torch.testing.assert_close((model.state_dict(), given), (before, x), rtol=0, atol=0)
        assert_same(run, model, x, torch.tensor([at]))
    run.reset()
    for at in range(2):
        assert_same(run, fresh, torch.randn(2, 3), torch.tensor([at]))


def test_the_first_submodule_that_diverges_is_named(deploy):
    @torch.library.custom_op(f"compare_tests::double_{deploy.__qualname__.partition('.')[0]}", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    ops.register_lowering(double, lambda x: x * 3)
    model, x = nn.Sequential(mlp(8, 16, 8), nn.Sequential(nn.Tanh(), Call(double)), mlp()), torch.randn(2, 8)
    with pytest.raises(MismatchError, match=r"diverges is '1\.1'") as caught:
        tte.compare(model, deploy(model, x), args=(x,), locate=True)
    assert caught.value.comparison.diverges_at == "1.1"
    with pytest.raises(MismatchError, match="other weights"):
        tte.compare(mlp(), deploy(mlp(), x), args=(x,), locate=True)


@given(st.integers(0, 9999), st.sampled_from([math.nan, math.inf, -math.inf, 1.02]))
def test_one_wrong_element_among_many_fails(place, value):
    expected = torch.ones(10_000)
    (actual := expected.clone())[place] = value
    assert not difference("", actual, expected, None, 1e-3, 1e-3).passed
    assert difference("", actual, actual.clone(), None, 1e-3, 1e-3).passed


@pytest.mark.parametrize("actual", [torch.ones(2, 1), torch.ones(2).double(), None, torch.ones(2).long()])
def test_another_shape_or_type_fails(actual):
    assert not difference("", actual, torch.ones(2), None, 0.5, 0.5).passed


def test_a_model_with_control_flow_is_compared(build_onnx):
    model, x = Call(lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))), torch.ones(3)
    run = build_onnx(model, x)
    assert tte.compare(model, run, args=(-x,)).passed
    with pytest.raises(MismatchError):
        tte.compare(Call(torch.sin), run, args=(-x,))


def test_a_failing_model_is_left_as_it_was(build_onnx):
    def forward(self, x):
        self.total.add_(1)
        self.calls = 1
        raise KeyError("broken")

    model = Call(forward, total=torch.zeros(2))
    with pytest.raises(KeyError, match="broken"):
        tte.compare(model, build_onnx(Call(torch.relu), torch.ones(2)), args=(torch.ones(2),))
    assert not model.total.any()
    assert not hasattr(model, "calls")


@pytest.fixture(scope="module")
def clipped(build_onnx):
    """A model with one layer whose scale is far too small, compared layer by layer."""
    torch.manual_seed(0)
    names = ["first", "$odd[0]$", "third", "fourth", "lm_head"]
    model, x = nn.Sequential(OrderedDict((name, nn.Linear(32, 32)) for name in names)).eval(), torch.randn(64, 32)
    fp8 = tte.quantize(model, calibrate=[x])
    fp8[1].input_scale /= 16
    return model, fp8, x, tte.compare(fp8, build_onnx(fp8, x), args=(x,), reference=model, by_layer=True)


def test_each_layer_gets_its_error_and_saturation(clipped):
    model, fp8, x, result = clipped
    worst, *others = result.by_layer.layers
    inputs, scale = model[0](x), fp8[1].input_scale
    assert worst.name == "$odd[0]$"
    assert worst.effect == pytest.approx(relative_error(model[2:](fp8[1](inputs)), model(x)))
    assert worst.error == pytest.approx(relative_error(fp8[1](inputs), model[1](inputs)))
    assert worst.saturation == pytest.approx((inputs.abs() > 448 * scale).float().mean().item(), abs=1e-3)
    assert [each.saturation for each in others] == [0] * 3
    assert [each.effect for each in others] == sorted((each.effect for each in others), reverse=True)
    assert re.search(r"\$odd\[0\]\$ .*%\n(.*%\n){3}\n.*skip=", str(result))


def test_the_skip_list_mends_the_worst_layers(clipped, build_onnx):
    model, fp8, x, result = clipped
    mended = tte.quantize(model, calibrate=[x], skip=result.by_layer.skip)
    assert [type(layer) is nn.Linear for layer in mended] == [False, True, False, False, True]
    assert result.by_layer.loss == pytest.approx(relative_error(fp8(x), model(x)))
    assert result.by_layer.mended_loss == pytest.approx(relative_error(mended(x), model(x)))
    assert result.by_layer.mended_loss < result.by_layer.loss / 5


def test_underflow_is_counted_in_attention_too():
    model = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 4, 16)
    x[0, 0, 0], x[1] = 1e3, x[1] * 1e-4
    report = examine_layers(tte.quantize(model, tte.recipe.Float8CurrentScaling()), model, (x,), {})
    underflow = {each.name: each.underflow for each in report.layers}
    assert underflow.keys() == {"self_attn", "linear1", "linear2"}
    assert underflow["self_attn"] >= 3 / 8  # half of what three of its four projections get


def test_the_plot_shows_the_layers_and_the_skip_list(clipped, tmp_path):
    result = clipped[-1]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result.save_plot(tmp_path / "loss.svg")
    texts = [each.text or "" for each in ElementTree.parse(tmp_path / "loss.svg").findall(".//{*}text")]
    names = [each.name for each in result.by_layer.layers]
    assert [text for text in texts if text in names] == names
    assert f"{result.by_layer.layers[0].saturation:.1%}" in texts
    assert result.by_layer.advice in " ".join(texts)
    with pytest.raises(UsageError, match="no picture format"):
        result.save_plot(tmp_path / "loss")
    with pytest.raises(UsageError, match="by_layer=True"):
        replace(result, by_layer=None).save_plot(tmp_path / "loss.png")
