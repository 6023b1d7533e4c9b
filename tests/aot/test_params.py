import iree.runtime as rt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot
from turbine_te.aot import AbstractTensor, CompiledModule, ExternalTensorTrait, export_global, export_parameters

DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.uint8, torch.bool, torch.complex64]
X = AbstractTensor(2, 8)


@pytest.fixture(params=["vmfb", "onnx"])
def save(request, tmp_path):
    def run(exported):
        path = tmp_path / f"model.{request.param}"
        (exported.compile if request.param == "vmfb" else exported.save_onnx)(path)
        return path

    return run


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.text(min_size=1).filter(str.isprintable))
def test_a_tensor_comes_back_bit_for_bit(tmp_path, dtype, shape, name):
    tensor = (torch.rand(shape) * 100).to(dtype).permute(*reversed(range(len(shape))) if shape else [()])
    builder = aot.ParameterArchiveBuilder()
    builder.add_tensor(name, tensor)
    builder.add_blob(name + "!", b"text")
    builder.save(tmp_path / "archive")
    entries = dict(aot.ParameterArchive(tmp_path / "archive.irpa").items())
    torch.testing.assert_close(entries[name].as_tensor(), tensor, rtol=0, atol=0)
    assert entries[name + "!"].as_flat_tensor().tolist() == list(b"text")
    with pytest.raises(ValueError, match="no metadata"):
        entries[name + "!"].as_tensor()


def test_the_metadata_is_iree_turbine_s(tmp_path):
    index, content = rt.ParameterIndex(), np.arange(6, dtype=np.int16)
    metadata = 'PYTORCH:{"type": "Tensor", "dtype": "int16", "shape": [2, 3], "dtype_desc": {"itemsize": 2}}'
    index.add_buffer("theirs", content, metadata=metadata)
    index.create_archive_file(str(tmp_path / "theirs.irpa"))
    aot.save_module_parameters(tmp_path / "ours.irpa", nn.Linear(3, 2, bias=False), prefix="p")
    archive = aot.ParameterArchive(tmp_path / "theirs.irpa")
    archive.load(tmp_path / "ours.irpa", mmap=False)
    (_, theirs), (key, ours) = archive.items()
    assert theirs.as_tensor().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (key, ours.raw.metadata) == ("p.weight", b'PYTORCH:{"type": "Tensor", "dtype": "float32", "shape": [2, 3]}')


def masked():
    def forward(self, x):
        return self.second(self.first(x)) * self.mask + self.hidden

    model = Call(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), mask=torch.rand(8) > 0.5)
    model.second.weight = model.first.weight
    model.register_buffer("hidden", torch.ones(8), persistent=False)
    return model


@pytest.mark.parametrize("form", ["module", "program", "builder"])
def test_externalized_tensors_come_from_the_user_s_archive(save, tmp_path, form):
    model, other, x = masked(), masked(), torch.randn(2, 8)
    aot.externalize_module_parameters(model, prefix="p")
    assert ExternalTensorTrait.get(model.first.weight) == ExternalTensorTrait("", "p.second.weight")
    assert ExternalTensorTrait.get(model.hidden) is None
    aot.save_module_parameters(tmp_path / "model.irpa", other, prefix="p")
    assert {key for key, _ in aot.ParameterArchive(tmp_path / "model.irpa").items()} == {
        f"p.{each}" for each in other.state_dict()
    }
    if form == "builder":
        (source := aot.FxProgramsBuilder(model)).export_program(lambda model, x: model(x), args=(x,), name="main")
    else:
        source = model if form == "module" else torch.export.export(model, (x,))
    exported = aot.export(source, *([x] if form == "module" else []))
    assert '@__auto.p.mask = #flow.parameter.named<"model"::"p.mask">' in str(exported.mlir_module)
    assert_same(tte.load(save(exported), params=tmp_path / "model.irpa"), other, x)


