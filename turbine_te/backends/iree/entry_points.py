"""The public functions of a module: each loads globals, calls a pure function and stores the new state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from turbine_te.backends.iree.host_code import FENCE, VIEW, HostCode, Value, parameters, typed, types
from turbine_te.backends.iree.importer import returned
from turbine_te.backends.iree.kernel_calls.call import call_kernel, overwritten_by
from turbine_te.backends.iree.syntax import builtin_type, element_type, reference, torch_type
from turbine_te.dynamo.nodes import ancestors, value_of
from turbine_te.dynamo.program import STORED, EntryPoint, Function

_FENCES = [Value("%wait", FENCE), Value("%signal", FENCE)]
Globals = Mapping[str, str]  # the name of the global that holds each stored tensor


def pure_symbol(function: Function) -> str:
    return f"{function.name}$pure"


def declare_pure(function: Function) -> str:
    taken, given = (
        ", ".join(map(torch_type, value_of(each)))
        for each in ([*function.inputs, *function.stored], returned(function))
    )
    return f"func.func private {reference(pure_symbol(function))}({taken}) -> ({given})"


def public_functions(entry: EntryPoint, names: Globals) -> str:
    """For each variant `name`, and `name$async`, which also takes a fence to wait for and one to signal.

    The entry point's own pair passes a call on to the variant for its sizes, if that has the same result types.
    """
    general, *special = entry.variants
    parts = [_function(each, f"{each.name}$async", *_body(each, names)) + _blocking_twin(each) for each in special]
    if any(_result_types(each) == _result_types(general) for each in special):
        parts.append(_function(general, _general_symbol(general), *_body(general, names), visibility="private"))
        parts.append(_function(general, f"{general.name}$async", *_choice(entry)))
    else:
        parts.append(_function(general, f"{general.name}$async", *_body(general, names)))
    return "".join(parts) + _blocking_twin(general)


def _body(function: Function, names: Globals) -> tuple[HostCode, list[Value]]:
    body, examples, arguments = HostCode(), value_of(function.inputs), _arguments(function)
    inputs = [body.import_tensor(*each) for each in zip(arguments, examples, function.input_names, strict=True)]
    values = _call_pure(body, function, inputs, names)

    _, updates, status = function.outputs
    code = values.pop() if status else None
    results, new_values = values[: len(values) - len(updates)], values[len(values) - len(updates) :]
    written, witnesses, awaited = [], [], _appended_for_results(function)
    for (old, source), new in zip(updates, new_values, strict=True):
        if STORED in old.meta:
            body.emit(f"util.global.store {new.name}, {reference(names[old.meta[STORED]])} : {new.type}")
            # State in a barrier would be copied. One element of it makes the call wait for the write just as well.
            if old.meta["val"].numel() and source not in awaited:
                witnesses.append(body.first_element(new, old.meta["val"]))
        else:
            written.append((arguments[function.inputs.index(old)], new))

    # IREE writes in place into a tensor that has no other use, even the caller's. The barrier is that other use.
    borrowed = [value for value, argument in zip(inputs, arguments, strict=True) if argument.type == VIEW]
    fence = body.new_fence() if written else "%signal"
    ready = body.barrier(
        [*results, *(new for _, new in written), *witnesses, *borrowed, *([code] if code else [])], fence
    )
    if written:
        # The caller's buffers are written only once nothing reads them any more.
        pairs = zip(written, ready[len(results) :], strict=False)
        body.barrier([body.alias(value, argument, fence) for (argument, _), value in pairs], "%signal")
    if code:
        body.check(ready[-1], function.checks)
    return body, [body.export(*each) for each in zip(ready, _result_types(function), strict=False)]


def _appended_for_results(function: Function) -> set[Node]:
    """What kernels write in place on the way to the results, as to a cache. Waiting for the results waits for that."""
    needed = ancestors(each for each in function.outputs.results if isinstance(each, Node))
    calls = (node for node in needed if node.target is call_kernel)
    return {item for node in calls for item in node.users if overwritten_by(item)}


def _choice(entry: EntryPoint) -> tuple[HostCode, list[Value]]:
    general, body = entry.variants[0], HostCode()
    operands, result_types = [*_arguments(general), *_FENCES], _result_types(general)
    cases = [(sizes, each) for sizes, each in entry.cases if _result_types(each) == result_types]
    for number, (sizes, variant) in enumerate(cases):
        matches = body.define("arith.constant true", "i1")
        for axis, size in sizes.items():
            actual = body.size(operands[axis.input], axis.axis)
            equal = body.define(f"arith.cmpi eq, {actual.name}, {body.index(size)} : index", "i1")
            matches = body.define(f"arith.andi {matches.name}, {equal.name} : i1", "i1")
        body.emit(f"cf.cond_br {matches.name}, ^case{number}, ^next{number}")
        body.emit(f"^case{number}:")
        callee = _general_symbol(general) if variant is general else f"{variant.name}$async"
        body.emit(f"util.return {typed(body.call('util.call', reference(callee), operands, result_types))}")
        body.emit(f"^next{number}:")
    return body, body.call("util.call", reference(_general_symbol(general)), operands, result_types)


def _general_symbol(function: Function) -> str:
    return f"{function.name}$0$async"


def initializer(function: Function, keys: Sequence[str], names: Globals) -> str:
    """Runs `function` once, at load, and stores its results."""
    body = HostCode()
    for key, value in zip(keys, _call_pure(body, function, [], names), strict=True):
        body.emit(f"util.global.store {value.name}, {reference(names[key])} : {value.type}")
    # IREE converts torch types in functions only, so this one must not be inlined into the initializer.
    symbol = reference(function.name)
    return f"""
