"""Reads the size conditions of a program loaded from a `.pt2` file, which keeps them only as Python text."""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, PythonMod

from turbine_te.errors import ExportError

_OPERATIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.FloorDiv: FloorDiv,
    ast.Mod: PythonMod,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Not: sympy.Not,
    "min": sympy.Min,
    "max": sympy.Max,
}


def parse_guard(code: str, sizes: Mapping[str, Sequence[sympy.Expr] | sympy.Expr]) -> sympy.Basic:
    """`sizes` holds each input's shape, or its value if it is an integer, by its path. No text is executed."""

    def read(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int(value)):
                return sympy.sympify(value)
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return _OPERATIONS[type(op)](read(left), read(right))
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATIONS[type(op)](read(operand))
            case ast.BoolOp(op=op, values=values):
                return _OPERATIONS[type(op)](*map(read, values))
            case ast.Call(func=ast.Name(id=name), args=values):
                return _OPERATIONS[name](*map(read, values))
            case ast.Subscript(value=ast.Call(func=ast.Attribute(value=tensor, attr="size")), slice=axis):
                return read(tensor)[read(axis)]
        return next(sizes[path] for path in _paths(ast.unparse(node)) if path in sizes)

    try:
        return read(ast.parse(code, mode="eval").body)
    except (SyntaxError, LookupError, TypeError, StopIteration) as error:
        raise ExportError(
            f"the saved program holds only where {code}, and that condition cannot be checked at run time",
            remedy="export the nn.Module itself",
        ) from error


def _paths(source: str) -> list[str]:
    """`L['x'][0]` may be item 0 of argument x, or the first of `*x`; `L['k']['a']` may be a of `**k`."""
    parts = re.fullmatch(r"L\['(\w+)'\](.*)", source)
    if not parts:
        return []
    name, rest = parts.groups()
    return [name + rest, name + re.sub(r"^\[(\d+)\]", r"_\1", rest), re.sub(r"^\['(\w+)'\]", r"\1", rest)]
