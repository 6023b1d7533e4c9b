"""The graph node that stands for a call of an MLIR function, for what torch ops cannot say, such as a loop."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from turbine_te.dynamo.decompositions.tools import recorder


def call_routine(text: str, operands: Sequence[Tensor]) -> None:
    """Only a node's target: the importer turns it into a call."""
    raise TypeError("a routine runs only inside a compiled module")


def routine(text: str, *operands: Tensor, result: Tensor) -> Tensor:
    """For use in a rule. `result` is an example of what the last function in `text` returns."""
    return cast(Tensor, recorder().call(call_routine, (text, operands), {}, [result])[0])
