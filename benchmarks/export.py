"""Times the way from a loaded model to a file, for turbine_te and torch.onnx.export."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.engines import Setup
from benchmarks.workloads import MODELS, Workload
from turbine_te import aot
from turbine_te.runtime.machine import allowed_cores

_BASELINE = "torch.onnx.export"


def exporters(setup: Setup, shapes: Any) -> dict[str, Callable[[], object]]:
    model, inputs, folder = setup.workload.model, setup.workload.inputs, setup.folder
    export = partial(aot.export, model, *inputs, dynamic_shapes=shapes)
    return {
        _BASELINE: lambda: torch.onnx.export(
            model, inputs, folder / "theirs.onnx", dynamo=True, dynamic_shapes=shapes, verbose=False
        ),
        "save_onnx": lambda: export().save_onnx(folder / "ours.onnx"),
        "compile": lambda: export().compile(folder / "ours.vmfb"),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("workload", help=f"{', '.join(MODELS)}, or a text model's name on the Hugging Face hub")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dynamic", action="store_true", help="with dynamic batch and length")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        # torch.onnx.export would fix the batch of an example with one row.
        setup = Setup(Workload.load(options.workload, 2, 128), allowed_cores(), "host", Path(folder))
        runs = exporters(setup, setup.dynamic_shapes if options.dynamic else None)
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(options.rounds):
            for name, run in runs.items():
                start = time.perf_counter()
                run()
                samples[name].append(time.perf_counter() - start)
    for name, times in samples.items():
        seconds = statistics.median(times)
        print(f"{name:20}{seconds:7.1f} s{seconds / statistics.median(samples[_BASELINE]):7.2f} of {_BASELINE}'s time")


if __name__ == "__main__":
    main()
