"""Makes the casts of autocast explicit, by running each op that was traced under it once more."""

from torch._ops import OpOverload

from turbine_te.dynamo.nodes import CHECKS, VALUE_READS
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording

AUTOCAST = "autocast"  # in a node's meta: the dtype of the autocast around it, if any


def apply_autocast(function: Function) -> None:
    for node in list(function.graph.nodes):
        dtype = node.meta.pop(AUTOCAST, None)
        if dtype and isinstance(node.target, OpOverload) and node.target not in CHECKS + VALUE_READS:
            with recording(function, node, autocast=dtype) as recorder:
                recorder.replace(node, node.target(*recorder.values(node.args), **recorder.values(node.kwargs)))
