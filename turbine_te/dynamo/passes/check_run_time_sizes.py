"""Adds the checks that tracing leaves out for sizes and indices that are read from tensors.

torch never checks such an index. It does assert that a size equals another, but then takes the two for the same, so
that the assertion reads as true.
"""

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from turbine_te.dynamo.nodes import VALUE_READS, arguments, sizes_defined_by, symbols_read_by, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording
from turbine_te.dynamo.sizes import SYMBOLIC, expression

aten = torch.ops.aten


def check_run_time_sizes(function: Function, offsets: set[sympy.Symbol]) -> None:
    """`offsets` stand for positions in torch's storage, which an artifact does not have."""
    defined: set[sympy.Symbol] = set(function.sizes.dimensions)
    lengths: dict[sympy.Symbol, sympy.Expr] = {}  # of slices, as formulas, so that a check need not wait for one
    first_reads: set[Any] = set()
    for node in list(function.graph.nodes):
        _check_divisors(function, node)
        if node.target in VALUE_READS:
            number = expression(node.meta["val"])
            if number.free_symbols <= defined and (node.args[0], number) not in first_reads:
                _check_read(function, node)
            first_reads.add((node.args[0], number))
            defined.update(symbols_read_by(node))
        elif getattr(node.target, "overloadpacket", None) is aten.squeeze:
            _check_squeeze(function, node)
        elif node.target is aten._assert_scalar.default and isinstance(node.args[0], torch.SymBool):
            _restate(function, node, lengths, offsets)
        elif node.target in (aten.select.int, aten.select_scatter.default):
            given = value_of(arguments(node))
            index, size = given["index"], given["self"].shape[given["dim"]]
            if free_unbacked_symbols([index, size]):
                _check(function, node, (index >= -size) & (index < size), "an index is out of range")
        elif node.target is aten.slice.Tensor:
            _check_slice(function, node, defined, lengths)
        defined.update(symbol for symbol, _ in sizes_defined_by(node))


def _check_read(function: Function, node: Node) -> None:
    """Tracing learned what this number must equal, and wrote that in its place."""
    declared = node.meta["val"]
    if not isinstance(declared, torch.SymFloat):
        with recording(function, node) as recorder:
            actual = aten._local_scalar_dense.default(
                aten._to_copy.default(recorder.values(node.args[0]), dtype=torch.int64)
            )
            wanted = torch.sym_ite(declared, 1, 0) if isinstance(declared, torch.SymBool) else declared
            shown = function.sizes.spell(expression(declared))
            aten._assert_scalar.default(actual == wanted, f"a number that is known only at run time must be {shown}")


def _check_squeeze(function: Function, node: Any) -> None:
    shape = value_of(node.args[0]).shape
    axes = arguments(node).get("dim", range(len(shape)))
    for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
        if free_unbacked_symbols(shape[axis]):
            _check(function, node, shape[axis] != 1, "squeeze was traced for a run-time size other than 1")


def _check_divisors(function: Function, node: Node) -> None:
    """Dividing by zero on the host would end the process."""
    numbers = [each for each in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(each, SYMBOLIC)]
    for number in numbers:
        for division in sympy.postorder_traversal(expression(number)):
            if isinstance(division, FloorDiv | PythonMod | Mod) and not division.args[1].is_number:
                nonzero = number.node.shape_env.create_symboolnode(sympy.Ne(division.args[1], 0))
                if expression(nonzero) is not sympy.true:
                    _check(function, node, nonzero, "an integer is divided by zero", always=True)


def _restate(function: Function, node: Any, lengths: dict[Any, Any], offsets: set[sympy.Symbol]) -> None:
    condition = expression(node.args[0])
    if condition.free_symbols & offsets or (restated := condition.xreplace(lengths)) is sympy.true:
        function.graph.erase_node(node)
    elif restated != condition:
        node.update_arg(0, node.args[0].node.shape_env.create_symboolnode(restated))


def _check_slice(function: Function, node: Node, defined: set[sympy.Symbol], lengths: dict[Any, Any]) -> None:
    given = value_of(arguments(node))
    size, declared = given["self"].shape[given["dim"]], node.meta["val"].shape[given["dim"]]
    if not free_unbacked_symbols([each for each in (size, given["start"], given["end"]) if each is not None]):
        return

    def clamped(bound: Any) -> Any:
        is_negative = 0 if statically_known_true(bound >= 0) else torch.sym_min(1, torch.sym_max(0, -bound))
        return torch.sym_min(size, torch.sym_max(0, bound + size * is_negative))

    start, end = (
        default if given[name] is None else clamped(given[name]) for name, default in (("start", 0), ("end", size))
    )
    length = torch.sym_max(0, (end - start + given["step"] - 1) // given["step"])
    if expression(declared).is_Symbol and expression(declared) not in defined:
        lengths[expression(declared)] = expression(length).xreplace(lengths)
    elif check := _check(function, node, length == declared, "a slice is cut short by the end of its tensor"):
        _restate(function, check, lengths, set())


def _check(function: Function, before: Node, condition: Any, message: str, *, always: bool = False) -> Node | None:
    if not always and statically_known_true(condition):
        return None
    with function.graph.inserting_before(before):
        check: Node = function.graph.call_function(aten._assert_scalar.default, (condition, message))
    check.meta.update(val=None, stack_trace=before.meta.get("stack_trace"))
    return check
