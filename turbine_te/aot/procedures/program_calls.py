"""A procedure's call of an exported program, whose ops are traced again in its place."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import statically_known_false
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from turbine_te.aot.abstract import type_of
from turbine_te.aot.procedures.trace import current_trace
from turbine_te.aot.procedures.values import conformed, plain
from turbine_te.dynamo.program import EntryPoint, Function, Source
from turbine_te.errors import InputError, UsageError
from turbine_te.runtime.structure import flatten_call


def call_program(entry: EntryPoint, /, *args: Any, **kwargs: Any) -> Any:
    trace, general = current_trace(entry.name), entry.variants[0]
    try:
        given = flatten_call(entry.arguments, *plain((args, kwargs)))
    except InputError as error:
        raise UsageError(f"in the call of '{entry.name}', {error}") from None
    inputs = [
        conformed(given[name], type_of(example), f"argument '{name}' of '{entry.name}'")
        if isinstance(example := node.meta["val"], torch.Tensor)
        else trace.resolved(given[name])
        for name, node in zip(general.input_names, general.inputs, strict=True)
    ]
    sizes = {
        axis.symbol: inputs[axis.input] if axis.axis is None else inputs[axis.input].shape[axis.axis]
        for axis in general.sizes.axes
    }
    function = _variant_for(entry, sizes)
    for requirement in function.sizes.requirements():
        trace.require(_evaluated(requirement.condition, sizes), f"in the call of '{entry.name}', {requirement.message}")
    assert function.source
    return _replay(function.source, inputs)


def _variant_for(entry: EntryPoint, sizes: Mapping[sympy.Symbol, Any]) -> Function:
    fixed = {symbol: size for symbol, size in sizes.items() if isinstance(size, int)}
    matching = (each for case, each in entry.cases if all(fixed.get(axis.symbol) == case[axis] for axis in case))
    return next(matching, entry.variants[0])


def _evaluated(condition: sympy.Basic, sizes: Mapping[sympy.Symbol, Any]) -> Any:
    if condition is sympy.false:
        return False
    value = sympy_interp(PythonReferenceAnalysis, dict(sizes), sympy.to_nnf(condition, simplify=False))
    return False if statically_known_false(value) else value


def _replay(source: Source, inputs: list[Any]) -> Any:
    trace, signature = current_trace("it"), source.program.graph_signature
    # Its views were recorded for contiguous inputs.
    passed = [each.contiguous() if isinstance(each, torch.Tensor) else each for each in inputs]
    versions = [getattr(each, "_version", None) for each in passed]
    remaining, operands = iter(passed), dict[Any, Any]()
    for spec in signature.input_specs:
        if isinstance(spec.arg, ConstantArgument):
            operands[True, spec.arg.name] = spec.arg.value
        elif spec.kind == InputKind.USER_INPUT:
            operands[True, spec.arg.name] = next(remaining)
        else:
            operands[False, spec.target] = trace.stand_in(source.keys[spec.target])
    with torch.autocast("cpu", source.autocast, enabled=source.autocast is not None, cache_enabled=False):
        values = source.program.graph_module(*operands.values())

    pairs = list(zip(signature.output_specs, values, strict=True))
    copies = [(spec, pytree.tree_map_only(torch.Tensor, torch.clone, value)) for spec, value in pairs]
    with torch.no_grad():
        for spec, value in copies:
            if spec.kind != OutputKind.USER_OUTPUT:
                operands[spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target].copy_(value)
        for original, copy, version in zip(inputs, passed, versions, strict=True):
            if copy is not original and copy._version != version:
                original.copy_(copy)
    results = [value for spec, value in copies if spec.kind == OutputKind.USER_OUTPUT]
    return pytree.tree_unflatten(results, source.program.call_spec.out_spec)
