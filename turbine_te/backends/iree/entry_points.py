"""The public functions of a module: each loads globals, calls a pure function and stores the new state."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from turbine_te.backends.iree.importer import returned
from turbine_te.backends.iree.syntax import builtin_type, dimensions, quote, torch_type
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import STORED, Function
from turbine_te.runtime.manifest import END_OF_CHECK, VALUE_CHECK

_VIEW, _FENCE = "!hal.buffer_view", "!hal.fence"


class _Value(NamedTuple):
    name: str
    type: str

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor")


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
    body = _Body()
    examples = value_of(function.inputs)
    arguments = [_Value(f"%input{index}", _abi_type(example)) for index, example in enumerate(examples)]
    inputs = [body.import_tensor(*each) for each in zip(arguments, examples, function.input_names, strict=True)]
    values = body.call_pure(function, inputs)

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

    fence = body.new_fence() if written else "%signal"
    ready = body.barrier([*results, *(new for _, new in written), *witnesses, *([code] if code else [])], fence)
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
    body = _Body()
    for key, value in zip(keys, body.call_pure(function, []), strict=True):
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


def _abi_type(example: Any) -> str:
    return _VIEW if hasattr(example, "shape") else builtin_type(example)


def _functions(name: str, arguments: list[_Value], body: "_Body", results: list[_Value]) -> str:
    fences = [_Value("%wait", _FENCE), _Value("%signal", _FENCE)]
    twin, returns = "@" + quote(f"{name}$async"), f"util.return {_typed(results)}"
    caller = _Body()
    caller.emit(f"%wait = util.null : {_FENCE}")
    signal = _Value(caller.new_fence(), _FENCE)
    got = caller.define_all(
        f"util.call {twin}({_names([*arguments, fences[0], signal])}) : ({_types(arguments + fences)}) -> ({_types(results)})",
        [result.type for result in results],
    )
    forever = caller.define("arith.constant -1 : i32", "i32")
    status = caller.define(
        f'hal.fence.await until([{signal.name}]) timeout_millis({forever.name}) flags("None") : i32', "i32"
    )
    caller.emit(f'util.status.check_ok {status.name}, "the computation failed"')
    return f"""
util.func public {twin}({_parameters(arguments + fences)}) -> ({_types(results)}) attributes {{
    inlining_policy = #util.inline.never, iree.abi.model = "coarse-fences", iree.abi.stub}} {{
  {body}
  {returns}
}}
util.func public @{quote(name)}({_parameters(arguments)}) -> ({_types(results)}) attributes {{iree.abi.stub}} {{
  {caller}
  util.return {_typed(got)}
}}"""


class _Body:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def define_all(self, text: str, types: Sequence[str]) -> list[_Value]:
        values = [_Value(f"%v{next(self._numbers)}", each) for each in types]
        self.emit(f"{_names(values)} = {text}" if values else text)
        return values

    def define(self, text: str, type_name: str) -> _Value:
        return self.define_all(text, [type_name])[0]

    def index(self, number: int) -> str:
        return self.define(f"arith.constant {number} : index", "index").name

    def new_fence(self) -> str:
        device = self.define(f"hal.devices.get {self.index(0)} : !hal.device", "!hal.device")
        return self.define(f'hal.fence.create device({_typed([device])}) flags("None") : {_FENCE}', _FENCE).name

    def import_tensor(self, argument: _Value, example: Any, name: str) -> _Value:
        if argument.type != _VIEW:
            return argument
        axes = [axis for axis, size in enumerate(dimensions(example.shape)) if size == "?"]
        sizes = [self.define(f"hal.buffer_view.dim<{_typed([argument])}>[{axis}] : index", "index") for axis in axes]
        result = builtin_type(example)
        return self.define(
            f"hal.tensor.import wait(%wait) => {argument.name} {quote(name)} : {_VIEW} -> {result}{_braced(sizes)}",
            result,
        )

    def call_pure(self, function: Function, inputs: list[_Value]) -> list[_Value]:
        types = [builtin_type(node.meta["val"]) for node in function.stored]
        keys = [global_symbol(node.meta[STORED]) for node in function.stored]
        loaded = [self.define(f"util.global.load {key} : {each}", each) for key, each in zip(keys, types, strict=True)]
        examples, results = value_of([*function.inputs, *function.stored]), value_of(returned(function))
        operands = [
            self._convert("from", value, torch_type(each))
            for value, each in zip(inputs + loaded, examples, strict=True)
        ]
        given = [torch_type(result) for result in results]
        call = f"func.call @{quote(pure_symbol(function))}({_names(operands)}) : ({_types(operands)}) -> ({', '.join(given)})"
        return [
            self._convert("to", value, builtin_type(each))
            for value, each in zip(self.define_all(call, given), results, strict=True)
        ]

    def first_element(self, value: _Value, example: Any) -> _Value:
        flat, first = (
            builtin_type(torch.empty(size, dtype=example.dtype, device="meta")) for size in (example.numel(), 1)
        )
        reshaped = self.define(f"flow.tensor.reshape {_typed([value])} -> {flat}", flat)
        return self.define(
            f"flow.tensor.slice {reshaped.name}[{self.index(0)} for {self.index(1)}] : {flat} -> {first}", first
        )

    def barrier(self, values: list[_Value], fence: str) -> list[_Value]:
        tensors = [value for value in values if value.is_tensor]
        if not tensors:
            self.emit(f"hal.fence.signal<{fence} : {_FENCE}>")
            return values
        text = f"hal.tensor.barrier join({_typed(tensors)}) => {fence} : {_FENCE}"
        ready = iter(self.define_all(text, [value.type for value in tensors]))
        return [next(ready) if value.is_tensor else value for value in values]

    def alias(self, value: _Value, storage: _Value, fence: str) -> _Value:
        return self.define(
            f"hal.tensor.alias wait({fence}) => {self._shaped(value)} to {_typed([storage])}", value.type
        )

    def export(self, value: _Value) -> _Value:
        return self.define(f"hal.tensor.export {self._shaped(value)} -> {_VIEW}", _VIEW) if value.is_tensor else value

    def check(self, status: _Value, messages: Sequence[str]) -> None:
        code = self.define(f"tensor.extract {status.name}[] : {status.type}", "i32")
        for number, message in enumerate(messages, start=1):
            failure = self.define(f"arith.constant {number} : i32", "i32")
            passed = self.define(f"arith.cmpi ne, {code.name}, {failure.name} : i32", "i1")
            self.emit(f"cf.assert {passed.name}, {quote(VALUE_CHECK + message + END_OF_CHECK)}")

    def _shaped(self, value: _Value) -> str:
        axes = [axis for axis, size in enumerate(value.type.removeprefix("tensor<").split("x")) if size == "?"]
        sizes = [self.define(f"tensor.dim {value.name}, {self.index(axis)} : {value.type}", "index") for axis in axes]
        return _typed([value]) + _braced(sizes)

    def _convert(self, direction: str, value: _Value, result: str) -> _Value:
        builtin = value.type if direction == "from" else result
        if builtin.startswith("tensor"):
            return self.define(f"torch_c.{direction}_builtin_tensor {_typed([value])} -> {result}", result)
        return self.define(f"torch_c.{direction}_{builtin} {value.name}", result)


def _names(values: Iterable[_Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Iterable[_Value]) -> str:
    return ", ".join(value.type for value in values)


def _typed(values: Sequence[_Value]) -> str:
    return f"{_names(values)} : {_types(values)}" if values else ""


def _parameters(values: Iterable[_Value]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def _braced(values: Sequence[_Value]) -> str:
    return f"{{{_names(values)}}}" if values else ""
