"""Compares the FP8 recipes on a language model: perplexity, size and speed, all through the compiled artifact."""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import turbine_te as tte
from benchmarks.timing import time_interleaved
from turbine_te import recipe
from turbine_te.runtime import LoadedModel

_WINDOW, _TIMED_TOKENS, _CALIBRATION_WINDOWS = 512, 128, 8
RECIPES = [
    recipe.Float8RowwiseScaling(),
    recipe.Float8WeightOnly(),
    recipe.Float8CurrentScaling(),
    recipe.DelayedScaling(),
    recipe.Float8BlockScaling(),
    recipe.MXFP8BlockScaling(),
]


def perplexity(run: LoadedModel, windows: torch.Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(run(ids).logits[0, :-1], ids[0, 1:]) for ids in windows]
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, the Python language reference")
    parser.add_argument("--windows", type=int, default=32, help=f"how many runs of {_WINDOW} tokens to score")
    options = parser.parse_args()

    model = tte.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    text = options.text.read_text("utf-8") if options.text else "\n".join(dict.fromkeys(topics.values()))
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[
        0
    ]
    windows = ids[: len(ids) // _WINDOW * _WINDOW].reshape(-1, 1, _WINDOW)
    calibration, scored = windows[-_CALIBRATION_WINDOWS:], windows[:-_CALIBRATION_WINDOWS][: options.windows]
    if not len(scored):
        parser.error(f"the text must have at least {(_CALIBRATION_WINDOWS + 1) * _WINDOW} tokens")

    shapes = ({1: torch.export.Dim("length", min=2, max=_WINDOW)},)
    rows, runs = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for each in (None, *RECIPES):
            name = type(each).__name__ if each else "float32"
            inputs = list(calibration) if isinstance(each, recipe.DelayedScaling) else None
            variant = tte.quantize(model, each, calibrate=inputs) if each else model
            path = Path(folder, f"{name}.vmfb")
            tte.aot.export(variant, scored[0], dynamic_shapes=shapes, external_params=True).compile(path)
            run = tte.load(path)
            rows[name] = perplexity(run, scored), path.with_suffix(".irpa").stat().st_size
            runs[name] = partial(run, scored[0, :, :_TIMED_TOKENS])
        times = time_interleaved(runs, rounds=10)
    print(f"{'recipe':24}{'perplexity':>11}{'rise':>8}{'MB':>6}{f'ms for {_TIMED_TOKENS} tokens':>20}")
    for name, (score, size) in rows.items():
        print(f"{name:24}{score:11.3f}{score / rows['float32'][0] - 1:8.1%}{size / 1e6:6.0f}{times[name] * 1e3:20.1f}")


if __name__ == "__main__":
    main()
