"""Dynamic sizes: where each symbol comes from, and what a call's sizes must satisfy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv

from turbine_te.errors import ExportError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def same_shape(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether the shapes are equal for all sizes. Unlike `==`, it makes no assumption from the example."""
    return len(left) == len(right) and all(
        a == b if type(a) is type(b) is int else expression(a) == expression(b)
        for a, b in zip(left, right, strict=True)
    )


def static(size: Any) -> int | None:
    value = expression(size)
    return int(value) if value.is_number else None


def number_as_tensor(number: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    if isinstance(number, bool | torch.SymBool):
        return torch.full((), torch.sym_ite(number, 1, 0)) == 1
    return torch.full(
        (), number, dtype=dtype or (torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64)
    )


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of an input or, without an axis, a dynamic integer."""

    input: int
    axis: int | None
    input_name: str
    size: sympy.Expr  # in torch's symbols

    @property
    def label(self) -> str:
        return f"argument '{self.input_name}'" if self.axis is None else f"dimension {self.axis} of '{self.input_name}'"

    @property
    def symbol(self) -> sympy.Symbol:
        """Torch's own symbols are declared positive, which would simplify a check for zero away."""
        return sympy.Symbol(f"input{self.input}_{self.axis}", integer=True)


@dataclass
class Dimension:
    """One of torch's independent symbols."""

    source: Axis
    value: sympy.Expr  # in the symbol of its source
    lower: int
    upper: int | None
    given_name: str | None = None

    @property
    def name(self) -> str:
        source = self.source
        size = source.input_name + ("" if source.axis is None else f".shape[{source.axis}]")
        return self.given_name or (size if source.size.is_Symbol else str(next(iter(source.size.free_symbols))))

    def size_at(self, value: int) -> int:
        return int(self.source.size.subs(dict.fromkeys(self.source.size.free_symbols, value)))


@dataclass(frozen=True)
class Requirement:
    condition: sympy.Basic  # in the symbols of axes
    message: str


@dataclass
class InputSizes:
    axes: list[Axis]
    dimensions: dict[sympy.Symbol, Dimension]
    shape_env: ShapeEnv | None
    added: list[Requirement] = field(default_factory=list)
    traced_guards: int = 0

    @staticmethod
    def of(
        examples: Sequence[Any], names: Sequence[str], ranges: Mapping[Any, Any], env: ShapeEnv | None
    ) -> InputSizes:
        axes = []
        for index, (example, name) in enumerate(zip(examples, names, strict=True)):
            sizes: Any = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
            for axis, size in sizes:
                if axis is None or static(size) is None:
                    axes.append(Axis(index, axis, name, expression(size)))
        dimensions = {}
        for source in sorted(axes, key=lambda axis: not axis.size.is_Symbol):
            symbols = source.size.free_symbols
            if len(symbols) == 1 and (symbol := next(iter(symbols))) not in dimensions:
                offset, factor = source.size.subs(symbol, 0), source.size.coeff(symbol)
                if factor * symbol + offset == source.size:
                    bounds = ranges.get(symbol) or env.var_to_range[symbol]  # type: ignore[union-attr]
                    lower = int(bounds.lower) if bounds.lower.is_Integer else 0
                    upper = int(bounds.upper) if bounds.upper.is_Integer else None
                    value = FloorDiv(source.symbol - offset, factor)
                    dimensions[symbol] = Dimension(source, value, lower, upper)
        for source in axes:
            if not source.size.free_symbols <= dimensions.keys():
                raise ExportError(
                    f"{source.label} is {source.size}, whose parts no input gives",
                    remedy="give that dimension a Dim of its own",
                )
        return InputSizes(axes, dimensions, env, traced_guards=len(env.guards) if env else 0)

    def in_axes(self, formula: sympy.Basic) -> sympy.Basic:
        return formula.xreplace({symbol: dimension.value for symbol, dimension in self.dimensions.items()})

    def spell(self, formula: sympy.Basic) -> str:
        """A formula with the names that the user gave the dimensions."""
        names = {symbol: sympy.Symbol(dimension.name) for symbol, dimension in self.dimensions.items()}
        return str(formula.xreplace(names))

    def requirements(self) -> list[Requirement]:
        """In the order to check them: an earlier one gives the plainer message."""
        found = []
        for dimension in self.dimensions.values():
            size, label = dimension.source.symbol, self.label(dimension)
            least = dimension.size_at(dimension.lower)
            found.append(Requirement(size >= least, f"{label} must be at least {least}"))
            if dimension.upper is not None:
                most = dimension.size_at(dimension.upper)
                found.append(Requirement(size <= most, f"{label} must be at most {most}"))
        for axis in self.axes:
            twin = self.dimensions.get(axis.size)
            wanted = twin.source.label if twin else self._explain(axis.size, besides=axis)
            found.append(
                Requirement(sympy.Eq(axis.symbol, self.in_axes(axis.size)), f"{axis.label} must equal {wanted}")
            )
        found += self.added + self._guards()
        return [each for each in found if each.condition is not sympy.true]

    def label(self, dimension: Dimension) -> str:
        return dimension.source.label + (f" ({self.spell(dimension.source.size)})" if dimension.given_name else "")

    def _guards(self) -> list[Requirement]:
        """What tracing assumed from the example's sizes, such as the side that a branch took."""
        found = []
        for position, guard in enumerate(self.shape_env.guards if self.shape_env else ()):
            condition = guard.expr
            # Our own rewrites ask whether a size is 0 or 1 only to choose strides, which artifacts do not have.
            if position >= self.traced_guards and isinstance(condition, sympy.Ne) and condition.rhs in (0, 1):
                continue
            aliases = condition.free_symbols - self.dimensions.keys()
            condition = condition.xreplace({alias: self.shape_env.replace(alias) for alias in aliases})  # type: ignore[union-attr]
            if condition.free_symbols <= self.dimensions.keys():
                message = f"the model was traced only for sizes where {self._explain(condition)}"
                found.append(Requirement(self.in_axes(condition), message))
        return found

    def _explain(self, formula: sympy.Basic, besides: Axis | None = None) -> str:
        used = [self.dimensions[symbol] for symbol in sorted(formula.free_symbols, key=str)]
        origins = [
            f"{self.spell(each.source.size)} is {each.source.label}"
            for each in used
            if each.source != besides and each.given_name
        ]
        return self.spell(formula) + (f" ({', '.join(origins)})" if origins else "")
