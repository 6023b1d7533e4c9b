"""Rules for the ops that no kernel took, where IREE's torch dialect lacks them or differs from eager."""

from functools import cache

from turbine_te.backends.iree.lowerings import (
    casts,
    chains,
    doubles,
    elementwise,
    indexing,
    products,
    reductions,
    sorting,
    uniform,
)
from turbine_te.backends.rules import pooling, powers, promotion, search, sums
from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.ops.registry import BODIES


@cache
def lowerings() -> Decompositions:
    families = (
        *(chains, uniform, powers, doubles, casts, elementwise, indexing),
        *(pooling, products, sums, reductions, search, sorting),
    )
    return Decompositions(BODIES, promotion.rules(widen_halves=True), *(family.RULES for family in families))
