"""Times the modules and their peers by turns. Every call ends with the GPU idle, and the clock is the host's."""

import math
import tempfile
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from benchmarks.cuda import stock
from benchmarks.cuda.workloads import KERNELS, PRODUCTS, STACKED, TOKENS, WIDTH, in_fp8, layer_weights, plain_layer
from benchmarks.timing import time_interleaved
from turbine_te.runtime import arrays, load
from turbine_te.runtime.parameters import write_archive

OURS = "turbine_te"


def time_kernels(folder: Path, rounds: int, only: str) -> None:
    for name, work in KERNELS.items():
        if only in name:
            run, operands = load(folder / f"{name}.vmfb"), work.operands("cuda")
            runs = {OURS: lambda run=run, operands=operands: run(*operands)}
            runs |= {peer: _as_graph(call) for peer, call in work.peers(*operands).items()}
            times = {key: each / math.prod(work.counts) for key, each in _timed(runs, rounds).items()}
            report(name, times, {key: f"{work.flops / each / 1e12:7.1f} TFLOP/s" for key, each in times.items()})


def time_layer(folder: Path, rounds: int) -> None:
    weights, x = layer_weights("cuda", torch.bfloat16), torch.randn(1, TOKENS, WIDTH, device="cuda").bfloat16()
    fp8, half = (
        load_with(folder / "layer.vmfb", in_fp8(weights, PRODUCTS)),
        load_with(folder / "bfloat16 layer.vmfb", weights),
    )
    compiled = torch.compile(plain_layer)
    runs = {
        OURS: lambda: fp8(x),
        f"{OURS}, bfloat16": lambda: half(x),
        "torch.compile, bfloat16": lambda: compiled(x, weights),
        "eager, bfloat16": lambda: plain_layer(x, weights),
    }
    if (folder / stock.FILE).exists():
        runs["stock IREE, float16"] = partial(stock.load(folder, weights), x.half())
    expected = plain_layer(x.float(), {name: each.float() for name, each in weights.items()})
    errors = {key: f"error {(run() - expected).norm() / expected.norm():.1e}" for key, run in runs.items()}
    report("FP8 TransformerLayer", _timed(runs, rounds), errors)

    stack = load_with(folder / "layers.vmfb", {f"0.{name}": each for name, each in in_fp8(weights, PRODUCTS).items()})
    runs = {OURS: lambda: stack(x), "torch.compile, bfloat16": lambda: reduce(compiled, [weights] * STACKED, x)}
    times = {key: each / STACKED for key, each in _timed(runs, rounds).items()}
    report(f"The same, {STACKED} layers to a call", times, dict.fromkeys(times, ""))


def load_with(path: Path, weights: Mapping[str, torch.Tensor]) -> Callable[..., Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_archive(file := Path(folder, "weights.irpa"), {name: arrays.from_torch(w) for name, w in weights.items()})
        return load(path, file)


def _as_graph(call: Callable[[], Any]) -> Callable[[], None]:
    """Spares torch the cost of launching many small kernels from Python."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return lambda: (graph.replay(), call)[0]  # `call` keeps its operands alive


def _timed(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    waited = {key: lambda run=run: (run(), torch.cuda.synchronize()) for key, run in runs.items()}
    return time_interleaved(waited, rounds)


def report(name: str, times: Mapping[str, float], notes: Mapping[str, str]) -> None:
    print(name)
    for key, seconds in times.items():
        print(f"  {key:34}{seconds * 1e6:10.1f} us {seconds / times[OURS]:6.2f}x ours  {notes[key]}")
