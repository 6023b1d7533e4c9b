"""The graph node that stands for a call of a kernel."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.fusion import unreshaped
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.kernel import Kernel

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def call_kernel(kernel: Kernel, workgroups: int, dynamic_sizes: Sequence[int], operands: Sequence[Tensor]) -> None:
    """Only a node's target: the importer turns it into a dispatch."""
    raise TypeError("a kernel runs only inside a compiled module")


def overwritten_by(node: Any) -> Node | None:
    """The operand whose memory the node has, if it is a result that a kernel writes in place."""
    if node.target is not operator.getitem or node.args[0].target is not call_kernel:
        return None
    (kernel, _, _, operands), place = node.args[0].args, node.args[1]
    return operands[place - kernel.overwritten_operands] if place < kernel.overwritten_operands else None


class KernelCaller:
    def __init__(self, function: Function, recorder: Recorder) -> None:
        self._function, self.recorder = function, recorder

    def call(
        self,
        kernel: Kernel,
        sizes: Sequence[Any],
        operands: Sequence[Tensor | None],
        results: Sequence[tuple[Sequence[Any], torch.dtype]],
    ) -> list[Tensor]:
        """Operands that are None are left out."""
        nodes = [unreshaped(self.recorder.node_of(operand)) for operand in operands if operand is not None]
        workgroups, dynamic = kernel.workgroups(*sizes), [size for size in sizes if static(size) is None]
        scratch = [((kernel.scratch_bytes(),), torch.uint8)] if kernel.scratch_bytes() else []
        with _disable_current_modes(), self._function.fake_mode:
            examples = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in (*results, *scratch)]
        return list(self.recorder.call(call_kernel, (kernel, workgroups, dynamic, nodes), {}, examples))[: len(results)]


@contextmanager
def calling(function: Function, node: Node) -> Iterator[KernelCaller]:
    with recording(function, node, Decompositions()) as recorder:
        yield KernelCaller(function, recorder)


def has_fixed_sizes(*sizes: Any) -> bool:
    """Whether all are known now and none is zero."""
    return all(static(size) for size in sizes)


def is_empty(example: Tensor) -> bool:
    return any(static(size) == 0 for size in example.shape)


def sliced_columns(node: Node) -> range | None:
    """The part of the last axis that the node has, if it is a fixed slice of that axis."""
    if node.target is not torch.ops.aten.slice.Tensor:
        return None
    given = arguments(node)
    shape, bounds = value_of(given["self"]).shape, [given[name] for name in ("start", "end", "step")]
    is_fixed = has_fixed_sizes(shape[-1]) and all(each is None or type(each) is int for each in bounds)
    return range(shape[-1])[slice(*bounds)] if is_fixed and given["dim"] in (-1, len(shape) - 1) else None
