import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same, mlp, relative_error
from turbine_te import aot, ops
from turbine_te.comparison.measures import difference
from turbine_te.errors import MismatchError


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
