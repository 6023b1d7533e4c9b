"""Writes the MLIR that runs on the host around a pure function: imports, barriers and checks."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from turbine_te.backends.iree.syntax import builtin_type, dimensions, quote
from turbine_te.runtime.manifest import END_OF_CHECK, VALUE_CHECK

VIEW, FENCE = "!hal.buffer_view", "!hal.fence"


class Value(NamedTuple):
    name: str
    type: str

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor")


class HostCode:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def define_all(self, text: str, type_names: Sequence[str]) -> list[Value]:
        values = [Value(f"%v{next(self._numbers)}", each) for each in type_names]
        self.emit(f"{_names(values)} = {text}" if values else text)
        return values

    def define(self, text: str, type_name: str) -> Value:
        return self.define_all(text, [type_name])[0]

    def index(self, number: int) -> str:
        return self.define(f"arith.constant {number} : index", "index").name

    def new_fence(self) -> str:
        device = self.define(f"hal.devices.get {self.index(0)} : !hal.device", "!hal.device")
        return self.define(f'hal.fence.create device({typed([device])}) flags("None") : {FENCE}', FENCE).name

    def size(self, argument: Value, axis: int | None) -> Value:
        """Of a tensor argument along an axis, or an integer argument's value."""
        if axis is None:
            return self.define(f"arith.index_cast {typed([argument])} to index", "index")
        return self.define(f"hal.buffer_view.dim<{typed([argument])}>[{axis}] : index", "index")

    def import_tensor(self, argument: Value, example: Any, name: str) -> Value:
        if not isinstance(example, torch.Tensor):
            return argument
        if argument.type != VIEW:
            return self.define(f"flow.tensor.splat {argument.name} : {builtin_type(example)}", builtin_type(example))
        axes = [axis for axis, size in enumerate(dimensions(example.shape)) if size == "?"]
        sizes = [self.size(argument, axis) for axis in axes]
        source, result = f"{argument.name} {quote(name)} : {VIEW}", builtin_type(example)
        return self.define(f"hal.tensor.import wait(%wait) => {source} -> {result}{_braced(sizes)}", result)

    def call(self, op: str, symbol: str, operands: Sequence[Value], results: Sequence[str]) -> list[Value]:
        signature = f"({types(operands)}) -> ({', '.join(results)})"
        return self.define_all(f"{op} {symbol}({_names(operands)}) : {signature}", results)

    def first_element(self, value: Value, example: Any) -> Value:
        flat, first = (
            builtin_type(torch.empty(size, dtype=example.dtype, device="meta")) for size in (example.numel(), 1)
        )
        reshaped = self.define(f"flow.tensor.reshape {typed([value])} -> {flat}", flat)
        return self.define(
            f"flow.tensor.slice {reshaped.name}[{self.index(0)} for {self.index(1)}] : {flat} -> {first}", first
        )

    def barrier(self, values: list[Value], fence: str) -> list[Value]:
        tensors = [value for value in values if value.is_tensor]
        if not tensors:
            self.emit(f"hal.fence.signal<{fence} : {FENCE}>")
            return values
        text = f"hal.tensor.barrier join({typed(tensors)}) => {fence} : {FENCE}"
        ready = iter(self.define_all(text, [value.type for value in tensors]))
        return [next(ready) if value.is_tensor else value for value in values]

    def alias(self, value: Value, storage: Value, fence: str) -> Value:
        return self.define(f"hal.tensor.alias wait({fence}) => {self._shaped(value)} to {typed([storage])}", value.type)

    def export(self, value: Value, abi_type: str) -> Value:
        if abi_type == VIEW:
            return self.define(f"hal.tensor.export {self._shaped(value)} -> {VIEW}", VIEW)
        return self.define(f"tensor.extract {value.name}[] : {value.type}", abi_type) if value.is_tensor else value

    def check(self, status: Value, messages: Sequence[str]) -> None:
        code = self.define(f"tensor.extract {status.name}[] : {status.type}", "i32")
        for number, message in enumerate(messages, start=1):
            failure = self.define(f"arith.constant {number} : i32", "i32")
            passed = self.define(f"arith.cmpi ne, {code.name}, {failure.name} : i32", "i1")
            self.emit(f"cf.assert {passed.name}, {quote(VALUE_CHECK + message + END_OF_CHECK)}")

    def dynamic_sizes(self, value: Value) -> list[Value]:
        axes = [axis for axis, size in enumerate(value.type.removeprefix("tensor<").split("x")) if size == "?"]
        return [self.define(f"tensor.dim {value.name}, {self.index(axis)} : {value.type}", "index") for axis in axes]

    def _shaped(self, value: Value) -> str:
        return typed([value]) + _braced(self.dynamic_sizes(value))

    def convert(self, direction: str, value: Value, result: str) -> Value:
        builtin = value.type if direction == "from" else result
        if builtin.startswith("tensor"):
            return self.define(f"torch_c.{direction}_builtin_tensor {typed([value])} -> {result}", result)
        return self.define(f"torch_c.{direction}_{builtin} {value.name}", result)


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Iterable[Value]) -> str:
    return ", ".join(value.type for value in values)


def typed(values: Sequence[Value]) -> str:
    return f"{_names(values)} : {types(values)}" if values else ""


def parameters(values: Iterable[Value]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def _braced(values: Sequence[Value]) -> str:
    return f"{{{_names(values)}}}" if values else ""
