"""Sizes of 0 and 1, at which a traced graph cannot be trusted: torch assumes that a dynamic size is at least 2.

Each combination of small sizes that the ranges allow is examined by itself, and is either served or refused by name.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import sympy

from turbine_te.dynamo.sizes import InputSizes, Requirement

MAX_COMBINATIONS = 15  # all of them for four dimensions; each costs a trace

Pattern = Mapping[sympy.Symbol, int]  # values of some of torch's symbols; the others are at ordinary sizes


def patterns(sizes: InputSizes) -> list[Pattern]:
    """Combinations of sizes of 1, fewest first, and then each size of 0 alone."""
    ones: dict[sympy.Symbol, list[int]] = {}
    zeros: list[Pattern] = []
    for symbol, dimension in sizes.dimensions.items():
        for value in range(dimension.lower, ordinary_from(sizes, symbol)):
            if is_empty(sizes, {symbol: value}):
                zeros.append({symbol: value})
            else:
                ones.setdefault(symbol, []).append(value)

    def combinations(counts: Sequence[int]) -> Iterator[Pattern]:
        for count in counts:
            for symbols in itertools.combinations(ones, count):
                for values in itertools.product(*(ones[symbol] for symbol in symbols)):
                    yield dict(zip(symbols, values, strict=True))

    found = list(itertools.islice(combinations(range(1, len(ones) + 1)), MAX_COMBINATIONS + 1))
    return (found if len(found) <= MAX_COMBINATIONS else list(combinations(sorted({1, len(ones)})))) + zeros


def fixed_axes(sizes: InputSizes, pattern: Pattern) -> dict[sympy.Symbol, int]:
    """The size of each axis that the pattern settles, by the axis's symbol."""
    values = {axis.symbol: axis.size.subs(pattern) for axis in sizes.axes if axis.size.free_symbols}
    return {symbol: int(value) for symbol, value in values.items() if value.is_number}


def is_empty(sizes: InputSizes, pattern: Pattern) -> bool:
    return any(size <= 0 for size in fixed_axes(sizes, pattern).values())


def refusal(sizes: InputSizes, pattern: Pattern, reason: str) -> Requirement:
    fixed = [(sizes.dimensions[symbol], value) for symbol, value in pattern.items()]
    described = " and ".join(f"{sizes.label(dimension)} is {dimension.size_at(value)}" for dimension, value in fixed)
    return Requirement(sympy.Not(_matches(sizes, fixed_axes(sizes, pattern))), f"cannot run when {described}: {reason}")


def only(sizes: InputSizes, served: Sequence[Mapping[sympy.Symbol, int]]) -> Requirement:
    """Requires ordinary sizes, or one of the given sets of fixed axes."""
    labels = ", ".join(sizes.label(dimension) for dimension in sizes.dimensions.values())
    return Requirement(
        sympy.Or(*(_matches(sizes, fixed) for fixed in ({}, *served))),
        f"cannot run with this combination of sizes below 2, which export did not examine, among: {labels}",
    )


def _matches(sizes: InputSizes, fixed: Mapping[sympy.Symbol, int]) -> sympy.Basic:
    conditions = []
    for symbol, dimension in sizes.dimensions.items():
        size = dimension.source.symbol
        ordinary = size >= dimension.size_at(ordinary_from(sizes, symbol))
        conditions.append(sympy.Eq(size, fixed[size]) if size in fixed else ordinary)
    return sympy.And(*conditions)


def ordinary_from(sizes: InputSizes, symbol: sympy.Symbol) -> int:
    """The least value of a symbol at which it, and each axis that follows from it, is at least 2."""
    dimension = sizes.dimensions[symbol]
    if dimension.source.axis is None:
        return dimension.lower  # torch assumes nothing of an integer
    own = [axis.size for axis in sizes.axes if axis.size.free_symbols == {symbol} and axis.size.is_polynomial()]
    rising = [size for size in own if size.coeff(symbol).is_positive]
    return next(value for value in itertools.count(2) if all(size.subs(symbol, value) >= 2 for size in rising))
