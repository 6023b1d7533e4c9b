"""Times the way from a loaded model to a file, for turbine_te, iree-turbine and torch.onnx.export."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines import Setup, compile_with_turbine
from benchmarks.workloads import MODELS, Inputs, Workload
from turbine_te import aot
from turbine_te.runtime.machine import allowed_cores

_NAMES = ("torch.onnx.export", "save_onnx", "iree-turbine", "compile")


def exporters(setup: Setup, inputs: Inputs, shapes: Any) -> dict[str, Callable[[], object]]:
    """Each writes a new file, since replacing one waits for the disk."""
    model = setup.workload.model
    export = partial(aot.export, model, *inputs, dynamic_shapes=shapes)
    return {
        "torch.onnx.export": lambda: torch.onnx.export(
            model, inputs, setup.path(".onnx"), dynamo=True, dynamic_shapes=shapes, verbose=False
        ),
        "save_onnx": lambda: export().save_onnx(setup.path(".onnx")),
        "iree-turbine": partial(compile_with_turbine, setup, inputs),
        "compile": lambda: export().compile(setup.path(".vmfb")),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("workload", help=f"{', '.join(MODELS)}, or a text or image model on the hub")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dynamic", action="store_true", help="with dynamic batch and length, except for iree-turbine")
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload.load(options.workload)
        setup = Setup(workload, allowed_cores(), "host", Path(folder))
        # torch.onnx.export would fix the batch of an example with one row.
        runs = exporters(setup, workload.inputs(2, 128), workload.dynamic_shapes if options.dynamic else None)
        runs = {name: runs[name] for name in options.only}
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(options.rounds):
            for name, run in runs.items():
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
    for name, times in samples.items():
        print(f"{name:20}{statistics.median(times):7.1f} s")


if __name__ == "__main__":
    main()
