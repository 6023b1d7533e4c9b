"""A small typed builder of MLIR scalar and vector code.

Python numbers stand for constants and fold as they do in Python, so one generator serves static and dynamic sizes.
`for i in b.range(...)` and `for _ in b.when(...)` run their body once, to record it.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, Union

from turbine_te.kernels.cpu.isa import Isa

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
# Generators unroll what gains from it; LLVM's own unrolling only spills registers and slows the compilation.
_KEEP_ROLLED = "{loop_annotation = #llvm.loop_annotation<unroll = <disable = true>, vectorize = <disable = true>>}"


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int = 0  # 0 is a scalar

    def __str__(self) -> str:
        return f"vector<{self.lanes}x{self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return "f" in self.element

    @property
    def bits(self) -> int:
        return _BITS[self.element]


INDEX = Type("index")
Index: TypeAlias = Union[int, "Value"]
Operand: TypeAlias = Union[float, "Value"]


def _arithmetic(integer: str, floating: str = "", *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        operands = (self, self.like(other))
        name = floating if self.type.is_float else integer
        return self.builder.op(f"arith.{name}", operands[::-1] if swap else operands, self.type)

    return apply


def _comparison(integer: str, floating: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        name = f"cmpf {floating}" if self.type.is_float else f"cmpi {integer}"
        text = f"arith.{name}, {self}, {self.like(other)} : {self.type}"
        return self.builder.define(text, Type("i1", self.type.lanes))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. Integers are signed, and a comparison with NaN is false."""

    builder: Builder
    name: str
    type: Type

    __add__ = __radd__ = _arithmetic("addi", "addf")
    __mul__ = __rmul__ = _arithmetic("muli", "mulf")
    __sub__ = _arithmetic("subi", "subf")
    __rsub__ = _arithmetic("subi", "subf", swap=True)
    __truediv__ = _arithmetic("", "divf")
    __rtruediv__ = _arithmetic("", "divf", swap=True)
    __floordiv__ = _arithmetic("divui")
    __rfloordiv__ = _arithmetic("divui", swap=True)
    __mod__ = _arithmetic("remui")
    __and__ = _arithmetic("andi")
    __or__ = _arithmetic("ori")
    __lshift__ = _arithmetic("shli")
    __rshift__ = _arithmetic("shrsi")
    shift_in_zeros = _arithmetic("shrui")
    __lt__ = _comparison("slt", "olt")
    __le__ = _comparison("sle", "ole")
    __gt__ = _comparison("sgt", "ogt")
    __ge__ = _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is known only at run time: branch with Builder.when")

    def like(self, other: Operand) -> Value:
        """Brings a number or a scalar to this value's type."""
        if not isinstance(other, Value):
            return self.builder.constant(other, self.type)
        value = other.broadcast(self.type.lanes) if self.type.lanes and not other.type.lanes else other
        if value.type != self.type:
            raise TypeError(f"expected {self.type}, got {other.type}")
        return value

    def at_least(self, bound: Operand) -> Value:
        """The larger of the two. A NaN in `self` is kept and a NaN bound is not, as one x86 instruction does it."""
        return (self < bound).select(self.like(bound), self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).select(self.like(bound), self)

    def select(self, chosen: Value, otherwise: Operand) -> Value:
        return self.builder.op("arith.select", (self, chosen, chosen.like(otherwise)), chosen.type)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        if not self.builder.isa.fused_multiply_add:
            return self * factor + addend
        return self.builder.op("vector.fma", (self, self.like(factor), self.like(addend)), self.type)

    def math(self, name: str) -> Value:
        return self.builder.op(f"math.{name}", (self,), self.type)

    def convert(self, how: str, element: str) -> Value:
        """Applies an `arith` cast, such as `extsi` or `truncf`."""
        return self.builder.op(f"arith.{how}", (self,), Type(element, self.type.lanes))

    def bitcast(self, element: str) -> Value:
        lanes = self.type.lanes * self.type.bits // _BITS[element]
        if element == self.type.element:
            return self
        return self.builder.op("vector.bitcast" if lanes else "arith.bitcast", (self,), Type(element, lanes))

    def broadcast(self, lanes: int) -> Value:
        return self.builder.op("vector.broadcast", (self,), Type(self.type.element, lanes))

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        text = f"vector.shuffle {self}, {other} {list(order)} : {self.type}, {other.type}"
        return self.builder.define(text, Type(self.type.element, len(order)))

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(self, range(first, first + lanes)) for first in range(0, self.type.lanes, lanes)]

    def all(self) -> Value:
        """Whether every lane is true."""
        return self.builder.define(f"vector.reduction <and>, {self} : {self.type} into i1", Type("i1"))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combines the lanes pairwise; every lane of the result holds the total."""
        value, lanes = self, self.type.lanes
        for bit in range(lanes.bit_length() - 1):
            value = combine(value, value.shuffle(value, [lane ^ (1 << bit) for lane in range(lanes)]))
        return value


@dataclass(frozen=True)
class Buffer:
    """Flat memory, addressed in elements. With `count`, an access touches only that many lanes."""

    builder: Builder
    name: str
    memref: str
    element: str

    def load(self, offset: Index, lanes: int = 0, count: Index | None = None) -> Value:
        b, place, result = self.builder, self._at(offset), Type(self.element, lanes)
        if not lanes:
            return b.define(f"memref.load {place} : {self.memref}", result)
        if count is None:
            return b.define(f"vector.load {place} : {self.memref}, {result}", result)
        mask, zero = b.mask(count, lanes), b.constant(0, result)
        types = f"{self.memref}, {mask.type}, {result} into {result}"
        return b.define(f"vector.maskedload {place}, {mask}, {zero} : {types}", result)

    def store(self, offset: Index, value: Value, count: Index | None = None) -> None:
        b, place = self.builder, self._at(offset)
        if not value.type.lanes:
            b.emit(f"memref.store {value}, {place} : {self.memref}")
        elif count is None:
            b.emit(f"vector.store {value}, {place} : {self.memref}, {value.type}")
        else:
            mask = b.mask(count, value.type.lanes)
            b.emit(f"vector.maskedstore {place}, {mask}, {value} : {self.memref}, {mask.type}, {value.type}")

    def prefetch(self, offset: Index, level: int = 1, *, write: bool = False) -> None:
        """Asks for a line in the cache of that level. An offset past the end is harmless."""
        kind = f"{'write' if write else 'read'}, locality<{4 - level}>, data"
        self.builder.emit(f"memref.prefetch {self._at(offset)}, {kind} : {self.memref}")

    def _at(self, offset: Index) -> str:
        return f"{self.name}[{self.builder.index(offset)}]"


class IndexTable:
    """Indices on the stack. IREE's compiler crashes on memory of their own type."""

    def __init__(self, b: Builder, length: int) -> None:
        self._memory = b.scratch("i64", length)

    def load(self, place: Index) -> Value:
        return self._memory.load(place).convert("index_cast", "index")

    def store(self, place: Index, value: Value) -> None:
        self._memory.store(place, value.convert("index_cast", "i64"))


