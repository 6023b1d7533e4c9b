"""Gathers the checks of values into one status, and makes every write to state or to an input depend on it.

A failed call then writes back what was already there, in whatever order a back end runs the graph.
"""

import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.nodes import VALUE_READS, ancestors, arguments
from turbine_te.dynamo.program import Function, Outputs
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import number_as_tensor
from turbine_te.ops.cache import MOVE_CACHE, WRITE_CACHE

aten = torch.ops.aten
_PARTIAL_WRITES = (aten.index_put.default, aten.slice_scatter.default, MOVE_CACHE)


def guard_writes(function: Function) -> None:
    graph, rules = function.graph, Decompositions()
    value_checks = graph.find_nodes(op="call_function", target=aten._assert_async.msg)
    # These stop the call where they stand, since later sizes rest on them; but a write may have come before.
    size_checks = graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
    if not value_checks and not (size_checks and function.outputs.updates):
        return

    function.checks = [check.args[1] for check in value_checks]
    with recording(function, graph.output_node(), rules) as recorder:
        status = torch.zeros((), dtype=torch.int32)
        for number, check in reversed(list(enumerate(value_checks, start=1))):
            status = torch.where(recorder.values(check.args[0]).reshape(()).bool(), status, number)
        passed = status == 0
        if size_checks:
            sizes_hold = reduce(operator.and_, (check.args[0] for check in size_checks))
            passed = passed & number_as_tensor(sizes_hold)
        status_node, passed_node = recorder.node_of(status), recorder.node_of(passed)
    for check in value_checks:
        graph.erase_node(check)

    reads = [node for node in graph.nodes if node.target in VALUE_READS or _has_data_dependent_size(node)]
    needed_for_checks = ancestors([passed_node, *reads])
    _move_first(function, needed_for_checks | set(size_checks))
    for position, (old, new) in enumerate(function.outputs.updates):
        if new.target is WRITE_CACHE and new.args[0] is old:
            continue  # it fills slots that mean nothing until the call has passed
        writes = _partial_writes(old, new)
        if writes and needed_for_checks.isdisjoint(writes):
            # Masking only the written part lets a large cache be updated in place.
            for write in writes:
                with recording(function, write, rules) as recorder:
                    _mask(recorder, write, recorder.values(passed_node))
        else:
            with recording(function, graph.output_node(), rules) as recorder:
                kept = recorder.node_of(torch.where(*recorder.values((passed_node, new, old))))
            results, updates, _ = function.outputs
            function.outputs = Outputs(results, [*updates[:position], (old, kept), *updates[position + 1 :]])
    function.outputs = function.outputs._replace(status=status_node if value_checks else None)


def _has_data_dependent_size(node: Node) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and node.target is not aten.index.Tensor


def _move_first(function: Function, first: set[Node]) -> None:
    output = function.graph.output_node()
    for node in list(function.graph.nodes):
        if node.op == "call_function" and node not in first:
            output.prepend(node)


def _partial_writes(old: Node, new: Any) -> list[Node]:
    """The writes that lead from `old` to `new`, if nothing else does."""
    writes = []
    while new.target in _PARTIAL_WRITES or new.target is aten.reshape.default:
        if new.target in _PARTIAL_WRITES:
            writes.append(new)
        new = new.args[0]
    return writes if new is old else []


def _mask(recorder: Recorder, write: Node, passed: torch.Tensor) -> None:
    given = recorder.values(arguments(write))
    if write.target is MOVE_CACHE:
        write.update_arg(1, recorder.node_of(torch.where(passed, given["move"], 0)))
    elif write.target is aten.slice_scatter.default:
        present = aten.slice.Tensor(given["self"], given["dim"], given["start"], given["end"], given["step"])
        write.update_arg(1, recorder.node_of(torch.where(passed, given["src"], present)))
    else:
        present = 0 if given["accumulate"] else aten.index.Tensor(given["self"], given["indices"])
        values = torch.where(passed, given["values"], present).to(given["self"].dtype)
        write.update_arg(2, recorder.node_of(values))
