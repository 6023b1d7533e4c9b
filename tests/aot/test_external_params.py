import iree.runtime as rt
import pytest
import torch
import transformers
from safetensors.torch import save_file, save_model
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot


def tied_model():
    model = Call(
        lambda self, ids: self.head(self.embed(ids) + self.shift + self.hidden),
        embed=nn.Embedding(300, 64),
        head=nn.Linear(64, 300),
        unused=nn.Linear(2, 2),
        shift=torch.randn(64),
    )
    model.head.weight = model.embed.weight
    model.register_buffer("hidden", torch.arange(64.0) / 64, persistent=False)
    return model


IDS = torch.tensor([[1, 299, 7]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("external")
    aot.export(tied_model(), IDS, external_params=True).compile(folder / "m.vmfb")
    return folder


def test_the_archive_mirrors_the_state_dict_with_tied_weights_once(folder):
    index = rt.ParameterIndex()
    index.load(str(folder / "m.irpa"))
    assert {name for name, _ in index.items()} == set(tied_model().state_dict()) - {"head.weight"}
    assert (folder / "m.vmfb").stat().st_size < 300 * 64 * 4


@pytest.mark.parametrize("kind", ["irpa", "one name", "other name", "both names"])
def test_the_same_module_runs_other_weights(folder, tmp_path, kind):
    other, path = tied_model(), tmp_path / "other.safetensors"
    tensors = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    if kind == "irpa":
        aot.export(other, IDS, external_params=True).compile(tmp_path / "other.vmfb")
        path = tmp_path / "other.irpa"
    else:
        tensors.pop({"one name": "head.weight", "other name": "embed.weight"}.get(kind), None)
        save_file(tensors, path)
    assert_same(tte.load(folder / "m.vmfb", params=path), other, IDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("shift"), r"'shift' is missing; expected float32 of shape \[64\]"),
        (lambda tensors: tensors.update(shift=torch.ones(8, 8)), r"'shift' is float32 of shape \[8, 8\]"),
        (lambda tensors: tensors.update(shift=torch.ones(64, dtype=torch.int32)), "'shift' is int32"),
        (lambda tensors: tensors["head.weight"].zero_(), "were one tied tensor"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(folder, tmp_path, change, message):
    tensors = {name: tensor.clone() for name, tensor in tied_model().state_dict().items()}
    change(tensors)
    save_file(tensors, tmp_path / "bad.safetensors")
    with pytest.raises(TurbineError, match=message):
        tte.load(folder / "m.vmfb", params=tmp_path / "bad.safetensors")


@pytest.mark.parametrize("name", ["m.vmfb", "m.irpa", "m.safetensors"])
@pytest.mark.parametrize("keep", [0, 0.001, 0.5, 0.9])
def test_a_truncated_file_is_an_error(folder, tmp_path, name, keep):
    save_model(tied_model(), folder / "m.safetensors")
    content = (folder / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * keep)])
    module, params = (tmp_path / name, folder / "m.irpa") if name == "m.vmfb" else (folder / "m.vmfb", tmp_path / name)
    with pytest.raises(TurbineError, match=name):
        tte.load(module, params=params)


def test_an_archive_of_another_shape_is_refused(tmp_path):
    aot.export(nn.Linear(2, 6, bias=False), torch.ones(2), external_params=True).compile(tmp_path / "a.vmfb")
    aot.export(nn.Linear(6, 2, bias=False), torch.ones(6), external_params=True).compile(tmp_path / "b.vmfb")
    with pytest.raises(TurbineError, match=r"'weight' is float32 of shape \[2, 6\]"):
        tte.load(tmp_path / "a.vmfb", params=tmp_path / "b.irpa")


def test_fp8_weights_and_scales_come_from_the_file(tmp_path):
    x = torch.randn(5, 8).bfloat16()
    aot.export(tte.quantize(mlp()).bfloat16(), x, external_params=True).compile(tmp_path / "m.vmfb")
    other = tte.quantize(mlp()).bfloat16()
    other[2].weight_scale *= 3
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    run = tte.load(tmp_path / "m.vmfb", params=tmp_path / "other.safetensors")
    assert (run(x) - other(x)).norm() < 0.05 * other(x).norm()


def test_state_never_writes_to_the_file(tmp_path):
    model = Call(lambda self, x: self.total[:2].add_(x) + 0, total=torch.arange(5000.0))
    aot.export(model, torch.ones(2), external_params=True).compile(tmp_path / "m.vmfb")
    before, first, second = (
        (tmp_path / "m.irpa").read_bytes(),
        tte.load(tmp_path / "m.vmfb"),
        tte.load(tmp_path / "m.vmfb"),
    )
    assert [run(torch.ones(2))[0].item() for run in (first, first, second)] == [1, 2, 1]
    assert (tmp_path / "m.irpa").read_bytes() == before


def test_a_large_weight_changed_before_compiling_is_an_error(tmp_path):
    model = nn.Linear(512, 512)
    exported = aot.export(model, torch.ones(512), external_params=True)
    model.weight.data.mul_(2)
    with pytest.raises(TurbineError, match="'weight' was changed after the export"):
        exported.compile(tmp_path / "m.vmfb")


@pytest.mark.parametrize("fp8", [False, True])
def test_a_llama_on_the_meta_device(tmp_path, fp8):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, use_cache=False, tie_word_embeddings=True, initializer_range=0.3, **sizes
    )
    prepare = tte.quantize if fp8 else lambda model: model
    with torch.device("meta"):
        empty = prepare(transformers.LlamaForCausalLM(config).eval())
    ids = torch.randint(50, (1, 9))
    aot.export(empty, ids, external_params=True).compile(tmp_path / "m.vmfb")
    assert empty.model.rotary_emb.inv_freq.is_meta
    with pytest.raises(TurbineError, match=r"m\.irpa' does not exist"):
        tte.load(tmp_path / "m.vmfb")

    real = prepare(transformers.LlamaForCausalLM(config).eval())
    save_model(real, tmp_path / "real.safetensors")
    run = tte.load(tmp_path / "m.vmfb", params=tmp_path / "real.safetensors")
    torch.testing.assert_close(run(ids).logits, real(ids).logits, rtol=1e-4, atol=1e-4)


def test_values_that_a_meta_model_lacks_are_refused_by_name():
    with torch.device("meta"):
        model = tied_model()
    with pytest.raises(TurbineError, match="'hidden' is on the meta device"):
        aot.export(model, IDS, external_params=True)
    with pytest.raises(TurbineError, match="external_params=True"):
        aot.export(nn.Linear(2, 2, device="meta"), torch.ones(2))
