"""`llm.export` for a GPU: its arithmetic in Triton's interpreter, and what its compiled module does for a token."""

import re
from collections import Counter
from functools import cache

import pytest
import torch

from benchmarks.cuda import build, decoding
from benchmarks.cuda.llama import Llama, PlainLlama
from benchmarks.cuda.speed import load_with
from benchmarks.cuda.trials import worst_error
from benchmarks.cuda.workloads import in_fp8
from tests.cuda.cases import make
from tests.cuda.interpreter import Interpreted
from tests.cuda.language_models import CONVERSATIONS
from tests.cuda.test_compile import manifest_of
from turbine_te.backends.iree.cuda import compile_for_gpu
from turbine_te.backends.iree.targets import resolve_gpu_target
from turbine_te.kernels.cuda.cache import CachedAttention
from turbine_te.kernels.cuda.gpu import GPUS

_TINY = Llama(vocabulary=40, width=64, hidden=48, layers=1, heads=4, key_heads=2, contexts=(5,), tokens=4)


@cache
def exported(name):
    return make(name, CONVERSATIONS).export()


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_conversations_agree_with_eager(name):
    run = Interpreted(exported(name).program, "sm_90")
    assert {kernel.turns for kernel in run.kernels if kernel.name == "cache_write"} == {"gpt2" not in name}
    for number, trial in enumerate(make(name, CONVERSATIONS).trials()):
        assert trial.error(run, "cpu") <= trial.tolerance, number


def test_one_token_fills_the_gpu():
    shape = {"heads": 32, "key_heads": 8, "depth": 64, "value_depth": 64, "dtype": torch.bfloat16, "scale": 0.125}
    for gpu in GPUS.values():
        kernel = CachedAttention(gpu, 8192, queries=4, **shape)
        assert gpu.multiprocessors < kernel.workgroups(4) <= 2 * gpu.multiprocessors


@pytest.mark.parametrize("architecture", GPUS)
def test_a_token_is_one_submission_with_the_cache_in_place(tmp_path, architecture):
    """Prompts need three kernels for each product, which take long to compile. So they are left to one target."""
    program = exported("llm FP8 llama").program.copy()
    if architecture != "sm_90":
        program.entry_points = [entry for entry in program.entry_points if entry.name == "decode"]
    target, path = resolve_gpu_target(f"cuda:{architecture}"), tmp_path / "model.vmfb"
    compile_for_gpu(program, target, path, [f"--dump-compilation-phases-to={tmp_path}"])
    assert {"cache_write", "cached_attention", "merge"} <= set(manifest_of(path).kernels)

    text = next(tmp_path.glob("*.stream.mlir")).read_text()
    decode = text.partition("util.func public @decode$async")[2].partition("util.return")[0]
    work, status = decode.split("stream.cmd.execute")[1:]
    assert "stream.cmd.dispatch" not in status
    assert decode.count("stream.resource.load") == status.count("stream.resource.load") == 1
    assert not re.search(r"stream\.cmd\.copy .*<variable>", work)  # the cache is a variable
    ours = Counter(re.findall(r"dispatch @turbine_te_([a-z_]+)_\d+", work))
    assert ours == {"rows": 5, "matmul": 6, "cache_write": 1, "cached_attention": 1, "merge": 1}


def test_the_benchmark_s_peer_is_the_model_that_transformers_has():
    model, weights, ids = build.transformers_llama(_TINY), _TINY.weights("cpu"), torch.randint(40, (1, 9))
    model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    plain = PlainLlama(_TINY, {name: each.float() for name, each in weights.items()}, 12, compiled=False)
    logits = torch.cat([plain.prefill(ids[:, :8]), plain.decode(ids[:, 8:])])
    assert worst_error([logits], [model.float()(ids).logits[0, 7:]]) < 1e-5


def test_the_benchmark_runs_and_checks_its_logits(tmp_path, capsys):
    """With a module for the CPU in the GPU's place."""
    build.export_llama(_TINY).compile(path := tmp_path / "llama.vmfb")
    weights = _TINY.weights("cpu")
    ours = load_with(path, in_fp8(weights, _TINY.products))
    assert decoding.compare(_TINY, weights, ours, 1, compiled=False)
    assert capsys.readouterr().out.count("tokens/s") == 3
    assert not decoding.compare(_TINY, _TINY.weights("cpu"), ours, 1, compiled=False)
