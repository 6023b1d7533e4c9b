"""Times `quantize`, calibration, and a procedure of a `CompiledModule` beside the same model exported plainly."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import turbine_te as tte
from benchmarks.timing import time_interleaved
from benchmarks.workloads import MODELS, Workload
from turbine_te import aot, recipe

_CALIBRATION_BATCHES = 8


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_quantizing(model: torch.nn.Module, inputs: Any) -> None:
    tte.quantize(torch.nn.Linear(2, 2))(torch.ones(2))  # for the imports
    print(f"quantize: {seconds(partial(tte.quantize, model)):.2f} s")
    calibrating = partial(tte.quantize, model, recipe.DelayedScaling(), calibrate=[inputs] * _CALIBRATION_BATCHES)
    print(f"with calibration on {_CALIBRATION_BATCHES} batches: {seconds(calibrating):.2f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preparation", description=__doc__)
    parser.add_argument(
        "workload", nargs="?", default="minilm", help=f"{', '.join(MODELS)}, or a text model on the hub"
    )
    workload = Workload.load(parser.parse_args().workload)
    model, inputs = workload.model, workload.inputs(1, 128)
    time_quantizing(model, inputs)

    class Procedure(aot.CompiledModule):
        def main(self: Any, ids: Any = aot.abstractify(inputs[0]), mask: Any = aot.abstractify(inputs[1])) -> Any:
            return model(ids, mask)

    runs: dict[str, Callable[[], Any]] = {"eager": partial(model, *inputs)}
    with tempfile.TemporaryDirectory() as folder:
        for name, exported in (("module", aot.export(model, *inputs)), ("procedure", aot.export(Procedure))):
            exported.compile(path := Path(folder, f"{name}.vmfb"))
            runs[name] = partial(tte.load(path), *inputs)
        for name, each in time_interleaved(runs, 5).items():
            print(f"{name}: {each * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
