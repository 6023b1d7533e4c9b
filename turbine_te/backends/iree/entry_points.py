"""The public functions of a module: each loads globals, calls a pure function and stores the new state."""

from collections.abc import Sequence
from typing import Any

from turbine_te.backends.iree.host_code import FENCE, VIEW, HostCode, Value, parameters, typed, types
from turbine_te.backends.iree.importer import returned
from turbine_te.backends.iree.syntax import builtin_type, quote, torch_type
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import STORED, Function


def global_symbol(key: str, prefix: str = "_params") -> str:
    return "@" + quote(f"{prefix}.{key}")


def pure_symbol(function: Function) -> str:
    return f"{function.name}$pure"


def declare_pure(function: Function) -> str:
    taken, given = (
        ", ".join(map(torch_type, value_of(each)))
        for each in ([*function.inputs, *function.stored], returned(function))
    )
    return f"func.func private @{quote(pure_symbol(function))}({taken}) -> ({given})"


def entry_point(function: Function) -> str:
    """`name`, and `name$async`, which also takes a fence to wait for and one to signal."""
    body = HostCode()
    examples = value_of(function.inputs)
    arguments = [Value(f"%input{index}", _abi_type(example)) for index, example in enumerate(examples)]
    inputs = [body.import_tensor(*each) for each in zip(arguments, examples, function.input_names, strict=True)]
    values = _call_pure(body, function, inputs)

    _, updates, status = function.outputs
    code = values.pop() if status else None
    results, new_values = values[: len(values) - len(updates)], values[len(values) - len(updates) :]
    written, witnesses = [], []
    for (old, _), new in zip(updates, new_values, strict=True):
        if STORED in old.meta:
            body.emit(f"util.global.store {new.name}, {global_symbol(old.meta[STORED])} : {new.type}")
            # State in a barrier would be copied. One element of it makes the call wait for the write just as well.
            witnesses += [body.first_element(new, old.meta["val"])] if old.meta["val"].numel() else []
        else:
            written.append((arguments[function.inputs.index(old)], new))

    # IREE writes in place into a tensor that has no other use, even the caller's. The barrier is that other use.
    borrowed = [value for value in inputs if value.is_tensor]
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
    exported = [body.export(value) for value in ready[: len(results)]]
    return _functions(function.name, arguments, body, exported)


def initializer(function: Function, keys: Sequence[str]) -> str:
    """Runs `function` once, at load, and stores its results."""
    body = HostCode()
    for key, value in zip(keys, _call_pure(body, function, []), strict=True):
        body.emit(f"util.global.store {value.name}, {global_symbol(key)} : {value.type}")
    # IREE converts torch types in functions only, so this one must not be inlined into the initializer.
    symbol = "@" + quote(function.name)
    return f"""
util.func private {symbol}() attributes {{inlining_policy = #util.inline.never}} {{
  {body}
  util.return
}}
util.initializer {{
  util.call {symbol}() : () -> ()
  util.return
}}"""


def _call_pure(body: HostCode, function: Function, inputs: list[Value]) -> list[Value]:
    loaded = []
    for node in function.stored:
        stored = builtin_type(node.meta["val"])
        loaded.append(body.define(f"util.global.load {global_symbol(node.meta[STORED])} : {stored}", stored))
    taken, given = value_of([*function.inputs, *function.stored]), value_of(returned(function))
    operands = [
        body.convert("from", value, torch_type(each)) for value, each in zip(inputs + loaded, taken, strict=True)
    ]
    results = body.call("func.call", "@" + quote(pure_symbol(function)), operands, list(map(torch_type, given)))
    return [body.convert("to", value, builtin_type(each)) for value, each in zip(results, given, strict=True)]


def _abi_type(example: Any) -> str:
    return VIEW if hasattr(example, "shape") else builtin_type(example)


def _functions(name: str, arguments: list[Value], body: HostCode, results: list[Value]) -> str:
    fences = [Value("%wait", FENCE), Value("%signal", FENCE)]
    twin, returns = "@" + quote(f"{name}$async"), f"util.return {typed(results)}"
    caller = HostCode()
    caller.emit(f"%wait = util.null : {FENCE}")
    signal = Value(caller.new_fence(), FENCE)
    got = caller.call("util.call", twin, [*arguments, fences[0], signal], [result.type for result in results])
    forever = caller.define("arith.constant -1 : i32", "i32")
    status = caller.define(
        f'hal.fence.await until([{signal.name}]) timeout_millis({forever.name}) flags("None") : i32', "i32"
    )
    caller.emit(f'util.status.check_ok {status.name}, "the computation failed"')
    return f"""
util.func public {twin}({parameters(arguments + fences)}) -> ({types(results)}) attributes {{
    inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub}} {{
  {body}
  {returns}
}}
util.func public @{quote(name)}({parameters(arguments)}) -> ({types(results)}) attributes {{iree.abi.stub}} {{
  {caller}
  util.return {typed(got)}
}}"""
