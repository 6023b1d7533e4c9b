"""Questions that passes ask of graph nodes."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import SYMBOLIC, expression
from turbine_te.errors import ExportError
from turbine_te.ops.iree import TRACE
from turbine_te.ops.registry import BODIES

aten = torch.ops.aten

# They stay even if nothing uses their result. A read of a value defines a symbol, which is used without an edge.
CHECKS = (aten._assert_async.msg, aten._assert_scalar.default)
VALUE_READS = (aten._local_scalar_dense.default, aten.item.default)
_NEVER_DEAD = (*CHECKS, *VALUE_READS, TRACE, aten.nonzero.default, aten._linalg_check_errors.default)
_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def value_of(argument: Any) -> Any:
    """An argument with each node replaced by its example value."""
    return map_arg(argument, lambda node: node.meta["val"])


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    named = _defaults(node.target)
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    if op in BODIES:  # a schema spells a default dtype as a number
        return {name: parameter.default for name, parameter in inspect.signature(BODIES[op]).parameters.items()}
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def op_name(node: Node) -> str:
    """Of the op that the node calls or wraps."""
    return str(node.args[0] if node.args and isinstance(node.args[0], OpOverload) else node.target)


def source_line(node: Node) -> str | None:
    """The innermost line of the user's own code that led to the node."""
    frames = re.findall(r'File "([^"]+)", line (\d+)[^\n]*(?:\n +([^\n]+))?', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARY_FOLDERS)] or frames
    return "{}:{}: {}".format(*own[-1]).rstrip(": ") if own else None


def argument_key(argument: Any, leaf: Callable[[Any], Hashable] | None = None) -> Hashable:
    """Equal only for arguments that mean the same. `leaf` gives the key of a node or a symbolic number."""
    if isinstance(argument, tuple | list):
        return tuple(argument_key(item, leaf) for item in argument)
    if isinstance(argument, dict):
        return argument_key(sorted(argument.items()), leaf)
    if isinstance(argument, (Node, *SYMBOLIC)):
        return leaf(argument) if leaf else argument if isinstance(argument, Node) else expression(argument)
    if isinstance(argument, torch.Tensor):
        return id(argument)
    # Text keeps 1, 1.0 and True apart, and 0.0 from -0.0.
    return repr(argument) if isinstance(argument, int | float | complex) else argument


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes themselves, and all that they are computed from."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def symbols_read_by(node: Node) -> list[Any]:
    """The symbols that stand for a value read from a tensor. A boolean's is an integer, which is 1 for True."""
    number = node.meta["val"]
    formula = number.node._expr
    return [
        each
        for each in (formula.lhs if isinstance(number, torch.SymBool) else formula, expression(number))
        if each.is_Symbol
    ]


def sizes_defined_by(node: Node) -> Iterator[tuple[Any, int]]:
    """The symbols in a node's shape with their axes. A data-dependent one is read from the first tensor that has it."""
    for example in (node.meta.get("val"), *node.meta.get("same_as", ())):
        for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
            if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                yield expression(size), axis


def refuse_unsupported(functions: Iterable[Function], is_supported: Callable[[Node], bool]) -> None:
    """Reports all the ops that a back end lacks at once."""
    found: dict[str, str | None] = {}
    for node in (node for function in functions for node in function.graph.nodes):
        if node.op == "call_function" and not is_supported(node):
            found.setdefault(op_name(node), source_line(node))
    if found:
        listed = "".join(f"\n    {op}" + (f" at {source}" if source else "") for op, source in found.items())
        raise ExportError(
            f"the model uses ops that cannot be compiled:{listed}",
            remedy="give each a body with turbine_te.ops.register_lowering, or write those lines with other ops",
        )


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not _is_never_dead(node):
            graph.erase_node(node)


def _is_never_dead(node: Node) -> bool:
    """A node that defines a data-dependent size is used without an edge, as a read of a value is."""
    return node.target in _NEVER_DEAD or bool(node.meta.get("unbacked_bindings"))


def is_identity(node: Node, same: Callable[[Any, Any], bool]) -> bool:
    """Whether the node has the value of its first argument, given a test for equal shapes."""
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket not in _IDENTITY_IF_ALIKE:
        return False
    before, after = value_of(node.args[0]), node.meta["val"]
    return isinstance(before, torch.Tensor) and before.dtype == after.dtype and same(before.shape, after.shape)


_IDENTITY_IF_ALIKE = {
    aten._to_copy,
    aten._unsafe_view,
    aten.alias,
    aten.clone,
    aten.contiguous,
    aten.detach,
    aten.expand,
    aten.flatten,
    aten.lift_fresh,
    aten.lift_fresh_copy,
    aten.reshape,
    aten.slice,
    aten.squeeze,
    aten.to,
    aten.view,
}
