"""The graph node that stands for a call of an MLIR function, for what torch ops cannot say, such as a loop."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from turbine_te.backends.iree.syntax import builtin_type
from turbine_te.dynamo.decompositions.tools import example_of, recorder
from turbine_te.dynamo.sizes import static


def call_routine(text: str, operands: Sequence[Tensor]) -> None:
    """Only a node's target: the importer turns it into a call."""
    raise TypeError("a routine runs only inside a compiled module")


def routine(text: str, *operands: Tensor, result: Tensor) -> Tensor:
    """For use in a rule. `result` is an example of what the last function in `text` returns."""
    return cast(Tensor, recorder().call(call_routine, (text, operands), {}, [result])[0])


def stored(x: Tensor) -> Tensor:
    """A copy, which keeps IREE from computing x in one dispatch with its uses."""
    kind, axes = builtin_type(x), [axis for axis, size in enumerate(x.shape) if static(size) is None]
    sizes = "".join(
        f"%axis{axis} = arith.constant {axis} : index %size{axis} = tensor.dim %value, %axis{axis} : {kind} "
        for axis in axes
    )
    listed = ", ".join(f"%size{axis}" for axis in axes)
    text = f"""
util.func @stored(%value: {kind}) -> {kind} {{
  {sizes}
  %copy = flow.tensor.clone %value : {kind}{f"{{{listed}}}" if axes else ""}
  util.return %copy : {kind}
}}"""
    return routine(text, x, result=example_of(torch.empty_like, x))
