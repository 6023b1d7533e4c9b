"""Has torch separate a program's writes from its results. That is a second trace, so it is done only where needed."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from keyword import iskeyword
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import can_auto_functionalize
from torch._ops import OpOverload
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Graph, GraphModule, Node

from turbine_te.dynamo.nodes import arguments
from turbine_te.errors import ExportError
from turbine_te.ops.lowering import LOWERINGS, run_body

aten = torch.ops.aten


def needs_functionalizing(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target is aten.detach_.default:
        return False
    # These write to running statistics, though their schemas do not say so.
    given = arguments(node)
    updates_statistics = given.get("running_mean") is not None and (
        given.get("training") or given.get("use_input_stats")
    )
    is_hidden_write = bool(updates_statistics and "functional" not in str(node.target))
    return node.target._schema.is_mutable or is_hidden_write or _is_traced_through(node.target)


def functionalize(program: ExportedProgram, autocast: torch.dtype | None) -> ExportedProgram:
    # torch fails on stored tensors that share memory. It needs no values, and our table knows what is shared.
    program = copy.copy(program)
    program._state_dict, program._constants = (
        {name: _unshared(value) for name, value in table.items()} for table in (program.state_dict, program.constants)
    )
    program._graph_module = _prepared(program.graph_module)
    # torch writes the names of stored tensors into Python source as they are.
    awkward = [name for name in (*program.state_dict, *program.constants) if not _is_plain(name)]
    stand_ins = {name: f"turbine_te_renamed_{number}" for number, name in enumerate(awkward)}
    _rename(program, stand_ins)
    program._example_inputs = None  # or it would write their keys there too, in checks that we make ourselves
    # Left whole, it would hide its write to the running statistics.
    hidden_writes: Any = {aten.instance_norm.default: torch.export.default_decompositions()[aten.instance_norm.default]}
    try:
        with (
            warnings.catch_warnings(),
            torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False),
        ):
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of a deprecated pytree class
            result = cast(ExportedProgram, program.run_decompositions(hidden_writes))
    except Exception as error:
        raise ExportError(f"torch cannot separate the model's writes from its results: {error}") from error
    _rename(result, {stand_in: name for name, stand_in in stand_ins.items()})
    return result


def _is_plain(name: str) -> bool:
    return all(re.fullmatch(r"\w+", part, re.ASCII) and not iskeyword(part) for part in name.split("."))


def _rename(program: ExportedProgram, names: Mapping[Any, str]) -> None:
    def renamed(specs: Sequence[Any]) -> list[Any]:
        return [replace(spec, target=names.get(spec.target, spec.target)) for spec in specs]

    signature = program.graph_signature
    program._graph_signature = ExportGraphSignature(renamed(signature.input_specs), renamed(signature.output_specs))
    program._state_dict, program._constants = (
        {names.get(name, name): value for name, value in table.items()}
        for table in (program.state_dict, program.constants)
    )


def _prepared(module: GraphModule) -> GraphModule:
    if not any(node.target is aten.copy_.default or _is_traced_through(node.target) for node in module.graph.nodes):
        return module
    graph: Graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if _is_traced_through(node.target):
            node.target = _body_of(node.target)
        elif node.target is aten.copy_.default and isinstance(source := node.args[1], Node):
            # torch loses track of its outputs if two tensors end up with the very same value.
            with graph.inserting_before(node):
                node.update_arg(1, clone := graph.call_function(aten.clone.default, (source,)))
            clone.meta.update({name: value for name, value in source.meta.items() if name != "unbacked_bindings"})
    prepared = GraphModule(module, graph)
    prepared.meta.update(module.meta)
    return prepared


def _is_traced_through(op: Any) -> bool:
    """An op with a body that torch cannot wrap as a pure call, or whose results are not all tensors."""
    if not isinstance(op, OpOverload) or op not in LOWERINGS or LOWERINGS[op].body is None:
        return False
    is_wrapped = can_auto_functionalize(op) and all(each.name != "mode" for each in op._schema.arguments)
    return (op._schema.is_mutable and not is_wrapped) or any(
        "Tensor" not in str(each.type) for each in op._schema.returns
    )


def _body_of(op: OpOverload) -> Any:
    def body(*args: Any, **kwargs: Any) -> Any:
        return run_body(op, *args, **kwargs)

    return body


def _unshared(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    fresh = torch.empty_like(value) if value.numel() > 1 else value.detach().clone()  # one value may be read
    return torch.nn.Parameter(fresh, value.requires_grad) if isinstance(value, torch.nn.Parameter) else fresh
