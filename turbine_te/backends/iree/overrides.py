"""Puts the MLIR functions that `mlir` overrides return into a module, and calls them."""

from collections.abc import Sequence
from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Node
from torch.fx.node import map_aggregate

from turbine_te.backends.iree import syntax
from turbine_te.dynamo.nodes import op_name, source_line, value_of
from turbine_te.dynamo.sizes import SYMBOLIC, expression, static
from turbine_te.errors import ExportError
from turbine_te.ops.lowering import Operand

_CALLS = {"func.func": "func.call", "util.func": "util.call"}


def override_text(node: Node) -> tuple[str, list[Any]]:
    """The override's MLIR, and the nodes and symbolic numbers that its function takes."""
    _, lowering, args, kwargs, _ = node.args
    operands: list[Any] = []

    def describe(item: Any) -> Any:
        if isinstance(item, SYMBOLIC) and expression(item).is_number:
            return item.node.pytype(expression(item))
        if not isinstance(item, (Node, *SYMBOLIC)):
            return item
        operands.append(item)
        example, type_name = value_of(item), syntax.builtin_type(value_of(item))
        if not isinstance(example, torch.Tensor):
            return Operand(type_name, type_name, None)
        return Operand(type_name, syntax.element_type(example.dtype), tuple(map(static, example.shape)))

    described: Any = map_aggregate((args, kwargs), describe)
    try:
        return str(lowering.mlir(*described[0], **described[1])), operands  # type: ignore[union-attr]
    except Exception as error:
        raise _failure(node, f"raised {error!r}") from error


class Overrides:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._functions: dict[str, Any] = {}  # by their text

    def call(self, node: Node, text: str, operands: Sequence[ir.Value], wanted: Sequence[ir.Type]) -> list[ir.Value]:
        if text not in self._functions:
            self._functions[text] = self._add(node, text)
        function = self._functions[text]
        signature = ir.FunctionType(function.attributes["function_type"].value)
        given = [operand.type for operand in operands]
        if not (_compatible(signature.inputs, given) and _compatible(signature.results, wanted)):
            raise _failure(node, f"has the type {signature}, but the call needs {ir.FunctionType.get(given, wanted)}")
        callee = ir.FlatSymbolRefAttr.get(function.attributes["sym_name"].value)
        operands = list(map(cast_tensor, operands, signature.inputs))
        call = ir.Operation.create(_CALLS[function.operation.name], signature.results, operands, {"callee": callee})
        return list(map(cast_tensor, call.results, wanted))

    def _add(self, node: Node, text: str) -> Any:
        """Every symbol gets a name of its own. The last function is the one to call."""
        try:
            source = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise _failure(node, f"is not valid: {error}") from error
        parts = list(source.body.operations)
        for part in parts:
            if "sym_name" in part.attributes:
                old = part.attributes["sym_name"].value
                new = f"override{len(self._functions)}${old}"
                ir.SymbolTable.replace_all_symbol_uses(old, new, source.operation)
                ir.SymbolTable.set_symbol_name(part, new)
                part.attributes["sym_visibility"] = ir.StringAttr.get("private")
        functions = [part for part in parts if part.operation.name in _CALLS]
        if not functions:
            raise _failure(node, "holds no func.func or util.func")
        for part in parts:
            self._module.body.append(part)
        return functions[-1]


def _compatible(declared: Sequence[ir.Type], actual: Sequence[ir.Type]) -> bool:
    def match(left: ir.Type, right: ir.Type) -> bool:
        if not isinstance(left, ir.RankedTensorType) or not isinstance(right, ir.RankedTensorType):
            return bool(left == right)
        sizes_agree = all(a == b or min(a, b) < 0 for a, b in zip(left.shape, right.shape, strict=False))
        return sizes_agree and (left.rank, left.element_type) == (right.rank, right.element_type)

    return len(declared) == len(actual) and all(map(match, declared, actual))


def cast_tensor(value: ir.Value, wanted: ir.Type) -> ir.Value:
    return value if value.type == wanted else ir.Operation.create("tensor.cast", [wanted], [value]).result


def _failure(node: Node, problem: str) -> ExportError:
    return ExportError(f"the mlir override of this op {problem}", op=op_name(node), source=source_line(node))
