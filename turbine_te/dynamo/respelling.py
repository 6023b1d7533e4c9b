"""Spells the calls that torch.export cannot trace, or traces for one size only, in ways that it can."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch import _higher_order_ops as higher_order
from torch._C._dynamo.eval_frame import reset_code
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from turbine_te.dynamo import recurrent
from turbine_te.dynamo.caches import with_plain_caches


def respell(module: nn.Module) -> None:
    """For a lent module. The mode has to be entered inside `forward`, to come before torch.export's own."""
    forward = module.forward
    _forget_control_flow()

    @wraps(forward, updated=())
    def respelled(*args: Any, **kwargs: Any) -> Any:
        with Respelling():
            return with_plain_caches(forward(*args, **kwargs))

    vars(module)["forward"] = respelled


class Respelling(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data:
            return _data(*args)
        # For each such call, even one that changes nothing, torch.export generates the graph's code again and again.
        if func is torch._C._set_grad_enabled and args[0] == torch.is_grad_enabled():
            return None
        return _SPELLINGS.get(func, func)(*args, **kwargs or {})


def _data(tensor: Tensor, *new: Tensor) -> Any:
    if not new:
        return tensor.detach()
    # `x.data += y` assigns back what it has written to. Any other assignment is refused once the trace ends.
    return None if torch._C._is_alias_of(tensor, new[0]) else setattr(tensor, "data", new[0])  # type: ignore[attr-defined]


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    """torch asks for the value of an integer index when it writes, though not when it reads."""
    parts = index if isinstance(index, tuple) else (index,)
    numbers = [each for part in parts for each in ((part.start, part.stop) if isinstance(part, slice) else (part,))]
    unknown = [each for each in numbers if not (each is None or each is Ellipsis or type(each) is int)]
    if not unknown or not all(map(_is_integer, unknown)):
        tensor[index] = value
    elif isinstance(value, Tensor):
        target = tensor[index]
        target.copy_(value.reshape(value.shape[value.ndim - target.ndim :]) if value.ndim > target.ndim else value)
    else:
        tensor[index].fill_(value)


def _is_integer(index: Any) -> bool:
    is_tensor = isinstance(index, Tensor) and not index.ndim and index.dtype in (torch.int32, torch.int64)
    return is_tensor or isinstance(index, torch.SymInt)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    def pair(first: int, size: Any) -> list[int]:
        return [first, *([size] if isinstance(size, int) else size)]

    options = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(input.unsqueeze(-2), *options, ceil_mode).squeeze(-2)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """torch bounds the result's size by that of the input before it is broadcast."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


def _dropout(function: Callable[..., Tensor], input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Switched off, it returns its very argument, so that a write to either shows in both. torch would trace a copy."""
    return function(input, p, training, inplace) if training and p else input


_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)
_SPELLINGS: dict[Any, Callable[..., Any]] = {
    Tensor.__setitem__: _set_item,
    functional.max_pool1d: _max_pool1d,
    torch.max_pool1d: _max_pool1d,
    torch.masked_select: _masked_select,
    Tensor.masked_select: _masked_select,
    **{function: partial(_dropout, function) for function in _DROPOUTS},
    **recurrent.SPELLINGS,
}


def _forget_control_flow() -> None:
    """These compile their functions and keep the result. Trying an earlier one would put conditions on our sizes."""
    for function in (higher_order.cond, higher_order.while_loop, higher_order.scan, higher_order.map):
        for constant in function.__code__.co_consts:
            if inspect.iscode(constant):
                reset_code(constant)
