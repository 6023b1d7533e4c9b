"""What is particular to ONNX. Layers, recipes, state and shapes are tested on both back ends through `deploy`."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import RECIPES, Call, assert_same, mlp, randomized, relative_error
from turbine_te import TurbineError, aot
from turbine_te.backends.onnx import writer
from turbine_te.recipe import DelayedScaling

FP8 = onnx.TensorProto.FLOAT8E4M3FN


@pytest.fixture
def save(tmp_path):
    def run(model, *args, runtime="onnxruntime", opset=None, **options):
        path = tmp_path / "m.onnx"
        aot.export(model, *args, **options).save_onnx(path, runtime=runtime, opset=opset)
        onnx.checker.check_model(path, full_check=True)
        return path, onnx.load(path)

    return run


def plain_run(path, **inputs):
    return torch.from_numpy(ort.InferenceSession(path).run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def quantized(model, name, x):
    return tte.quantize(model, RECIPES[name], calibrate=[x] if name == "delayed" else None)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("magnitude", [1, 1e-3], ids=["usual scales", "scales of 1e-5"])
def test_relu_before_fp8_in_a_plain_session(save, name, magnitude):
    model = nn.Sequential(nn.ReLU(), nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 8))
    model[1].weight *= magnitude * 10
    x = torch.randn(5, 40) * magnitude
    fp8 = quantized(model, name, x)
    path, proto = save(fp8, x)
    assert relative_error(plain_run(path, input=x), fp8(x)) < 1e-6
    assert {node.domain for node in proto.graph.node} == {""}
    assert sorted(len(each.raw_data) for each in proto.graph.initializer if each.data_type == FP8) == [8 * 24, 24 * 40]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("for_good", [False, True])
def test_split_weights_take_one_byte_each(save, tmp_path, for_good, external):
    layer = tte.nn.LayerNormLinear(256, 512, parameters_split=("a", "b"))
    with tte.autocast():
        save(tte.quantize(layer) if for_good else layer, torch.ones(256), external_params=external)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * 256 * 512
    assert (tmp_path / "m.onnx.data").exists() == external


class Named(nn.Module):
    def forward(self, tokens, *, weight):
        return {"scores": tokens * weight, "again": tokens}


def test_names_and_checks_in_a_plain_session(save):
    shape = {0: Dim("batch"), 1: Dim("length", max=8)}
    x = torch.ones(2, 3)
    path, _ = save(Named(), x, kwargs={"weight": x}, dynamic_shapes={"tokens": shape, "weight": shape})
    session = ort.InferenceSession(path)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [
        (name, ["batch", "length"]) for name in ("tokens", "weight")
    ]
    assert [(each.name, each.shape) for each in session.get_outputs()] == [
        (name, ["batch", "length"]) for name in ("scores", "again")
    ]
    with pytest.raises(Exception, match="must be at most 8"):
        plain_run(path, tokens=torch.ones(1, 9), weight=torch.ones(1, 9))
    path, _ = save(nn.Embedding(5, 2), torch.tensor([1]))
    with pytest.raises(Exception, match="out of range"):
        plain_run(path, input=torch.tensor([-1]))


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("for_good", [False, True])
def test_a_frozen_scale_feeds_its_consumer_directly(save, runtime, for_good):
    layer = randomized(tte.nn.Linear(16, 8))
    layer.input_scale.fill_(0.03)
    layer.weight_scale.copy_(torch.tensor(0.002))
    with tte.autocast():
        _, proto = save(tte.quantize(layer) if for_good else layer, torch.ones(2, 16), runtime=runtime)
    values = {each.name: numpy_helper.to_array(each) for each in proto.graph.initializer}
    for name, value in (("input_scale", 0.03), ("weight_scale", 0.002)):
        assert values[name] == np.float32(value)
        consumers = {node.op_type for node in proto.graph.node if name in node.input}
        assert consumers
        assert consumers <= ({"Div", "Mul"} if runtime == "onnxruntime" else {"QuantizeLinear", "DequantizeLinear"})


@pytest.mark.parametrize("name", ["rowwise", "block", "mx"])
def test_so_does_a_scale_for_each_block(save, name):
    _, proto = save(tte.quantize(nn.Linear(150, 131), RECIPES[name]), torch.ones(2, 150))
    assert [node.op_type for node in proto.graph.node if "weight_scale" in node.input] == ["Mul"]


def test_live_scales_are_inputs_and_outputs_with_their_first_values(save):
    layer = tte.quantize(nn.Linear(8, 4).eval(), DelayedScaling(update_in_eval=True), calibrate=[torch.ones(8)])
    path, _ = save(layer, torch.ones(8))
    session, state = ort.InferenceSession(path), {}
    names = [each.name for each in session.get_overridable_initializers()]
    assert sorted(names) == ["input_amax_history", "input_scale"]
    for size in (1, 100, 100):
        x = torch.randn(8) * size
        result, *new = session.run(["output", *(f"{name}.next" for name in names)], {"input": x.numpy(), **state})
        state = dict(zip(names, new, strict=True))
        assert relative_error(torch.from_numpy(result), layer(x)) < 1e-6
        assert state["input_scale"] == layer.input_scale.item()


def copy_at(self, x, position):
    self.cache.index_copy_(2, position, x)
    return self.cache.sum(2)


def narrow_at(self, x, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start <= 15)
    self.cache.narrow(2, start, 1).copy_(x)
    return self.cache.sum(2)


def copy_two(self, x, position):
    self.cache[:, :, torch.cat([position, position - 3])] = x
    return self.cache.sum(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("forward", "op"), [(copy_at, "TensorScatter"), (narrow_at, "TensorScatter"), (copy_two, "ScatterND")]
)
def test_a_cache_is_written_in_place(save, forward, op, dtype):
    model = Call(forward, cache=torch.zeros(1, 2, 16, 4, dtype=dtype))
    path, proto = save(model, torch.ones(1, 2, 1, 4, dtype=dtype), torch.tensor([3]))
    assert [(node.op_type, node.input[0]) for node in proto.graph.node if "cache.next" in node.output] == [
        (op, "cache")
    ]
    run = tte.load(path)
    assert run.manifest.entry_points[0].variants[0].in_place == ["cache"]
    for position in (3, 15, 0, 3):
        assert_same(run, model, torch.randn(1, 2, 1, 4).to(dtype), torch.tensor([position]))
        with pytest.raises(TurbineError):
            run(torch.ones(1, 2, 1, 4, dtype=dtype), torch.tensor([16]))


def test_entry_points_share_weights_and_state(tmp_path):
    def step(self, x):
        self.total += self.layer(x)
        return self.total + 0

    model, x = Call(step, layer=nn.Linear(200, 200), total=torch.zeros(200)), torch.randn(200)
    exported = aot.export(model, x)
    model.function = lambda self, x: self.layer(self.total * x)
    exported.program.entry_points += aot.export(model, x, function_name="peek").program.entry_points
    exported.save_onnx(tmp_path / "m.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.1.onnx", "m.onnx", "m.onnx.data"]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * 200 * 200 * 4
    run = tte.load(tmp_path / "m.onnx")
    for _ in range(2):
        torch.testing.assert_close(run.main(x), step(model, x))
        torch.testing.assert_close(run.peek(x), model(x))


def test_a_model_past_the_limit_uses_external_data(save, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "EMBEDDED_LIMIT", 10_000)
    model = mlp(64, 64, 4)
    path, _ = save(model, torch.ones(64))
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name} 模型")) / path.name
    assert moved.stat().st_size < 10_000
    assert_same(tte.load(moved), model, torch.randn(64))


@pytest.mark.parametrize("name", ["rowwise", "mx", "delayed"])
def test_another_parameter_file(save, tmp_path, name):
    def make(x):
        model = Call(lambda self, x: self.total.add_(self.layers(x)) + 0, layers=mlp(40), total=torch.randn(4))
        return quantized(model.eval(), name, x)

    x = torch.randn(40) * 9
    path, _ = save(make(x / 9), x, external_params=True)
    other = make(x)
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    run = tte.load(path, params=tmp_path / "other.safetensors")
    for _ in range(2):
        assert_same(run, other, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fp8", [False, True])
def test_half_precision_models(deploy, dtype, fp8):
    model, x = randomized(tte.nn.TransformerLayer(32, 48, 4, activation="swiglu")), torch.randn(6, 2, 32)
    expected = model(x)
    model = (tte.quantize(model) if fp8 else model).to(dtype)
    actual = deploy(model, x.to(dtype))(x.to(dtype))
    assert actual.dtype == dtype
    assert relative_error(actual, expected) < 1.25 * relative_error(model(x.to(dtype)), expected)


@pytest.mark.parametrize("opset", range(19, 25))
def test_each_opset(save, opset):
    def forward(self, x, mask):
        self.cache[:, 1:4] = x
        return self.layer(self.cache, mask)

    options = {"self_attn_mask_type": "padding_causal", "attn_input_format": "bshd", "normalization": "RMSNorm"}
    layer = tte.quantize(randomized(tte.nn.TransformerLayer(16, 24, 4, 2, **options)), RECIPES["weight only"])
    model = Call(forward, layer=layer, cache=torch.randn(2, 5, 16))
    inputs = torch.randn(2, 3, 16), (torch.arange(5) >= torch.tensor([[5], [2]]))[:, None, None]
    path, proto = save(model, *inputs, opset=opset)
    assert proto.opset_import[0].version == opset
    assert_same(tte.load(path), model, *inputs)


@pytest.mark.parametrize("name", ["current", "delayed", "weight only"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_tensorrt_spelling(save, name, dtype):
    x = torch.randn(3, 2, 16)
    model = quantized(nn.Sequential(nn.ReLU(), randomized(tte.nn.TransformerLayer(16, 24, 4))), name, x).to(dtype)
    x = x.to(dtype)
    path, proto = save(model, x, runtime="tensorrt")
    nodes = {
        kind: [node for node in proto.graph.node if node.op_type == kind]
        for kind in ("QuantizeLinear", "DequantizeLinear", "Cast")
    }
    assert (len(nodes["QuantizeLinear"]), len(nodes["DequantizeLinear"])) == (
        (0, 4) if name == "weight only" else (4, 8)
    )
    assert all(len(node.input) == 2 for node in nodes["QuantizeLinear"] + nodes["DequantizeLinear"])
    assert all(node.attribute[0].i != FP8 for node in nodes["Cast"])
    (actual,) = ReferenceEvaluator(proto).run(None, {"input": x.numpy()})
    for result in (torch.from_numpy(actual), tte.load(path)(x)):
        assert relative_error(result, model(x)) < (1e-5 if dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("name", ["rowwise", "block", "mx"])
def test_tensorrt_refuses_other_recipes(save, name):
    with pytest.raises(TurbineError, match=r"turbine_te\.quantize\(model, .*DelayedScaling"):
        save(tte.quantize(nn.Linear(8, 1), RECIPES[name]), torch.ones(1, 8), runtime="tensorrt")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(one_in=2)
def test_torchs_own_exporter(tmp_path, name, for_good):
    layer = randomized(tte.nn.TransformerLayer(40, 48, 4, 2, self_attn_mask_type="padding_causal"))
    x, mask = torch.randn(5, 2, 40), (torch.arange(5) >= torch.tensor([[5], [2]]))[:, None, None]
    with tte.autocast(calibrating=True):
        layer(x, mask)
    model = tte.quantize(layer, RECIPES[name]) if for_good else layer
    with tte.autocast(not for_good, recipe=RECIPES[name]):
        torch.onnx.export(
            model, (x, mask), tmp_path / "m.onnx", dynamo=True, custom_translation_table=tte.te_translation_table
        )
        expected = model(x, mask)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert relative_error(plain_run(tmp_path / "m.onnx", hidden_states=x, attention_mask=mask), expected) < 1e-5


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchs_own_exporter_never_drops_live_scales():
    model = tte.quantize(nn.Linear(8, 4).eval(), DelayedScaling(update_in_eval=True))
    with pytest.raises(Exception, match="save_onnx"):
        torch.onnx.export(model, (torch.ones(2, 8),), dynamo=True, custom_translation_table=tte.te_translation_table)


def test_running_on_numpy_does_not_import_torch(save, tmp_path):
    save(Call(lambda self, x: self.total.add_(x) + 0, total=torch.ones(2).bfloat16()), torch.ones(2).bfloat16())
    script = """
import sys, ml_dtypes, numpy as np, turbine_te
run = turbine_te.load("m.onnx")
print([float(run(np.ones(2, ml_dtypes.bfloat16))[0]) for _ in range(2)], "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("[2.0, 3.0] False\n", "")


def test_bad_calls_name_their_cause(save, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for call, message in [
        (lambda: save(mlp(), torch.ones(8), runtime="tvm"), "runtime must be"),
        (lambda: save(mlp(), torch.ones(8), opset=11), "opset must be from 19 to 24"),
        (lambda: save(nn.Linear(2, 2, device="meta"), torch.ones(2), external_params=True), "meta device"),
        (lambda: tte.load(tmp_path / "text.onnx"), "is not an ONNX model"),
        (lambda: tte.load(save(mlp(), torch.ones(8))[0], params="m.irpa"), "reads no parameter file"),
    ]:
        with pytest.raises(TurbineError, match=message):
            call()
