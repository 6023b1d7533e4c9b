"""Sizes that depend on the data, which torch calls unbacked."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from turbine_te.dynamo.nodes import VALUE_READS, sizes_defined_by, symbols_read_by
from turbine_te.dynamo.sizes import SYMBOLIC, expression, same_shape

_COUNTS = (torch.ops.aten.nonzero.default, *VALUE_READS)
_SEARCH = "defined_so_far"  # an attribute of a graph
_MISFIT = "a size that depends on the data differs from what the ops after it need"


def _symbols_defined_by(node: Node) -> set[sympy.Symbol]:
    is_number = node.target in VALUE_READS and isinstance(node.meta.get("val"), SYMBOLIC)
    return set(symbols_read_by(node) if is_number else dict(sizes_defined_by(node)))


def _defined_before(node: Node) -> set[sympy.Symbol]:
    """Passes go through a graph in order, so each search goes on from where the last one ended."""
    defined: set[sympy.Symbol]
    last, defined = vars(node.graph).get(_SEARCH, (None, set()))
    if last is None or last._erased or not last < node:
        last, defined = node.graph._root, set()
    while last.next is not node:
        last = last.next
        defined |= _symbols_defined_by(last)
    vars(node.graph)[_SEARCH] = last, defined
    return defined


def unify_sizes(new: Any, old: Any) -> None:
    """Each computation of such a size gets a symbol of its own. Where two tensors are equal, the old one's is kept."""
    if isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor):
        for fresh, known in zip(new.shape, old.shape, strict=False):
            if _is_unbacked(fresh) and _is_unbacked(known) and not same_shape([fresh], [known]):
                _rename(fresh, known)


def conformed(new: Any, old: Any, node: Node, added: list[Node]) -> Any:
    """Gives what a rule computed for a node the sizes that tracing gave it. It runs under a recorder.

    Tracing may have concluded from later ops what such a size must equal, and then it left no check of that.
    """
    if isinstance(new, tuple | list) and isinstance(old, tuple | list):
        used = {user.args[1] for user in node.users} | {0}  # an op may give an empty tensor for what is not asked for
        return [
            conformed(each, old[at], node, added) if at in used else each for at, each in enumerate(new[: len(old)])
        ]
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor) and new.ndim == old.ndim):
        return new
    for fresh, known in zip(new.shape, old.shape, strict=True):
        if _is_unbacked(fresh) and not same_shape([fresh], [known]):
            if _is_unbacked(known) and expression(known) not in _defined_before(added[0] if added else node):
                _rename(fresh, known)
            elif any(each.target in _COUNTS and expression(fresh) in _symbols_defined_by(each) for each in added):
                return fitted(new, old.shape, _MISFIT)
    return new


def fitted(x: torch.Tensor, shape: Sequence[int], message: str) -> torch.Tensor:
    """x in a shape that it must turn out to have. If it has another, the call fails, having read only what is there."""
    for size, wanted in zip(x.shape, shape, strict=True):
        torch.ops.aten._assert_async.msg(torch.full((), size) == wanted, message)
    padded = torch.nn.functional.pad(x.reshape(-1), (0, 1))
    return padded.index_select(0, torch.arange(math.prod(shape)).clamp(max=x.numel())).reshape(shape)


def _rename(fresh: Any, known: Any) -> None:
    env = fresh.node.shape_env
    env.var_to_range[expression(fresh)] = env.var_to_range[expression(known)]
    env._rename_unbacked_to(expression(fresh), expression(known))


def _is_unbacked(size: Any) -> bool:
    symbol = expression(size) if isinstance(size, torch.SymInt) else None
    return isinstance(symbol, sympy.Symbol) and bool(free_unbacked_symbols(symbol))
