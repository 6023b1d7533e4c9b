"""Adds the checks that tracing leaves out for sizes and indices that are read from tensors.

torch never checks such an index. It does assert that a size equals another, but then takes the two for the same, so
that the assertion reads as true.
"""

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from turbine_te.dynamo.nodes import VALUE_READS, arguments, sizes_defined_by, symbols_read_by, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording
from turbine_te.dynamo.sizes import expression

aten = torch.ops.aten
_MESSAGE = "a size that depends on the data is not the one that later ops need"


def check_run_time_sizes(function: Function, offsets: set[sympy.Symbol]) -> None:
    """`offsets` stand for positions in torch's storage, which an artifact does not have."""
    defined: set[sympy.Symbol] = set(function.sizes.dimensions)
    lengths: dict[sympy.Symbol, sympy.Expr] = {}  # of slices, as formulas, so that a check need not wait for one
    for node in list(function.graph.nodes):
        if node.target in VALUE_READS:
            defined.update(symbols_read_by(node))
        elif node.target is aten._assert_scalar.default and isinstance(node.args[0], torch.SymBool):
            _restate(function, node, lengths, offsets)
        elif node.target in (aten.select.int, aten.select_scatter.default):
            given = value_of(arguments(node))
            index, size = given["index"], given["self"].shape[given["dim"]]
            if free_unbacked_symbols([index, size]):
                _check(function, node, (index >= -size) & (index < size), "an index is out of range")
        elif node.target is aten.slice.Tensor:
            _check_slice(function, node, defined, lengths)
        elif torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
            _check_result(function, node, defined)
        defined.update(symbol for symbol, _ in sizes_defined_by(node))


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


def _check_result(function: Function, node: Node, defined: set[sympy.Symbol]) -> None:
    declared = node.meta.get("val")
    if not isinstance(declared, torch.Tensor) or any(symbol not in defined for symbol, _ in sizes_defined_by(node)):
        return
    if not node.meta.get("unbacked_bindings"):
        return
    with recording(function, node) as recorder:
        actual = node.target(*recorder.values(node.args), **recorder.values(node.kwargs))  # type: ignore[operator]
        recorder.node_of(actual).meta["unbacked_bindings"] = node.meta["unbacked_bindings"]
        for left, right in zip(actual.shape, declared.shape, strict=True):
            if not statically_known_true(left == right):
                aten._assert_scalar.default(left == right, _MESSAGE)
        with _disable_current_modes():
            example = declared.detach()
        result = recorder.call(aten.reshape.default, (actual, list(declared.shape)), {}, example)
        node.replace_all_uses_with(recorder.node_of(result))
        recorder.replaced.append(node)


def _check(function: Function, before: Node, condition: Any, message: str) -> Node | None:
    if statically_known_true(condition):
        return None
    with function.graph.inserting_before(before):
        check: Node = function.graph.call_function(aten._assert_scalar.default, (condition, message))
    check.meta.update(val=None, stack_trace=before.meta.get("stack_trace"))
    return check
