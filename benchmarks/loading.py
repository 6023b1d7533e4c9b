"""How long `turbine_te.load` takes, and what stays resident: `python -m benchmarks.loading FOLDER`.

It exports a model to the folder, unless an earlier run has, and loads each form in a new process without torch.
"""

import argparse
import json
import mmap
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import turbine_te as tte

FORMS = {"embedded": None, "irpa": None, "safetensors": "weights.safetensors"}


def export(folder: Path, workload: str, precision: str) -> None:
    import torch
    import transformers
    from safetensors.torch import save_model

    model = transformers.AutoModel.from_pretrained(workload, dtype="float32").eval()
    model = tte.quantize(model) if precision == "fp8" else model
    folder.mkdir(parents=True, exist_ok=True)
    ids = torch.zeros(1, 128, dtype=torch.int64)
    for name in ("embedded", "irpa"):
        tte.aot.export(model, ids, external_params=name == "irpa").compile(folder / f"{name}.vmfb")
    save_model(model, str(folder / "weights.safetensors"))


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure(folder: Path, form: str) -> dict[str, float]:
    load = tte.load  # the import is not counted
    before, start = resident(), time.perf_counter()
    params = FORMS[form] and folder / str(FORMS[form])
    run = load(folder / f"{'irpa' if params else form}.vmfb", params)
    figures = {"load": time.perf_counter() - start, "loaded": resident() - before}
    random = np.random.default_rng(0)
    run(random.integers(1000, size=(1, 128)))
    figures["first"] = time.perf_counter() - start
    for _ in range(3):
        run(random.integers(1000, size=(1, 128)))
    return figures | {"running": resident() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=FORMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.folder, options.measure)))
        return
    print("precision  weights      MB   load, ms  to first result, ms  resident over weights: loaded  running")
    for precision in ("float32", "fp8"):
        folder = options.folder / options.model.replace("/", "--") / precision
        if not (weights := folder / "weights.safetensors").exists():
            export(folder, options.model, precision)
        size = weights.stat().st_size
        for form in FORMS:
            command = [sys.executable, "-m", "benchmarks.loading", str(folder), "--measure", form]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(options.rounds)]
            median = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            print(
                f"{precision:10} {form:11} {size / 1e6:4.0f} {median['load'] * 1e3:9.0f} {median['first'] * 1e3:20.0f}"
                f" {median['loaded'] / size:30.2f} {median['running'] / size:8.2f}"
            )


if __name__ == "__main__":
    main()
