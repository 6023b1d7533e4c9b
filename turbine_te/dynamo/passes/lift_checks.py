"""Passes the status of each region's checks out to the function around it, which checks it in turn."""

import operator
from typing import Any

import torch
from torch.fx import Node

from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.program import Function, Outputs
from turbine_te.dynamo.regions import loop
from turbine_te.dynamo.rewrite import recording

aten = torch.ops.aten


def lift_checks(function: Function) -> None:
    """The regions must have gathered their own checks already."""
    for node in function.control_flow:
        regions: Any = node.args[0]
        messages: list[str] = []
        for region in regions:
            if region.outputs.status:
                _merge_status(region, len(messages))
                messages += region.checks
        if messages and node.target is loop:
            _stop_on_failure(regions[0])
        if messages or any(
            each.graph.find_nodes(op="call_function", target=aten._assert_scalar.default) for each in regions
        ):
            _check(function, node, messages)


def _merge_status(region: Function, offset: int) -> None:
    (incoming, *results), _, own = region.outputs
    with recording(region, region.graph.output_node(), Decompositions()) as recorder:
        earlier, status = recorder.values((incoming, own))
        merged = recorder.node_of(torch.where((earlier == 0) & (status != 0), status + offset, earlier))
    region.outputs = Outputs([merged, *results], [])


def _stop_on_failure(test: Function) -> None:
    """With the stand-in for a bad index, the loop might never end."""
    status, *carried, goes_on = test.outputs.results
    with recording(test, test.graph.output_node(), Decompositions()) as recorder:
        goes_on = recorder.node_of(recorder.values(goes_on) & (recorder.values(status) == 0))
    test.outputs = Outputs([status, *carried, goes_on], [])


def _check(function: Function, node: Node, messages: list[str]) -> None:
    """A check of sizes stops the call by itself. Asking for the status then makes writes wait for the region."""
    with recording(function, node.next, Decompositions()) as recorder:
        status = recorder.call(operator.getitem, (node, 0), {}, node.meta["val"][0])
        for number, message in enumerate(messages or ["a check in the model failed"], start=1):
            aten._assert_async.msg(status != number, message)
