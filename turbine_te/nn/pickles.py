"""Reads pickles and torch's archives as plain data. No class or function that they name is ever imported or called."""

import io
import pickle
import pickletools
import re
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_BYTES = 64 * 1024 * 1024  # a history of 1,024 steps takes 20 KiB for each product
MAX_ITEMS, MAX_NESTING = 100_000, 32
_ALLOWED = re.compile(
    r"transformer_engine(\.\w+)+|torch\.\w+Storage|torch\.storage\._load_from_bytes|torch\._utils\._rebuild_tensor_v2"
)
_STORAGE_TYPES = {"FloatStorage": torch.float32, "DoubleStorage": torch.float64}
_STORAGE_TYPES |= {"HalfStorage": torch.float16, "BFloat16Storage": torch.bfloat16}
_UNREAD = ("EXT", "POP", "DUP", "PERSID", "INST", "OBJ", "NEXT_BUFFER", "READONLY_BUFFER")
_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}  # these add to their first operand


class Called:
    """Stands for the result of a call. Its class has the callee's name, and its attributes are its state."""

    values: tuple[Any, ...]

    def __new__(cls, *values: Any) -> "Called":
        instance = super().__new__(cls)
        instance.values = values
        return instance


class _Storage(NamedTuple):
    kind: Any
    key: Any
    contents: Mapping[str, bytes]


class _Extent(NamedTuple):
    depth: int
    items: int  # a shared value counts each time, and a long one for each KiB


def read_pickle(file: io.BytesIO, storages: Mapping[str, bytes] | None = None) -> Any:
    start = file.tell()
    _check_limits(file)
    file.seek(start)
    return _Unpickler(file, {} if storages is None else storages).load()


def read_archive(content: bytes) -> Any:
    """What `torch.save` writes."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        if any(each.compress_type for each in members) or sum(each.compress_size for each in members) > len(content):
            raise ValueError("the archive is compressed, which torch never does")
        files = {each.filename.partition("/")[2].removeprefix("data/"): archive.read(each) for each in members}
    return read_pickle(io.BytesIO(files["data.pkl"]), files)


def as_tensor(value: Any) -> Tensor:
    """The floating-point tensor that a part of a pickle stands for."""
    storage, offset, size, stride, *_ = _values(value, "_rebuild_tensor_v2")
    if not isinstance(storage, _Storage):
        storage = _read_storage(*_values(storage, "_load_from_bytes"))
    if (dtype := _STORAGE_TYPES.get(storage.kind.__name__)) is None:
        raise ValueError("expected a floating-point tensor")
    flat = torch.frombuffer(bytearray(storage.contents[storage.key]), dtype=dtype)
    if (tensor := flat.as_strided(size, stride, offset)).numel() > flat.numel():
        raise ValueError("a tensor is larger than its storage")
    return tensor


def _values(value: Any, callee: str) -> tuple[Any, ...]:
    if not isinstance(value, Called) or type(value).__name__ != callee:
        raise ValueError(f"expected a tensor, but got a {type(value).__name__}")
    return value.values


def _read_storage(content: bytes) -> _Storage:
    """torch's older format: three pickles of versions, the storage, its key, and its data after an 8-byte count."""
    file, contents = io.BytesIO(content), dict[str, bytes]()
    storage = [read_pickle(file, contents) for _ in range(5)][3]
    if not isinstance(storage, _Storage):
        raise ValueError("a tensor has no storage")
    contents[storage.key] = file.read()[8:]
    return storage


class _Unpickler(pickle._Unpickler):  # the one in C makes room for whatever index a memo names
    def __init__(self, file: io.BytesIO, storages: Mapping[str, bytes]) -> None:
        super().__init__(file)
        self._storages, self._classes = storages, dict[str, type]()

    def find_class(self, module: str, name: str) -> Any:
        """Stand-ins are made anew for each pickle, which can alter them."""
        full_name = f"{module}.{name}"
        if full_name == "collections.OrderedDict":
            return lambda: OrderedDict()
        if full_name == "builtins.getattr":  # some versions of Python name an enum's member this way
            return lambda _, member: member
        if len(full_name) > 200 or not _ALLOWED.fullmatch(full_name):
            raise pickle.UnpicklingError(f"it refers to {full_name[:200]}, which is not loaded")
        if name not in self._classes:
            self._classes[name] = type(name, (Called,), {})
        return self._classes[name]

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(pid[1], pid[2], self._storages)


def _check_limits(file: io.BytesIO) -> None:
    """Follows the pickle's stack without building anything: a few bytes can spell a tuple that takes years to hash."""
    stack: list[_Extent] = []
    marks, memo, total = list[int](), dict[Any, _Extent](), 0
    for opcode, argument, _ in pickletools.genops(file):
        name, weight = opcode.name, 1 + sys.getsizeof(argument) // 1024
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
            weight = stack[-1].items
        elif name.startswith(_UNREAD):
            raise ValueError(f"it uses the opcode {name}, which is not read")
        else:
            taken = opcode.stack_before
            is_marked = pickletools.markobject in taken
            first = marks.pop() - taken.index(pickletools.markobject) if is_marked else len(stack) - len(taken)
            operands, stack[first:] = stack[first:], []
            own = operands.pop(0) if name in _FILLS else _Extent(0, weight)
            depth = max([own.depth, *(each.depth + 1 for each in operands)])
            if depth > MAX_NESTING:
                raise ValueError(f"it is nested more than {MAX_NESTING} deep")
            stack += [_Extent(depth, own.items + sum(each.items for each in operands))] * len(opcode.stack_after)
        if (total := total + weight) > MAX_ITEMS:
            raise ValueError(f"it has more than {MAX_ITEMS} items")
