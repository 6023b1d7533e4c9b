"""Reads numbers from half-precision tensors through float32, since host code has no such types."""

from turbine_te.dynamo.decompositions.tools import has_half_precision
from turbine_te.dynamo.nodes import VALUE_READS, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import recording


def widen_reads(function: Function) -> None:
    for node in list(function.graph.nodes):
        if node.target in VALUE_READS and has_half_precision(value_of(node.args)):
            with recording(function, node) as recorder:
                node.args = (recorder.node_of(recorder.values(node.args[0]).float()),)
