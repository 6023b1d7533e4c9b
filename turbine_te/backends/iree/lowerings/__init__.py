"""Rules for the ops that no kernel took, where IREE's torch dialect lacks them or differs from eager."""

from functools import cache

from turbine_te.backends.iree.lowerings import casts, elementwise, indexing, products, reductions
from turbine_te.backends.rules import pooling, powers, search
from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.ops.registry import BODIES


@cache
def lowerings() -> Decompositions:
    families = (powers, casts, elementwise, indexing, pooling, products, reductions, search)
    return Decompositions({**BODIES, **{op: rule for family in families for op, rule in family.RULES.items()}})