def test_each_scope_has_its_own_file(save, tmp_path):
    model, other = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    files = {scope: tmp_path / f"{number}.irpa" for number, scope in enumerate(["model", "second"])}
    for layer, source, scope in zip(model, other, files, strict=True):
        aot.externalize_module_parameters(layer, external_scope=scope)
        aot.save_module_parameters(files[scope], source)
    path = save(aot.export(model, torch.ones(2, 8)))
    assert_same(tte.load(path, params=files), other, torch.randn(2, 8))
    with pytest.raises(TurbineError, match="several scopes"):
        tte.load(path, params=files["model"])


def test_two_tensors_cannot_share_an_external_name():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    for layer in model:
        aot.externalize_module_parameters(layer)
    with pytest.raises(TurbineError, match="both the external parameter 'weight'"):
        aot.export(model, torch.ones(8))


def test_the_keys_of_external_globals(tmp_path):
    model, marked = nn.Linear(8, 8), torch.ones(8)
    ExternalTensorTrait("trait", "marked").set(marked)

    class External(CompiledModule):
        params = export_parameters(model, external=True, name_mapper={"params.bias": "b"}.get)
        total = export_global(AbstractTensor(8), external=True, external_scope="", mutable=True)
        gain = export_global(marked, external_scope="own", name_mapper=str.upper)

        def run(self, x=X):
            self.total += model(x).sum(0) * self.gain
            return self.total

    aot.export(External).compile(tmp_path / "m.vmfb")
    assert [path.name for path in tmp_path.iterdir()] == ["m.vmfb"]
    values = {
        "params.weight": torch.randn(8, 8),
        "b": torch.randn(8),
        "total.global": torch.randn(8),
        "marked": torch.randn(8),
    }
    save_file(values, tmp_path / "values.safetensors")
    run, x = tte.load(tmp_path / "m.vmfb", params=tmp_path / "values.safetensors"), torch.randn(2, 8)
    assert {each.names[0]: each.scope for each in run.manifest.tensors} == dict.fromkeys(values, "model") | {
        "marked": "own"
    }
    step = (x @ values["params.weight"].T + values["b"]).sum(0) * values["marked"]
    for count in (1, 2):
        torch.testing.assert_close(run.run(x), values["total.global"] + count * step)


def test_external_params_on_a_class_takes_the_model_s_own_checkpoint_too(save, tmp_path):
    model, other = mlp(), mlp()

    class Served(CompiledModule):
        params, calls = export_parameters(model), export_global(aot.AbstractI64, mutable=True)

        def run(self, x=X):
            self.calls += 1
            return aot.jittable(model)(x)

    path = save(aot.export(Served, external_params=True))
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    assert_same(tte.load(path), model, torch.randn(2, 8))
    assert_same(tte.load(path, params=tmp_path / "other.safetensors"), other, torch.randn(2, 8))


def test_a_class_over_a_model_on_the_meta_device(tmp_path):
    model = mlp()
    with torch.device("meta"):
        empty = mlp()
    builder = aot.FxProgramsBuilder(empty)

    class Empty(CompiledModule):
        params = export_parameters(empty, external=True)
        _program = builder.export_program(lambda model, x: model(x), args=(torch.ones(2, 8),))

        def run(self, x=X):
            return aot.jittable(empty.forward)(x) + self._program(x)

    aot.export(Empty).compile(tmp_path / "m.vmfb")
    aot.save_module_parameters(tmp_path / "m.irpa", model, prefix="params")
    assert_same(tte.load(tmp_path / "m.vmfb"), lambda x: 2 * model(x), torch.randn(2, 8))


def test_bad_archives_name_their_cause(tmp_path):
    (tmp_path / "text.irpa").write_text("text")
    builder = aot.ParameterArchiveBuilder()
    builder.add_module(nn.Linear(1, 1))
    for call, message in [
        (lambda: aot.ParameterArchive(tmp_path / "text.irpa"), "cannot be read"),
        (lambda: aot.ParameterArchive(tmp_path / "none.irpa"), "cannot be read"),
        (lambda: builder.add_module(nn.Linear(1, 1)), "already has 'weight'"),
        (lambda: builder.add_tensor("m", torch.empty(1, device="meta")), "meta"),
    ]:
        with pytest.raises(TurbineError, match=message):
            call()
