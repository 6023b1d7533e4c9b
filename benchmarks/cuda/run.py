"""Runs the checks and benchmarks that `build` wrote. Start it in that folder."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.cuda import behaviour, decoding, speed
from benchmarks.cuda.trials import Trial
from turbine_te.runtime import load
from turbine_te.runtime.cuda_driver import installed_gpus


def check_module(path: Path) -> None:
    run = load(path)
    for number, fields in enumerate(torch.load(path.with_name("trials.pt"))):
        trial = Trial(**fields)
        error = trial.error(run, "cuda")
        assert error <= trial.tolerance, f"call {number} errs by {error:.1e}, and may by {trial.tolerance:.1e}"


def checks(folder: Path) -> Iterator[tuple[str, Callable[[], None]]]:
    """Those for every architecture whose code this GPU can run."""
    gpu = installed_gpus()[0]
    for path in sorted(folder.glob("checks/*/*.vmfb")):
        if gpu.runs(path.stem):
            yield f"{path.stem}: {path.parent.name}", partial(check_module, path)
    for check in behaviour.CHECKS:
        yield f"runtime: {check.__name__}", partial(check, folder / "behaviour.vmfb")


def run_checks(folder: Path, only: str) -> bool:
    chosen, failures = [(name, check) for name, check in checks(folder) if only in name], 0
    for name, check in chosen:
        try:
            check()
        except Exception:
            failures += 1
            print(f"FAILED {name}\n{traceback.format_exc(-1)}")
    print(f"{len(chosen) - failures} of {len(chosen)} checks passed")
    return bool(chosen) and not failures


@torch.no_grad()
def main() -> None:
    parts = ["checks", "kernels", "layer", "decoding"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda.run", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", default="", help="runs the checks and kernels whose names contain this")
    parser.add_argument("--rounds", type=int, default=5)
    options, folder = parser.parse_args(), Path.cwd()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    passed = "checks" not in options.parts or run_checks(folder, options.only)
    if "kernels" in options.parts:
        speed.time_kernels(folder / "timed", options.rounds, options.only)
    if "layer" in options.parts:
        speed.time_layer(folder / "timed", options.rounds)
    if "decoding" in options.parts:
        passed &= decoding.time_decoding(folder / "timed", options.rounds)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
