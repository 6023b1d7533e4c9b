"""Chooses sizes at which to trace a procedure, whose types give no example of a dynamic one."""

from collections.abc import Mapping, Sequence

import sympy

from turbine_te.dynamo.program import Function

# A prime is unlikely to equal a fixed size. The next ones have many factors, for reshapes and strides.
GUESSES = (13, 480, 96, 24, 8, 5, 2)
_PROBES = (2, 3, 4, 7, 8, 16, 31, 32, 64, 100, 128, 224, 256, 512, 1024, 4096)

Sizes = Mapping[sympy.Symbol, int]  # by the symbols of axes


def nearest_sizes(guess: int, symbols: Sequence[sympy.Symbol], conditions: Sequence[sympy.Basic]) -> Sizes | None:
    """Sizes that meet the conditions. They are all the same if they can be, since ops may need some to be equal."""
    bounds = {
        abs(int(number)) + step for each in conditions for number in each.atoms(sympy.Integer) for step in (-1, 0, 1)
    }
    candidates = sorted({guess, *range(2, 130), *bounds} - {-1, 0, 1}, key=lambda size: abs(size - guess))
    for size in candidates:
        if holds(conditions, sizes := dict.fromkeys(symbols, size)):
            return sizes
    sizes = dict.fromkeys(symbols, guess)
    for count, condition in enumerate(conditions, start=1):
        own = sorted(condition.free_symbols, key=str)
        # Mend it by the axes that it names, or by those along with all that other conditions tie to them.
        tied = {symbol for each in conditions if each.free_symbols & set(own) for symbol in each.free_symbols}
        changes = (
            dict.fromkeys(group, size) for group in ([], *([each] for each in own), own, tied) for size in candidates
        )
        if (change := next((each for each in changes if holds(conditions[:count], sizes | each)), None)) is None:
            return None
        sizes |= change
    return sizes


def holds(conditions: Sequence[sympy.Basic], sizes: Sizes) -> bool:
    numbers = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
    return all(each.xreplace(numbers) is not sympy.false for each in conditions)


def admits(function: Function, sizes: Sizes) -> bool:
    return holds([each.condition for each in function.sizes.requirements()], sizes)


def breadth(function: Function, symbols: Sequence[sympy.Symbol]) -> int:
    """A measure of how many sizes a trace serves."""
    conditions = [each.condition for each in function.sizes.requirements()]
    return sum(holds(conditions, dict.fromkeys(symbols, size)) for size in _PROBES)
