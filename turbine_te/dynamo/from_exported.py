"""Reads an `ExportedProgram`, which it leaves as it was, into a pure `Function`."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Node

from turbine_te.dynamo import signature
from turbine_te.dynamo.copy_graph import copy_body
from turbine_te.dynamo.functionalize import functionalize, needs_functionalizing
from turbine_te.dynamo.nodes import arguments, source_line
from turbine_te.dynamo.passes.apply_autocast import apply_autocast
from turbine_te.dynamo.passes.apply_stores import apply_stores, are_plain_stores
from turbine_te.dynamo.passes.check_run_time_sizes import check_run_time_sizes
from turbine_te.dynamo.passes.expand_custom_ops import expand_custom_ops
from turbine_te.dynamo.passes.inline_sizes import inline_sizes
from turbine_te.dynamo.passes.open_regions import open_regions
from turbine_te.dynamo.program import Function, Outputs, SizedGraph, Source
from turbine_te.dynamo.saved_guards import parse_guard
from turbine_te.dynamo.sizes import InputSizes, Requirement, expression
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError
from turbine_te.ops.registry import is_ours
from turbine_te.runtime.manifest import Argument


def read_exported(
    program: ExportedProgram,
    name: str,
    tensors: TensorTable,
    keys: Mapping[str, str],
    forward: inspect.Signature | None = None,
    autocast: torch.dtype | None = None,
) -> tuple[Function, list[Argument]]:
    """Reads a program whose parameters and buffers are in `tensors`, under the `keys` of their names.

    `autocast` is the one that the program was traced under, which it does not record.
    """
    nodes = list(_all_nodes(program.graph_module))
    _refuse_random_ops(nodes)
    source, guards = Source(program, {}, autocast), program._guards_code
    positional_names = program.module_call_graph[0].signature.forward_arg_names
    constants = dict(program.constants)
    writes = list(filter(needs_functionalizing, nodes))
    if writes and not are_plain_stores(program.graph, writes):
        program, autocast = functionalize(program, autocast), None

    specs, placeholders = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    user = [(spec, node) for spec, node in zip(specs, placeholders, strict=True) if spec.kind == InputKind.USER_INPUT]
    leaves = [spec.arg.value if isinstance(spec.arg, ConstantArgument) else signature.Variable for spec, _ in user]
    names = positional_names or [f"arg{index}" for index in range(len(leaves))]
    call, paths = signature.describe_arguments(program.call_spec.in_spec, leaves, names, forward)
    inputs = {
        path: node for path, (_, node), leaf in zip(paths, user, leaves, strict=True) if leaf is signature.Variable
    }

    examples = [node.meta["val"] for node in inputs.values()]
    fake_mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes]) or FakeTensorMode()
    sizes = InputSizes.of(examples, list(inputs), program.range_constraints, fake_mode.shape_env)
    if sizes.axes and not sizes.traced_guards:
        shapes = {path: _sizes_of(example) for path, example in zip(inputs, examples, strict=True)}
        for code in guards:
            condition = sizes.in_axes(parse_guard(code, shapes))
            sizes.added.append(Requirement(condition, f"the model was traced only for sizes where {code}"))

    function = Function(name, SizedGraph(), list(inputs), program.call_spec.out_spec, sizes, fake_mode, source=source)
    copies: dict[Node, Any] = {node: function.graph.node_copy(node) for node in inputs.values()}
    for spec, node in zip(specs, placeholders, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            copies[node] = spec.arg.value
        elif spec.kind != InputKind.USER_INPUT:
            key = keys.get(spec.target or "") or _enter_constant(spec, constants.get(spec.target), tensors)
            if (tensors[key].value.dtype, tensors[key].value.shape) != (node.meta["val"].dtype, node.meta["val"].shape):
                raise ExportError(f"'{spec.target}' has another type or shape than when the program was traced")
            copies[node], source.keys[spec.target] = function.read(key, node.meta["val"]), key
    values = copy_body(program.graph_module, function.graph, copies, autocast)
    function.graph.output(None)
    function.outputs = _sort_outputs(program, values, [copies[node] for node in placeholders])
    apply_stores(function)
    _refuse_twins(
        function, [(spec.target, copies[node]) for spec, node in zip(specs, placeholders, strict=True) if node.users]
    )
    _finish(tensors, function)
    return function, call


def _finish(tensors: TensorTable, function: Function) -> None:
    """The passes that need what only a fresh copy has, or that must come before graphs are compared at small sizes."""
    open_regions(function, partial(_finish, tensors))
    offsets = function.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_storage_offset.default)
    symbols = {symbol for node in offsets if (symbol := expression(node.meta["val"])).is_Symbol}
    inline_sizes(function)
    check_run_time_sizes(function, symbols - function.sizes.dimensions.keys())
    apply_autocast(function)
    expand_custom_ops(function, tensors, lambda op: not is_ours(op))  # a user's body may branch on a size
    function.link_regions()


def _all_nodes(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def _refuse_random_ops(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            given = arguments(node)
            is_dropout = "dropout" in str(node.target)
            switches = ("train", "training", "dropout", "dropout_p", *(["p"] if is_dropout else []))
            if all(given[name] is None or given[name] for name in switches if name in given):
                raise ExportError(
                    "the model draws random numbers, which an artifact cannot reproduce",
                    op=str(node.target),
                    source=source_line(node),
                    remedy="call .eval() on the model to turn dropout off, and pass any other randomness as an input",
                )


def _refuse_twins(function: Function, used: Sequence[tuple[str | None, Any]]) -> None:
    """Two tensor objects over the same memory are traced as independent, which is wrong once one is written."""
    for written, _ in function.outputs.updates:
        names = [f"'{name}'" for name, node in used if node is written]
        if len(names) > 1:
            raise ExportError(f"the model writes to {names[0]}, which shares memory with {names[1]}")


def ambient_autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _sizes_of(example: Any) -> Any:
    return [expression(size) for size in example.shape] if isinstance(example, torch.Tensor) else expression(example)


def _enter_constant(spec: Any, value: Any, tensors: TensorTable) -> str:
    if not isinstance(value, torch.Tensor):
        raise ExportError(
            f"the model holds '{spec.target or spec.arg.name}', which is not a tensor and cannot be compiled"
        )
    return tensors.add_constant(spec.target, value)


def _sort_outputs(program: ExportedProgram, values: Sequence[Any], placeholders: Sequence[Node]) -> Outputs:
    by_target = {
        (spec.kind == InputKind.USER_INPUT, spec.target or spec.arg.name): node
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True)
    }
    results, updates = [], {}
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION):
            updates[by_target[spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target]] = value
        else:
            raise ExportError(f"the program has an output of kind {spec.kind.name}, which cannot be compiled")
    return Outputs(results, list(updates.items()))
