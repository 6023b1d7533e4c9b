"""Times torch.compile with our back end against the artifact that is made ahead of time."""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks.engines import Setup, ours
from benchmarks.timing import time_interleaved
from benchmarks.workloads import MODELS, Workload
from turbine_te.runtime.machine import allowed_cores
from turbine_te.torch_compile import FallbackWarning

_BASELINE = "ahead of time"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    parser.add_argument("workload", nargs="?", default="minilm", help=f"{', '.join(MODELS)}, or a name on the hub")
    parser.add_argument("--precision", choices=["float32", "fp8"], default="float32")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.simplefilter("error", FallbackWarning)
    torch.set_num_threads(allowed_cores())

    with tempfile.TemporaryDirectory() as folder:
        workload = Workload.load(options.workload)
        inputs = workload.inputs(options.batch, options.tokens)
        setup = Setup(workload, allowed_cores(), "host", Path(folder))
        model = setup.model(options.precision)
        runs = {_BASELINE: ours(options.precision, setup, inputs)}
        runs["torch.compile"] = partial(torch.compile(model, backend="turbine_te", dynamic=True), *inputs)
        start = time.perf_counter()
        runs["torch.compile"]()
        print(f"The first call of torch.compile took {time.perf_counter() - start:.1f} s.")
        times = time_interleaved(runs, options.rounds)
        expected = workload.model(*inputs)
        for name, seconds in times.items():
            error = (runs[name]() - expected).norm() / expected.norm()
            print(f"{name:16}{seconds * 1e3:8.2f} ms{seconds / times[_BASELINE]:7.2f}x   error {error:.1e}")


if __name__ == "__main__":
    main()