util.func private {symbol}() attributes {{inlining_policy = #util.inline.never}} {{
  {body}
  util.return
}}
util.initializer {{
  util.call {symbol}() : () -> ()
  util.return
}}"""


def _call_pure(body: HostCode, function: Function, inputs: list[Value], names: Globals) -> list[Value]:
    loaded = []
    for node in function.stored:
        stored = builtin_type(node.meta["val"])
        loaded.append(body.define(f"util.global.load {reference(names[node.meta[STORED]])} : {stored}", stored))
    taken, given = value_of([*function.inputs, *function.stored]), value_of(returned(function))
    operands = [
        body.convert("from", value, torch_type(each)) for value, each in zip(inputs + loaded, taken, strict=True)
    ]
    results = body.call("func.call", reference(pure_symbol(function)), operands, list(map(torch_type, given)))
    return [body.convert("to", value, builtin_type(each)) for value, each in zip(results, given, strict=True)]


def _abi_type(example: Any, *, is_scalar: bool) -> str:
    if not hasattr(example, "shape"):
        return builtin_type(example)
    return element_type(example.dtype) if is_scalar else VIEW


def _arguments(function: Function) -> list[Value]:
    return [
        Value(f"%input{place}", _abi_type(example, is_scalar=place in function.scalar_inputs))
        for place, example in enumerate(value_of(function.inputs))
    ]


def _result_types(function: Function) -> list[str]:
    results = function.outputs.variable.items()
    return [_abi_type(value_of(item), is_scalar=place in function.scalar_results) for place, item in results]


def _function(function: Function, name: str, body: HostCode, results: list[Value], visibility: str = "public") -> str:
    arguments = _arguments(function) + _FENCES
    return f"""
util.func {visibility} {reference(name)}({parameters(arguments)}) -> ({types(results)}) attributes {{
    inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub}} {{
  {body}
  util.return {typed(results)}
}}"""


def _blocking_twin(function: Function) -> str:
    body, arguments = HostCode(), _arguments(function)
    body.emit(f"%wait = util.null : {FENCE}")
    signal = Value(body.new_fence(), FENCE)
    callee = reference(f"{function.name}$async")
    results = body.call("util.call", callee, [*arguments, _FENCES[0], signal], _result_types(function))
    forever = body.define("arith.constant -1 : i32", "i32")
    status = body.define(
        f'hal.fence.await until([{signal.name}]) timeout_millis({forever.name}) flags("None") : i32', "i32"
    )
    body.emit(f'util.status.check_ok {status.name}, "the computation failed"')
    return f"""
util.func public {reference(function.name)}({parameters(arguments)}) -> ({types(results)})
    attributes {{iree.abi.stub}} {{
  {body}
  util.return {typed(results)}
}}"""
