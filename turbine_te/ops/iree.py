"""Ops that show tensors as a model runs: an artifact prints them, and eager PyTorch hands them to a callback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turbine_te.errors import UsageError
from turbine_te.ops.registry import NAMESPACE
from turbine_te.support import debugging


def trace_tensor(trace_key: str, tensor: Tensor) -> None:
    trace_tensors(trace_key, [tensor])


def trace_tensors(trace_key: str, tensors: Sequence[Tensor]) -> None:
    """In eager, each of several tensors has the key `<trace_key>.<position>`."""
    if not isinstance(tensors, list | tuple) or not all(isinstance(each, Tensor) for each in tensors):
        raise UsageError(f"only tensors can be traced, but '{trace_key}' got something else")
    if tensors:
        TRACE(trace_key, [each.detach() for each in tensors])


@torch.library.custom_op(f"{NAMESPACE}::trace_tensors", mutates_args=())
def _trace(trace_key: str, tensors: list[Tensor]) -> None:
    for position, tensor in enumerate(tensors):
        debugging.trace_tensor_callback(f"{trace_key}.{position}" if len(tensors) > 1 else trace_key, tensor)


TRACE = torch.ops.turbine_te.trace_tensors.default
_trace.register_fake(lambda trace_key, tensors: None)
torch.fx.node.has_side_effect(TRACE)
# iree-turbine's users also call them there. Real ops of those names would keep that package from being imported.
for _function in (trace_tensor, trace_tensors):
    if not hasattr(torch.ops.iree, _function.__name__):
        setattr(torch.ops.iree, _function.__name__, _function)
