"""`turbine-te bench`."""

import math
import re
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from turbine_te.cli.calls import entry_point, given_inputs, load_artifact
from turbine_te.errors import UsageError
from turbine_te.runtime import LoadedModel
from turbine_te.runtime.arrays import numpy_dtype
from turbine_te.runtime.manifest import ValueSpec, Variant

_USUAL_LENGTH, _DECODED_TOKENS, _LEAST_CALLS = 128, 32, 3


def main(options: Namespace) -> None:
    start = time.perf_counter()
    run = load_artifact(options)
    loading = time.perf_counter() - start
    model = run.manifest.language_model
    if model and not (options.function or options.inputs or options.size):
        rows = _time_generation(run, model.max_length, options)
    elif options.tokens:
        raise UsageError("--tokens is for a language model, without inputs, --size or --function")
    else:
        rows = _time_calls(run, options)
    for title, text in {"threads": str(run.threads), "load": _milliseconds(loading), **rows}.items():
        print(f"{title:12}{text}")


def _time_calls(run: LoadedModel, options: Namespace) -> dict[str, str]:
    entry = entry_point(run.manifest, options.function)
    variant, given = entry.variants[0], given_inputs(entry, options)
    sizes = _sizes(variant, given, options.size)
    inputs = {spec.name: given[spec.name] if spec.name in given else _made_up(spec, sizes) for spec in variant.inputs}
    call = partial(run[entry.name].by_name, inputs)
    # State could otherwise run out, as a cache does.
    prepare = partial(LoadedModel.reset, run) if any(each.mutable for each in run.manifest.tensors) else lambda: None

    def timed() -> float:
        prepare()
        return _seconds(call)

    first, times = timed(), _repeat(timed, options.seconds)
    shown = (f"{name}{list(value.shape)}" if np.ndim(value) else f"{name}={value}" for name, value in inputs.items())
    return {
        "call": f"{entry.name}({', '.join(shown)})",
        "first call": _milliseconds(first),
        "median": f"{_spread(times)}, {1 / statistics.median(times):.1f} calls/s",
    }


def _time_generation(run: LoadedModel, max_length: int, options: Namespace) -> dict[str, str]:
    length = options.tokens or min(_USUAL_LENGTH, max_length // 2)
    if length >= max_length:
        raise UsageError(f"--tokens must be under {max_length}, the length of the cache")
    prompt = np.zeros((1, length), np.int64)

    def timed() -> tuple[float, list[float]]:
        run["reset"]()
        reading = _seconds(partial(run["prefill"], prompt))
        steps = range(min(_DECODED_TOKENS, max_length - length))
        return reading, [_seconds(partial(run["decode"], prompt[:, :1])) for _ in steps]

    timed()
    rounds = _repeat(timed, options.seconds)
    prompts, tokens = [each for each, _ in rounds], [each for _, steps in rounds for each in steps]
    return {
        "prompt": f"{length} tokens in {_spread(prompts)}, {length / statistics.median(prompts):.0f} tokens/s",
        "next token": f"{_spread(tokens)}, {1 / statistics.median(tokens):.1f} tokens/s",
    }


def _sizes(variant: Variant, given: Mapping[str, Any], settings: Sequence[str]) -> dict[str, int]:
    """By default a first axis is 1 and any other is 128, as far as their ranges allow."""
    sizes, shapes = {}, {spec.name: spec.shape or [] for spec in variant.inputs}
    for name, (least, most) in variant.ranges.items():
        usual = 1 if any(shape[:1] == [name] for shape in shapes.values()) else _USUAL_LENGTH
        sizes[name] = max(least or 0, min(usual, usual if most is None else most))
    for name, value in given.items():
        sizes |= {
            str(size): actual for size, actual in zip(shapes[name], np.shape(value), strict=False) if size in sizes
        }
    for setting in settings:
        name, _, number = setting.rpartition("=")
        if name not in variant.ranges or not number.isdecimal():
            known = ", ".join(variant.ranges) or "none"
            raise UsageError(f"--size takes NAME=N, but got '{setting}'; the dynamic sizes are: {known}")
        sizes[name] = int(number)
    return sizes


def _made_up(spec: ValueSpec, sizes: Mapping[str, int]) -> Any:
    """Zero is a valid index into any table, and a mask of ones hides nothing."""
    if spec.shape is None:
        raise UsageError(f"the number '{spec.name}' cannot be made up", remedy=f"pass {spec.name}=VALUE")
    shape, dtype = [_evaluate(str(size), sizes) for size in spec.shape], numpy_dtype(spec.dtype)
    if "mask" in spec.name or dtype.kind in "biu":
        return np.full(shape, "mask" in spec.name, dtype)
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def _evaluate(formula: str, sizes: Mapping[str, int]) -> int:
    """An input's size is a sum of products, such as `2*batch - 1`."""
    if formula in sizes:
        return sizes[formula]
    terms = [term.split("*") for term in re.sub(r"(^| )- ?", r"\1+ -1*", formula).split("+ ") if term]
    try:
        return sum(math.prod(int(sizes.get(each.strip(), each)) for each in term) for term in terms)
    except ValueError:
        raise UsageError(f"cannot make up an input of size {formula}", remedy="give it as a file") from None


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _repeat(call: Callable[[], Any], seconds: float) -> list[Any]:
    results: list[Any] = []
    deadline = time.perf_counter() + seconds
    while len(results) < _LEAST_CALLS or time.perf_counter() < deadline:
        results.append(call())
    return results


def _spread(times: Sequence[float]) -> str:
    low, median, high = np.percentile(times, [10, 50, 90])
    return f"{_milliseconds(median)} (80% of {len(times)} took {_milliseconds(low)} to {_milliseconds(high)})"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f} ms"