class Builder:
    """Records the body of one workgroup. Arguments are taken in the order that they are declared."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.floats = Type("f32", isa.lanes)
        self.arguments: list[str] = []
        self._preamble: list[str] = []
        self._lines: list[str] = []
        self._constants: dict[str, Value] = {}
        self._count = 0

    def body(self) -> str:
        return "\n".join(self._preamble + self._lines)

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def define(self, text: str, type: Type) -> Value:
        value = self._fresh(type)
        self.emit(f"{value} = {text}")
        return value

    def op(self, name: str, operands: Sequence[Value], result: Type) -> Value:
        """An operation that is typed by its last operand, and also by its result if that differs."""
        source = operands[-1].type
        types = f"{source}" if source == result else f"{source} to {result}"
        if name == "arith.select":
            types = f"{operands[0].type}, {result}"
        return self.define(f"{name} {_names(operands)} : {types}", result)

    def intrinsic(self, name: str, operands: Sequence[Value], result: Type) -> Value:
        signature = f"({_types(operands)}) -> {result}"
        return self.define(f'llvm.call_intrinsic "{name}"({_names(operands)}) : {signature}', result)

    def constant(self, value: float | Sequence[float], type: Type) -> Value:
        """A scalar, a splat or, from a sequence, a vector."""
        if isinstance(value, Sequence):
            literal = f"[{', '.join(_literal(lane, type) for lane in value)}]"
        else:
            literal = _literal(value, type)
        text = f"arith.constant {f'dense<{literal}>' if type.lanes else literal} : {type}"
        if text not in self._constants:
            self._constants[text] = self._fresh(type)
            self._preamble.append(f"{self._constants[text]} = {text}")
        return self._constants[text]

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(value, INDEX)

    def mask(self, count: Index, lanes: int) -> Value:
        return self.define(f"vector.create_mask {self.index(count)} : {Type('i1', lanes)}", Type("i1", lanes))

    def workgroup(self) -> Value:
        return self.define("stream.dispatch.workgroup.id[1] : index", INDEX)

    def size(self, known: int | None) -> Index:
        """A size: an argument, unless it is known now."""
        if known is not None:
            return known
        value = self._fresh(INDEX)
        self.arguments.append(f"{value}: index")
        return value

    def buffer(self, element: str, length: Index) -> Buffer:
        binding, memory, memref = self._fresh(INDEX), self._fresh(INDEX), f"memref<?x{element}>"
        self.arguments.append(f"{binding}: !stream.binding")
        view = f"{binding}[{self.index(0)}] : !stream.binding -> {memref}{{{self.index(length)}}}"
        self.emit(f"{memory} = stream.binding.subspan {view}")
        return Buffer(self, memory.name, memref, element)

    def scratch(self, element: str, length: int) -> Buffer:
        """Uninitialized memory on the worker's stack."""
        memory, memref = self._fresh(INDEX), f"memref<{length}x{element}>"
        self._preamble.append(f"{memory} = memref.alloca() alignment = 64 : {memref}")
        return Buffer(self, memory.name, memref, element)

    def range(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter, header = self._loop(start, stop, step)
        self.emit(f"{header} {{")
        yield counter
        self.emit(f"}} {_KEEP_ROLLED}")

    def fold(
        self,
        start: Index,
        stop: Index,
        step: Index,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """A loop that carries values in registers: `body` maps the counter and the values to the next values."""
        counter, header = self._loop(start, stop, step)
        carried = [self._fresh(value.type) for value in initial]
        results = [self._fresh(value.type) for value in initial]
        bindings = ", ".join(f"{name} = {value}" for name, value in zip(carried, initial, strict=True))
        self.emit(f"{_names(results)} = {header} iter_args({bindings}) -> ({_types(initial)}) {{")
        self.emit(f"scf.yield {_names(body(counter, carried))} : {_types(initial)}")
        self.emit(f"}} {_KEEP_ROLLED}")
        return results

    def when(self, condition: bool | Value) -> Iterator[None]:
        if isinstance(condition, Value):
            self.emit(f"scf.if {condition} {{")
            yield
            self.emit("}")
        elif condition:
            yield

    def _loop(self, start: Index, stop: Index, step: Index) -> tuple[Value, str]:
        counter = self._fresh(INDEX)
        return counter, f"scf.for {counter} = {self.index(start)} to {self.index(stop)} step {self.index(step)}"

    def _fresh(self, type: Type) -> Value:
        self._count += 1
        return Value(self, f"%v{self._count}", type)


def minimum(left: Index, right: Index) -> Index:
    if isinstance(left, Value):
        return left.at_most(right)
    return right.at_most(left) if isinstance(right, Value) else min(left, right)


def registers(length: int, lanes: int) -> list[tuple[int, int | None]]:
    """Where each register of a row starts, and how many lanes it has if not all."""
    return [(column, length - column if column + lanes > length else None) for column in range(0, length, lanes)]


def _literal(number: float, type: Type) -> str:
    if not type.is_float:
        return str(int(number))
    # Bit patterns spell infinities and NaN too.
    return "0x" + struct.pack({16: ">e", 32: ">f", 64: ">d"}[type.bits], number).hex()


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(str(value.type) for value in values)
