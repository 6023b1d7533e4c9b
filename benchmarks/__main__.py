"""Times workloads on turbine_te and on each installed peer, interleaved in one run with equal threads."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines import ENGINES, Engine, Run, Setup
from benchmarks.limits import Limits, measure_limits
from benchmarks.timing import time_interleaved
from benchmarks.workloads import MODELS, Inputs, Workload
from turbine_te.runtime.machine import allowed_cores

_WEIGHT_BYTES = {"float32": 4, "bfloat16": 2, "fp8": 1, "fp8+bfloat16": 1, "int8": 1}


def parse_arguments() -> argparse.Namespace:
    names = list(dict.fromkeys(engine.name for engine in ENGINES))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="+", help=f"{', '.join(MODELS)}, or text and image models on the hub")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128])
    parser.add_argument("--threads", type=int, default=allowed_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--target", default="host", help="of turbine_te; x86-64-v3 also holds OpenVINO to AVX2")
    parser.add_argument("--engines", nargs="+", choices=names, default=names)
    parser.add_argument("--precisions", nargs="+", choices=list(_WEIGHT_BYTES), default=list(_WEIGHT_BYTES))
    parser.add_argument("--save", type=Path, help="a file to add the results to, for benchmarks.summary")
    return parser.parse_args()


def prepare(engines: list[Engine], setup: Setup, inputs: Inputs) -> Iterator[tuple[Engine, Run, torch.Tensor]]:
    """Those that work, each with its result."""
    for engine in engines:
        try:
            run = engine.prepare(engine.precision, setup, inputs)
            yield engine, run, torch.as_tensor(run()).float().clone()
        except Exception as error:
            if engine.is_ours:
                raise
            print(f"{engine.name} in {engine.precision} failed: {' '.join(repr(error).split())[:200]}", file=sys.stderr)


def measure(engines: list[Engine], setup: Setup, inputs: Inputs, rounds: int, limits: Limits) -> list[dict[str, Any]]:
    expected, flops, weights = setup.workload.reference(inputs)
    counted = inputs[1].bool() if setup.workload.reads_text else ...
    prepared = list(prepare(engines, setup, inputs))
    times, records = time_interleaved({engine: run for engine, run, _ in prepared}, rounds), []
    for engine, _, result in prepared:
        peak = limits.float32_flops if engine.precision == "float32" else limits.bfloat16_flops
        least = max(flops / peak, weights * _WEIGHT_BYTES[engine.precision] / limits.bytes_per_second)
        error = ((result - expected)[counted].norm() / expected[counted].norm()).item()
        figures = {"seconds": times[engine], "error": error, "of_limit": least / times[engine]}
        records.append({"engine": engine.name, "precision": engine.precision, "ours": engine.is_ours} | figures)
    return records


def report(title: str, records: list[dict[str, Any]]) -> None:
    peers = [each for each in records if each["precision"] == "float32" and not each["ours"]]
    baseline = min(peers or records, key=lambda each: each["seconds"])
    print(f"\n{title}; speed is relative to {baseline['engine']} in {baseline['precision']}")
    print(f"{'engine':19}{'precision':14}{'ms':>9}{'speed':>8}{'error':>10}{'of limit':>10}")
    for each in records:
        times = f"{each['seconds'] * 1e3:9.2f}{baseline['seconds'] / each['seconds']:7.2f}x"
        print(
            f"{each['engine']:19}{each['precision']:14}{times}{each['error']:10.1e}{each['of_limit']:10.0%}", flush=True
        )


@torch.no_grad()
def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    limits = measure_limits(options.threads, options.target)
    print(
        f"limits on {options.threads} threads: {limits.float32_flops / 1e9:.0f} GFLOP/s in float32, "
        f"{limits.bfloat16_flops / 1e9:.0f} in bfloat16, {limits.bytes_per_second / 1e9:.0f} GB/s from memory"
    )
    for name in options.workloads:
        workload = Workload.load(name)
        has_linears = any(isinstance(each, torch.nn.Linear) for each in workload.model.modules())
        precisions = [each for each in options.precisions if has_linears or _WEIGHT_BYTES[each] > 1]
        engines = [each for each in ENGINES if each.name in options.engines and each.precision in precisions]
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(workload, options.threads, options.target, Path(folder))
            for batch, tokens in itertools.product(options.batch, options.tokens if workload.reads_text else [0]):
                title = f"{name}, {batch} x {tokens or 'image'}"
                report(
                    title, records := measure(engines, setup, workload.inputs(batch, tokens), options.rounds, limits)
                )
                if options.save:
                    with options.save.open("a") as file:
                        print(json.dumps({"title": title, "records": records}), file=file)


if __name__ == "__main__":
    main()
