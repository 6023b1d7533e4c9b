"""How far one result is from another, and how far it may be."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Of the relative error, by the least precise type that the model computes a value in.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
    torch.float8_e4m3fn: 0.15,
    torch.float8_e5m2: 0.3,
}
_PEAK_FACTOR = 10  # the worst element may be so many tolerances off
_LOSS_FACTOR = 1.5  # the artifact may be so much further from the reference than the model is


@dataclass(frozen=True)
class Difference:
    """Of one output. Errors of floats are relative, and those of integers are the share of elements that differ."""

    name: str
    error: float  # of the artifact, against the model
    peak_error: float  # of its worst element, against the model's largest
    tolerance: float
    passed: bool
    quantization_loss: float | None = None  # of the model, against the reference
    total_error: float | None = None  # of the artifact, against the reference


def tolerance_for(dtypes: Collection[torch.dtype]) -> float:
    return max((TOLERANCES[each] for each in dtypes if each in TOLERANCES), default=TOLERANCES[torch.float32])


def difference(name: str, actual: Any, expected: Any, reference: Any, tolerance: float, floor: float) -> Difference:
    """With a `reference`, an error above `floor` must be explained by the loss from quantization."""
    error, peak = errors(actual, expected, same_type=True)
    if reference is None:
        return Difference(name, error, peak, tolerance, error <= tolerance and peak <= _PEAK_FACTOR * tolerance)
    (loss, _), (total, _) = errors(expected, reference), errors(actual, reference)
    # Two roundings of one model are about as far from each other as each is from the exact one.
    tolerance = max(floor, _LOSS_FACTOR * loss) if math.isfinite(loss) else tolerance
    is_as_near = not total > _LOSS_FACTOR * loss + floor
    passed = error <= tolerance and peak <= _PEAK_FACTOR * tolerance and is_as_near
    return Difference(name, error, peak, tolerance, passed, loss, total)


def errors(actual: Any, expected: Any, *, same_type: bool = False) -> tuple[float, float]:
    """Infinite where the two differ in kind or shape, or in their infinities and NaNs."""
    actual, expected = _tensor(actual), _tensor(expected)
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return (0.0, 0.0) if type(actual) is type(expected) and actual == expected else (math.inf, math.inf)
    if actual.shape != expected.shape or (same_type and actual.dtype != expected.dtype):
        return math.inf, math.inf
    if not expected.numel():
        return 0.0, 0.0
    if not expected.is_floating_point() and not expected.is_complex():
        share = (actual != expected).double().mean().item()
        return share, share
    actual, expected = (
        torch.view_as_real(each.to(torch.complex128)) if each.is_complex() else each.double()
        for each in (actual, expected)
    )
    finite = expected.isfinite()
    if not torch.equal(finite, actual.isfinite()) or not torch.allclose(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return math.inf, math.inf
    off, expected = (actual - expected).where(finite, 0), expected.where(finite, 0)
    # Against an output that is all zeros, the errors are absolute.
    scale = expected.abs().max().item() or 1.0
    return (off / scale).norm().item() / ((expected / scale).norm().item() or 1.0), off.abs().max().item() / scale


def _tensor(value: Any) -> Any:
    if isinstance(value, bool | int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value.detach().cpu() if isinstance(value, Tensor) else value
