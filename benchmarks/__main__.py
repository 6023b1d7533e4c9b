"""Times a workload on turbine_te and on each installed peer, interleaved in one run with equal threads."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.engines import ENGINES, Engine, Run, Setup
from benchmarks.limits import Limits, measure_limits
from benchmarks.timing import time_interleaved
from benchmarks.workloads import MODELS, Workload
from turbine_te.runtime.machine import allowed_cores

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "fp8": 1, "fp8+bfloat16": 1}


def parse_arguments() -> argparse.Namespace:
    names = list(dict.fromkeys(engine.name for engine in ENGINES))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workload", help=f"{', '.join(MODELS)}, or a text model's name on the Hugging Face hub")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=allowed_cores())
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--target", default="host", help="the CPU that turbine_te compiles for")
    parser.add_argument("--engines", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", choices=list(_WEIGHT_BYTES), default=list(_WEIGHT_BYTES))
    return parser.parse_args()


def prepare(engines: list[Engine], setup: Setup) -> tuple[dict[Engine, Run], dict[Engine, str]]:
    runs, absent = {}, {}
    for engine in engines:
        print(f"preparing {engine.name} in {engine.precision}", file=sys.stderr)
        try:
            run = engine.prepare(engine.precision, setup)
            run()
            runs[engine] = run
        except ModuleNotFoundError as error:
            absent[engine] = f"not installed ({error.name})"
        except Exception as error:
            if engine.is_ours:
                raise
            absent[engine] = f"failed: {' '.join(str(error).split())[:200]}"
    return runs, absent


def report(workload: Workload, runs: dict[Engine, Run], times: dict[Engine, float], limits: Limits) -> None:
    flops, weights = workload.cost()
    tokens = workload.inputs[1].bool()
    expected = workload.model(*workload.inputs)[tokens]
    peers = {engine: each for engine, each in times.items() if engine.precision == "float32" and not engine.is_ours}
    baseline = min(peers or times, key=times.__getitem__)
    print(
        f"limits: {limits.float32_flops / 1e9:.0f} GFLOP/s in float32, {limits.bfloat16_flops / 1e9:.0f} in bfloat16, "
        f"{limits.bytes_per_second / 1e9:.0f} GB/s from memory\n"
        f"speed is relative to {baseline.name} in {baseline.precision}\n"
    )
    print(f"{'engine':17}{'precision':14}{'ms':>9}{'speed':>8}{'error':>10}{'of limit':>10}")
    for engine, seconds in times.items():
        error = (torch.as_tensor(runs[engine]()).float()[tokens] - expected).norm() / expected.norm()
        peak = limits.float32_flops if engine.precision == "float32" else limits.bfloat16_flops
        least = max(flops / peak, weights * _WEIGHT_BYTES[engine.precision] / limits.bytes_per_second)
        figures = f"{seconds * 1e3:9.2f}{times[baseline] / seconds:7.2f}x{error:10.1e}{least / seconds:10.0%}"
        print(f"{engine.name:17}{engine.precision:14}{figures}")


@torch.no_grad()
def main() -> None:
    options = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    workload = Workload.load(options.workload, options.batch, options.tokens)
    engines = [each for each in ENGINES if each.name in options.engines and each.precision in options.precisions]
    with tempfile.TemporaryDirectory() as folder:
        runs, absent = prepare(engines, Setup(workload, options.threads, options.target, Path(folder)))
        print(f"{options.workload}, batch {options.batch}, {options.tokens} tokens, {options.threads} threads")
        if runs:
            limits = measure_limits(options.threads, options.target, Path(folder))
            report(workload, runs, time_interleaved(runs, options.rounds), limits)
    for engine, reason in absent.items():
        print(f"{engine.name:17}{engine.precision:14}{reason}")


if __name__ == "__main__":
    main()
