import copy
import gc
import importlib.metadata
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import turbine_te as tte
from tests.support import Call, assert_same, mlp, randomized, relative_error
from turbine_te import aot, ops
from turbine_te.runtime.model import read_manifest
from turbine_te.torch_compile import FallbackWarning, backend, building

pytestmark = pytest.mark.filterwarnings("error::turbine_te.torch_compile.FallbackWarning")
compiled = partial(torch.compile, backend=backend)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The tests share it, so that a graph is compiled once."""
    torch.compiler.reset()
    folder = tmp_path_factory.getbasetemp() / "compiled graphs"
    monkeypatch.setenv("TURBINE_TE_CACHE_DIR", str(folder))
    return folder


def _spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def spy(*args, **kwargs):
        calls.append((args, result := original(*args, **kwargs)))
        return result

    monkeypatch.setattr(owner, name, spy)
    return calls


@pytest.fixture
def exports(monkeypatch):
    return _spy(monkeypatch, aot, "export")


@pytest.fixture
def loads(monkeypatch):
    return _spy(monkeypatch, building, "load")


def test_an_encoder_gets_the_kernels_of_export_at_every_size(tmp_path, loads):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = randomized(transformers.BertModel(transformers.BertConfig(vocab_size=50, use_cache=False, **sizes)))
    run = torch.compile(model, backend="turbine_te", dynamic=True, fullgraph=True)
    for batch, length in ((3, 9), (4, 17), (2, 2)):
        ids = torch.randint(50, (batch, length))
        assert_same(run, model, ids, (torch.arange(length) < length - 1).repeat(batch, 1).long())
    ((_, artifact),) = loads
    shape = {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("length", min=2, max=512)}
    ids = torch.randint(50, (3, 9))
    aot.export(model, ids, torch.ones_like(ids), dynamic_shapes=(shape, shape)).compile(tmp_path / "m.vmfb")
    assert artifact.manifest.kernels == read_manifest(tmp_path / "m.vmfb").kernels
    assert len(artifact.manifest.entry_points[0].variants[0].inputs) == 2
    with pytest.raises(IndexError):
        run(ids + 50, torch.ones_like(ids))


def test_graph_breaks_mutation_and_views():
    def forward(self, x, count):
        self.total += self.layers(x).sum(0)
        x.mul_(2)
        if self.total.sum() > -1e9:
            turned = x.t() * count
        return turned, turned[1:], x[:, :2], self.total + 0

    model = Call(forward, layers=mlp(), total=torch.zeros(4))
    twin = copy.deepcopy(model)
    run = compiled(twin, dynamic=True)
    for rows, count in ((3, 7), (5, 9), (6, 2)):
        assert_same(run, model, torch.randn(rows, 8), count)
    turned, part, given, _ = run(x := torch.randn(3, 8), 7)
    assert turned.stride() == (x.t() * 7).stride()
    assert (part.data_ptr(), given.data_ptr()) == (turned[1:].data_ptr(), x.data_ptr())


CHANGES = {
    "in place": lambda model: model[0].weight.mul_(1.5),
    "one element, through data": lambda model: model[2].weight.data[1, 2].add_(1),
    "another tensor as data": lambda model: setattr(model[0].bias, "data", torch.randn(16)),
    "another parameter": lambda model: setattr(model[2], "bias", nn.Parameter(torch.randn(4))),
    "through NumPy": lambda model: model[0].weight.detach().numpy()[0].fill(np.float32(torch.randn(()))),
    "a state dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "none": lambda model: None,
}


@settings(max_examples=8)
@given(st.lists(st.sampled_from(list(CHANGES)), min_size=4, max_size=7))
def test_changed_weights_are_followed(changes):
    torch.compiler.reset()
    model, x = mlp(), torch.randn(3, 8)
    run = compiled(model)
    for change in changes:
        for _ in range(3):
            assert_same(run, model, x)
        CHANGES[change](model)
    assert_same(run, model, x)


def test_weights_are_packed_once_for_each_module_and_leave_with_it(tmp_path, loads):
    models, x = [mlp(), mlp()], torch.randn(3, 8)
    save_file(mlp().state_dict(), tmp_path / "w.safetensors")
    models[1].load_state_dict(load_file(tmp_path / "w.safetensors"), assign=True)
    for model in models * 3:
        assert_same(compiled(model), model, x)
    assert [len(artifact.manifest.tensors) for _, artifact in loads] == [4, 4]
    model[0].weight.data[0, 0] = 5
    assert_same(compiled(model), model, x)
    artifacts = [weakref.ref(artifact) for _, artifact in loads]
    del loads[:], models[:], model
    gc.collect()
    assert [each() for each in artifacts] == [None] * 3


def test_a_weight_that_keeps_changing_or_has_a_numpy_view_becomes_an_input(loads):
    model, x = mlp(), torch.randn(3, 8)
    run = compiled(model)
    for _ in range(8):
        model[0].weight.add_(0.1)
        assert_same(run, model, x)
    assert [len(artifact.manifest.tensors) for _, artifact in loads] == [4, 4, 4, 3]

    torch.compiler.reset()
    view = model[0].weight.detach().numpy()
    for _ in range(2):
        assert_same(run, model, x)
        view[0] += 1


@pytest.mark.parametrize("lengths", [(5, 5, 5), pytest.param((5, 7, 6), marks=pytest.mark.slow)])
def test_training_follows_eager_through_dropout_and_attention(lengths):
    def forward(self, x):
        heads = self.project(self.norm(x)).unflatten(-1, (2, 4)).transpose(1, 2)
        values = functional.dropout(heads, 0.25)
        return functional.scaled_dot_product_attention(heads, heads, values, is_causal=True).square().mean()

    model = Call(forward, norm=nn.LayerNorm(8), project=nn.Linear(8, 8))
    twin = copy.deepcopy(model)
    run = compiled(twin, dynamic=len(set(lengths)) > 1, fullgraph=True)
    for step, length in enumerate(lengths):
        x, found = torch.randn(3, length, 8), []
        for call, owner in ((run, twin), (model, model)):
            torch.manual_seed(step)
            with torch.enable_grad():
                (loss := call(leaf := x.clone().requires_grad_())).backward()
            found.append([loss, leaf.grad, *(each.grad for each in owner.parameters())])
            torch.optim.SGD(owner.parameters(), lr=0.5).step()
            owner.zero_grad()
        torch.testing.assert_close(*found)


def test_the_fast_paths_of_torch_s_attention_layers():
    def forward(self, x, padding):
        x = self.late(self.early(x, src_key_padding_mask=padding), src_mask=torch.ones(4, 4).triu(1).bool())
        return self.attention(x, x, x, key_padding_mask=padding)

    layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    parts = {"early": layer(), "late": layer(activation="gelu", norm_first=True)}
    model = randomized(Call(forward, attention=nn.MultiheadAttention(8, 2, batch_first=True), **parts))
    assert_same(compiled(model), model, torch.randn(3, 4, 8), torch.arange(4) > torch.arange(3)[:, None])


def test_sizes_that_an_artifact_refuses_get_another(loads, monkeypatch):
    monkeypatch.setattr(building, "_dynamic_shape", lambda value, axes: None)
    monkeypatch.setattr(building, "cached_path", lambda *key: None)
    run = compiled(lambda x: x * 2, dynamic=True)
    for size in (3, 4, 4, 3):
        assert run(torch.ones(size)).tolist() == [2] * size
    assert len(loads) == 2


def test_fp8_layers_run_on_the_kernel(loads):
    model, x = tte.quantize(mlp(32, 64, 16)), torch.randn(5, 32)
    with torch.inference_mode():
        assert relative_error(compiled(model, fullgraph=True)(x), model(x)) < 1e-3
    assert loads[0][1].manifest.kernels["matmul"] == 2


def test_the_cache_is_keyed_by_graph_target_and_versions(tmp_path, monkeypatch, exports):
    monkeypatch.setenv("TURBINE_TE_CACHE_DIR", str(folder := tmp_path / "cache"))

    def count_exports(function, x, **options):
        torch.compiler.reset()
        exports.clear()
        assert_same(compiled(function, options=options), function, x)
        return len(exports)

    x = torch.randn(4)
    assert [count_exports(lambda x: x * 2, x), count_exports(lambda x: x * 2, x + 1)] == [1, 0]
    (entry,) = folder.iterdir()
    entry.unlink()  # it is mapped, and so must not be written into
    entry.write_bytes(b"damaged")
    assert count_exports(lambda x: x * 2, x) == 1
    assert count_exports(lambda x: x * 3, x) == 1
    assert count_exports(lambda x: x * 2, x.double()) == 1
    assert count_exports(lambda x: x * 2, x, target="generic") == 1
    monkeypatch.setattr("turbine_te.torch_compile.cache._versions", lambda: (importlib.metadata.version("numpy"),))
    assert count_exports(lambda x: x * 2, x) == 1
    assert folder.stat().st_mode & 0o077 == 0


def test_a_changed_lowering_is_not_served_from_the_cache():
    @torch.library.custom_op("compile_tests::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    for factor in (2, 3):
        torch.compiler.reset()
        ops.register_lowering(scaled, lambda x, factor=factor: x * factor)
        assert compiled(lambda x: scaled(x))(torch.ones(2)).tolist() == [factor] * 2


def test_what_cannot_be_compiled_runs_on_torch_with_a_warning():
    def spectrum(x):
        return torch.fft.rfft(x).abs()

    with pytest.warns(FallbackWarning, match="fft"):
        assert_same(compiled(spectrum), spectrum, torch.randn(8))


@pytest.mark.parametrize("options", [{"options": {"thread": 1}}, {"options": {"target": "z80"}}, {"mode": "fast"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"'(thread|z80|fast)'"):
        compiled(lambda x: x + 1, **options)(torch.ones(2))
