"""Reads an `ExportedProgram`, which it leaves as it was, into a pure `Function`."""

import inspect
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from turbine_te.dynamo import signature
from turbine_te.dynamo.nodes import arguments, source_line
from turbine_te.dynamo.passes.inline_sizes import inline_sizes
from turbine_te.dynamo.program import Function, Outputs, SizedGraph
from turbine_te.dynamo.saved_guards import parse_guard
from turbine_te.dynamo.sizes import InputSizes, Requirement, expression
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError
from turbine_te.runtime.manifest import Argument

_GRAD_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST_REGION = torch.ops.higher_order.wrap_with_autocast


def read_exported(
    program: ExportedProgram, name: str, tensors: TensorTable, forward: inspect.Signature | None = None
) -> tuple[Function, list[Argument]]:
    nodes = list(_all_nodes(program.graph_module))
    _refuse_random_ops(nodes)
    guards = program._guards_code
    positional_names = program.module_call_graph[0].signature.forward_arg_names  # type: ignore[union-attr]
    if torch.is_autocast_enabled("cpu") or any(map(_needs_functionalizing, nodes)):
        program = _functionalize(program)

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

    function = Function(name, SizedGraph(), list(inputs), program.call_spec.out_spec, sizes, fake_mode)
    copies: dict[Node, Any] = {node: function.graph.node_copy(node) for node in inputs.values()}
    for spec, node in zip(specs, placeholders, strict=True):
        if isinstance(spec.arg, ConstantArgument):
            copies[node] = spec.arg.value
        elif spec.kind != InputKind.USER_INPUT:
            copies[node] = function.read(_enter(program, spec, tensors), node.meta["val"])
    values = _copy_body(program.graph_module, function.graph, copies)
    function.graph.output(None)
    function.outputs = _sort_outputs(program, values, [copies[node] for node in placeholders])
    inline_sizes(function)
    return function, call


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


def _needs_functionalizing(node: Node) -> bool:
    if node.target is _AUTOCAST_REGION:
        return bool(node.args[2])
    if not isinstance(node.target, OpOverload) or node.target is torch.ops.aten.detach_.default:
        return False
    # These write to running statistics, though their schemas do not say so.
    given = arguments(node)
    updates_statistics = given.get("running_mean") is not None and (
        given.get("training") or given.get("use_input_stats")
    )
    return node.target._schema.is_mutable or bool(updates_statistics and "functional" not in str(node.target))


def _functionalize(program: ExportedProgram) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own use of a deprecated pytree class
            return program.run_decompositions({})
    except Exception as error:
        raise ExportError(f"torch cannot separate the model's writes from its results: {error}") from error


def _sizes_of(example: Any) -> Any:
    return [expression(size) for size in example.shape] if isinstance(example, torch.Tensor) else expression(example)


def _enter(program: ExportedProgram, spec: Any, tensors: TensorTable) -> str:
    value = program.state_dict[spec.target] if spec.target in program.state_dict else program.constants.get(spec.target)
    if not isinstance(value, torch.Tensor):
        raise ExportError(
            f"the model holds '{spec.target or spec.arg.name}', which is not a tensor and cannot be compiled"
        )
    if spec.kind == InputKind.CONSTANT_TENSOR:
        return tensors.add_constant(spec.target, value)
    return tensors.add(spec.target, value, persistent=spec.persistent is not False)


def _copy_body(module: GraphModule, graph: Graph, copies: dict[Node, Any]) -> Any:
    """Copies the ops and returns the outputs. Regions that only switch gradients or autocast off are opened up."""
    for node in module.graph.nodes:
        if node.target in (_GRAD_REGION, _AUTOCAST_REGION):
            body, *operands = node.args[1 if node.target is _GRAD_REGION else 4 :]
            region = module.get_submodule(body.target)
            given = map_arg(operands, copies.__getitem__)
            copies[node] = _copy_body(
                region, graph, dict(zip(region.graph.find_nodes(op="placeholder"), given, strict=True))
            )
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], tuple | list):
            copies[node] = copies[node.args[0]][node.args[1]]
        elif node.target is torch.ops.aten.detach_.default:
            copies[node] = copies[node.args[0]]
        elif node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return map_arg(module.graph.output_node().args[0], copies.__getitem__)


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
            updates[by_target[spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target]] = value  # type: ignore[index]
        else:
            raise ExportError(f"the program has an output of kind {spec.kind.name}, which cannot be compiled")
    return Outputs(results, list(updates.items()))
