"""`compare`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from turbine_te.aot.arguments import checked_examples
from turbine_te.comparison.eager import outcome_of, run_eagerly
from turbine_te.comparison.layers import examine_layers
from turbine_te.comparison.measures import difference, tolerance_for
from turbine_te.comparison.result import Comparison
from turbine_te.comparison.submodules import Exposed, compiled_like
from turbine_te.errors import MismatchError, UsageError
from turbine_te.recipe import FP8_DTYPES
from turbine_te.runtime.model import LoadedModel, load, preserved


def compare(
    model: Callable[..., Any],
    artifact: LoadedModel | str | os.PathLike[str],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    *,
    function: str | None = None,
    tolerance: float | None = None,
    locate: bool = False,
    by_layer: bool = False,
) -> Comparison:
    """Calls both with the same arguments, and raises `MismatchError` if they disagree. Their state stays as it was.

    Args:
        model: What was exported, or any function that computes the same.
        artifact: A loaded model, or its path.
        args: The positional arguments of the call.
        kwargs: Those by keyword.
        reference: The model before it was quantized. The loss from that is then shown apart, and sets the tolerance.
        function: The entry point; by default the first.
        tolerance: Of the relative error. By default it follows from the types that the model computes in.
        locate: If they disagree, export again with every submodule's outputs, and name the first that is off.
        by_layer: Also find what each quantized layer loses against `reference`, by one more eager call for each.
    """
    args, kwargs = checked_examples(args, kwargs)
    run = load(artifact) if isinstance(artifact, str | os.PathLike) else artifact
    if not isinstance(run, LoadedModel):
        raise UsageError(f"artifact must be a path or what load returns, but got a {type(run).__name__}")
    if locate and not isinstance(model, nn.Module):
        raise UsageError("locate=True needs an nn.Module")
    if function is not None and function not in (names := [each.name for each in run.manifest.entry_points]):
        raise UsageError(f"the artifact has no entry point '{function}'; it has {', '.join(names)}")

    layers = examine_layers(model, reference, args, kwargs) if by_layer else None
    with preserved(run):
        result = measure(model, run if function is None else run[function], args, kwargs, reference, tolerance)
    result.by_layer = layers
    if result.passed:
        return result
    message = f"the artifact and the model disagree:\n{result}"
    if locate and isinstance(model, nn.Module):
        exposed, exact = Exposed(model), Exposed(reference) if isinstance(reference, nn.Module) else None
        inside = measure(exposed, compiled_like(run.manifest, exposed, args, kwargs), args, kwargs, exact, tolerance)
        failed = (re.fullmatch(r"output\[.(.*?)'*.\]\[\d+\]", each.name) for each in inside.outputs if not each.passed)
        result.diverges_at = next((found[1] or type(model).__name__ for found in failed if found), None)
        message += (
            f"\nThe first submodule that diverges is '{result.diverges_at}'."
            if result.diverges_at
            else "\nA new export agrees at every submodule, so the artifact has other weights, state or options."
        )
    raise MismatchError(message, result)


def measure(
    model: Callable[..., Any],
    run: Callable[..., Any],
    args: Any,
    kwargs: Any,
    reference: Callable[..., Any] | None,
    tolerance: float | None,
) -> Comparison:
    """`run` may be any function around an artifact."""
    with torch.no_grad():
        actual = outcome_of(run, args, kwargs)
    expected = run_eagerly(model, args, kwargs)
    exact = {} if reference is None else run_eagerly(reference, args, kwargs).outputs
    allowed, floor = (
        tolerance_for(each) if tolerance is None else tolerance
        for each in (expected.dtypes, expected.dtypes - set(FP8_DTYPES))
    )
    missing = object()
    return Comparison(
        [
            difference(
                name, actual.get(name, missing), expected.outputs.get(name, missing), exact.get(name), allowed, floor
            )
            for name in expected.outputs | actual
        ]
    )
