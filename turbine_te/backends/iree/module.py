"""Lowers a `Program` for a target and assembles its MLIR module."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from iree.compiler import ir

from turbine_te.backends.inventory import computing_nodes, count_ops, embedded_bytes
from turbine_te.backends.iree import entry_points
from turbine_te.backends.iree.compiler import Origins
from turbine_te.backends.iree.host_code import Value
from turbine_te.backends.iree.importer import FunctionImporter, is_supported
from turbine_te.backends.iree.kernel_calls import call_kernel, use_kernels
from turbine_te.backends.iree.lowerings import lowerings
from turbine_te.backends.iree.overrides import Overrides
from turbine_te.backends.iree.state import INITIAL, state_functions
from turbine_te.backends.iree.syntax import builtin_type, quote, reference
from turbine_te.backends.iree.targets import Target
from turbine_te.dynamo.describe import describe
from turbine_te.dynamo.nodes import refuse_unsupported
from turbine_te.dynamo.overrides import choose_overrides
from turbine_te.dynamo.passes.fold_constants import fold_constants
from turbine_te.dynamo.passes.mark_narrow_weights import mark_narrow_weights
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import STORED, Program
from turbine_te.dynamo.rewrite import apply_rules
from turbine_te.dynamo.tensors import StoredTensor
from turbine_te.dynamo.user_decompositions import is_kept
from turbine_te.runtime import arrays

_INLINE_BYTES = 256  # IREE puts such constants inside its kernels, where it cannot convert a bfloat16 resource


@dataclass(frozen=True)
class BuiltModule:
    module: ir.Module
    origins: Origins


def build_module(program: Program, target: Target | None, context: ir.Context) -> BuiltModule:
    """With no target the module uses no tuned kernel, and suits any of IREE's back ends."""
    program = program.copy()
    for function in program.functions:
        choose_overrides(function, "mlir")
    nodes = computing_nodes(program)
    if target:
        mark_narrow_weights(program)
        for function in program.functions:
            use_kernels(function, target.processor, has_cache=program.language_model is not None)
    tuned = [node for node in nodes if node._erased]
    prepare, prepared, _ = fold_constants(program)
    outermost = [*program.variants, *([prepare] if prepared else [])]
    functions = [function for each in outermost for function in each.with_regions]
    for function in functions:
        apply_rules(
            function, lowerings(), spare=lambda node: not target and is_kept(node) and is_supported(context, node)
        )
        simplify(function)
    refuse_unsupported(functions, partial(is_supported, context))

    calls = [
        node.args[0] for each in functions for node in each.graph.find_nodes(op="call_function", target=call_kernel)
    ]
    kernels = {kernel: f"turbine_te_{kernel.name}_{number}" for number, kernel in enumerate(dict.fromkeys(calls))}
    manifest = describe(program, {node.meta[STORED] for node in prepare.stored})
    manifest.kernels = dict(Counter(kernel.name for kernel in calls))
    manifest.ops, manifest.tuned_ops = count_ops(nodes), count_ops(tuned)
    manifest.embedded_bytes = embedded_bytes(program)
    if target:
        target.describe(manifest)

    examples = {node.meta[STORED]: node.meta["val"] for function in functions for node in function.stored}
    if not target:  # people read this module, and look for the globals that they declared
        examples = {key: each.value for key, each in program.tensors.items() if each.declared} | examples
    names = _global_names(program, examples)
    state = [
        Value(names[key], builtin_type(examples[key]))
        for key in examples
        if key in program.tensors and program.tensors[key].mutable
    ]
    parts = [
        *_globals(program, examples, names),
        *(kernel.render(name) for kernel, name in kernels.items()),
        *map(entry_points.declare_pure, outermost),
        *([entry_points.initializer(prepare, prepared, names)] if prepared else []),
        state_functions(state, manifest),
        *(entry_points.public_functions(entry, names) for entry in program.entry_points),
    ]
    context.load_all_available_dialects()  # parsing loads only those that the text uses
    with context, ir.Location.unknown():
        module = ir.Module.parse("\n".join([f"module @{quote(program.name)} {{", *parts, "}"]))
        symbols = ir.SymbolTable(module.operation)
        for key in examples:
            if key in program.tensors and not program.tensors.is_external(key):
                tensor = program.tensors[key]
                name = names[key] + (INITIAL if tensor.mutable else "")
                symbols[name].attributes["initial_value"] = _contents(tensor)
        origins, overrides = {}, Overrides(module)
        for number, function in enumerate(outermost):
            importer = FunctionImporter(
                module, symbols[entry_points.pure_symbol(function)], function, kernels, overrides
            )
            origins.update(importer.run(f"graph{number}", bind_sizes=program.shows_sizes and not target))
    return BuiltModule(module, origins)


def _global_names(program: Program, keys: Iterable[str]) -> dict[str, str]:
    names, taken = {}, {function.name for function in program.functions}
    for key in keys:
        name = (key in program.tensors and program.tensors[key].symbol) or f"_params.{key}"
        while name in taken:
            name += "'"
        taken.update((name, name + INITIAL))
        names[key] = name
    return names


def _globals(program: Program, examples: dict[str, torch.Tensor], names: Mapping[str, str]) -> Iterator[str]:
    for key, example in examples.items():
        name, source, tensor = names[key], "", program.tensors.get(key)
        if tensor and tensor.scope:
            source = f" = #flow.parameter.named<{_parameter_text(tensor.scope)}::{_parameter_text(tensor.names[0])}>"
        if tensor and tensor.mutable:
            yield f"util.global private mutable {reference(name)} : {builtin_type(example)}"
            name += INITIAL
        yield f"util.global private {reference(name)}{source} : {builtin_type(example)}"


def _parameter_text(text: str) -> str:
    """IREE writes a key back out without escaping it, so it is escaped once more for the compiler to read."""
    return quote(re.sub(r'["\\\x00-\x1f]', lambda found: quote(found[0])[1:-1], text))


def _contents(tensor: StoredTensor) -> ir.Attribute:
    value = tensor.content()
    array, type_name = arrays.from_torch(value), builtin_type(value)
    if value.dtype == torch.bool:
        return ir.DenseElementsAttr.get(array, type=ir.Type.parse(type_name))
    content = arrays.as_bytes(array)
    rows = content.reshape(-1, value.itemsize)
    is_inlined = not value.is_complex()  # the bindings have no class for such a literal
    # State that starts out uniform, as a cache does, takes no room in the file.
    if is_inlined and tensor.mutable and np.array_equal(rows[1:], rows[:-1]):
        content = content[: value.itemsize]
    if is_inlined and len(content) <= _INLINE_BYTES:
        literal = f'"0x{content.tobytes().hex()}"' if len(content) else ""
        return ir.Attribute.parse(f"dense<{literal}> : {type_name}")
    return ir.DenseResourceElementsAttr.get_from_buffer(
        content, "tensor", ir.Type.parse(type_name), alignment=value.itemsize
    )
