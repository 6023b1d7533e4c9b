"""The nodes of control flow. Each holds functions of its own, its regions, which every pass treats as any other.

All have the arguments `(regions, inputs, stored, ...)`, where `stored` is what the regions read of weights and state.
The first input and the first result, of the node and of each region, are a status that takes failed checks outward.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def branch(regions: Any, inputs: Sequence[Tensor], stored: Sequence[Tensor], predicate: Tensor) -> None:
    """The results of the first region if `predicate` holds, or else of the second."""
    raise TypeError("control flow runs only inside an artifact")


def loop(regions: Any, inputs: Sequence[Tensor], stored: Sequence[Tensor], carried: int) -> None:
    """The regions run in turn, and each replaces the first `carried` inputs.

    The first has one more result. When that is false, the carried values are the loop's results.
    """
    raise TypeError("control flow runs only inside an artifact")


def scan(regions: Any, inputs: Sequence[Tensor], stored: Sequence[Tensor], carried: int, scanned: int) -> None:
    """The region gets each row of the `scanned` inputs after the carried ones. Its further results are stacked."""
    raise TypeError("control flow runs only inside an artifact")


CONTROL_FLOW = (branch, loop, scan)
