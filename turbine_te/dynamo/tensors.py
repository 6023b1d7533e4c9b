"""The table of a program's weights, state and constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from turbine_te.dynamo.traits import ExternalTensorTrait
from turbine_te.errors import ExportError
from turbine_te.runtime.manifest import PARAMETER_SCOPE

# With external parameters only tensors up to this size are copied, so that export needs little memory.
_ALWAYS_COPIED_BYTES = 256 * 1024


class Member(NamedTuple):
    """A model's parameter or buffer."""

    name: str
    value: torch.Tensor
    persistent: bool  # it is in the model's state_dict


@dataclass(frozen=True)
class StoredTensor:
    names: tuple[str, ...]  # tied tensors have several; a parameter file is written with the first
    value: torch.Tensor
    persistent: bool
    scope: str | None = None  # of the parameter file that holds it, if it is external
    symbol: str | None = None  # its name in MLIR, where that is not made from its key
    declared: bool = False  # it is a global of a CompiledModule
    writable: bool = True
    mutable: bool = False  # some function does write to it
    fingerprint: tuple[int, int] | None = None  # set while `value` is still the model's own memory

    def content(self) -> torch.Tensor:
        if self.fingerprint is not None and _fingerprint(self.value) != self.fingerprint:
            raise ExportError(
                f"'{self.names[0]}' was changed after the export, which refers to it without a copy",
                remedy="export again, or compile before changing the model",
            )
        return self.value.cpu().contiguous()


class TensorTable(Mapping[str, StoredTensor]):
    def __init__(self, *, external: bool) -> None:
        self.external = external  # persistent tensors are read from a parameter file
        self._tensors: dict[str, StoredTensor] = {}
        self._names: set[str] = set()
        self._keys: dict[Hashable, str] = {}  # by memory, and by scope and external name

    def __getitem__(self, key: str) -> StoredTensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __copy__(self) -> TensorTable:
        table = TensorTable(external=self.external)
        table._tensors = dict(self._tensors)
        return table

    def is_external(self, key: str) -> bool:
        return self[key].scope is not None

    def has_name(self, name: str) -> bool:
        return name in self._names

    def key_of(self, value: torch.Tensor) -> str | None:
        """Tensors over the same memory share one entry."""
        return self._keys.get(_identity(value))

    def add(self, name: str, tensor: StoredTensor) -> str:
        """Enters a tensor that is not there yet, under `name` if that is free, and returns its key."""
        if tensor.value.layout != torch.strided or tensor.value.is_quantized:
            raise ExportError(f"'{name}' is a sparse or quantized tensor", remedy="store it as a dense tensor")
        key = f"{name}#{len(self)}" if name in self else name
        if tensor.scope and self._keys.setdefault((tensor.scope, tensor.names[0]), key) != key:
            raise ExportError(
                f"two different tensors are both the external parameter '{tensor.names[0]}' of scope '{tensor.scope}'",
                remedy="give one of them another name, prefix or scope",
            )
        self._keys[_identity(tensor.value)], self._tensors[key] = key, tensor
        self._names.update(tensor.names)
        return key

    def add_model(self, members: Iterable[Member], qualifier: str, *, traits: bool = True) -> dict[str, str]:
        """Returns each member's key. If another model has taken a name, the new ones all start with `qualifier`."""
        members, tied = list(members), dict[Hashable, list[Member]]()
        for member in members:
            if self.key_of(member.value) is None:
                tied.setdefault(_identity(member.value), []).append(member)
        prefix, new = "", [member.name for group in tied.values() for member in group]
        while any(self.has_name(prefix + name) for name in new):
            prefix = f"{qualifier}.{prefix}"
        for group in tied.values():
            group.sort(key=lambda member: not member.persistent)
            names, (_, value, persistent) = tuple(prefix + member.name for member in group), group[0]
            tensor = StoredTensor(names, value, persistent, PARAMETER_SCOPE if self.external and persistent else None)
            self.add(names[0], _with_trait(tensor) if traits or value.is_meta else tensor)
        return {member.name: self._keys[_identity(member.value)] for member in members}

    def change(self, key: str, **fields: object) -> None:
        self._tensors[key] = replace(self[key], **fields)  # type: ignore[arg-type]
        self._keys[_identity(self[key].value)] = key

    def add_constant(self, name: str, value: torch.Tensor) -> str:
        """Enters a tensor that is neither a parameter nor a buffer. Equal ones share an entry."""
        if key := self.key_of(value):
            return key
        if ExternalTensorTrait.get(value):
            return self.add(name, _with_trait(StoredTensor((), value, persistent=False)))
        for key, known in self._tensors.items():
            if not known.names and same_bits(known.value, value):
                return key
        key = f"{name}#{len(self._tensors)}"
        self._tensors[key] = StoredTensor((), value, persistent=False)
        return key

    def put(self, key: str, value: torch.Tensor) -> None:
        """Enters a tensor that a back end computed."""
        self._tensors[key] = StoredTensor((), value, persistent=False)

    def freeze(self, read: set[str], mutated: set[str]) -> None:
        """Keeps what the program needs, at today's values, whatever then happens to the model."""
        self._refuse_overlaps(read, mutated)
        kept = {}
        for key, tensor in self._tensors.items():
            value = tensor.value.detach()
            if key in mutated and not tensor.writable:
                raise ExportError(f"the global '{key}' is written to, but is immutable", remedy="pass mutable=True")
            if key not in read and not self.is_external(key) and (value.is_meta or not tensor.declared):
                continue
            if value.is_meta and not self.is_external(key):
                raise _no_value(key, tensor)
            borrowed = self.is_external(key) and key not in mutated and value.nbytes > _ALWAYS_COPIED_BYTES
            if borrowed or value.is_meta:
                fingerprint = None if value.is_meta else _fingerprint(value)
                kept[key] = replace(tensor, value=value, mutable=key in mutated, fingerprint=fingerprint)
            else:
                value = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
                kept[key] = replace(tensor, value=value, mutable=key in mutated)
        self._tensors = kept

    def _refuse_overlaps(self, read: set[str], mutated: set[str]) -> None:
        spans = {key: span for key in read if (span := _span(self[key].value))}
        for key in mutated & spans.keys():
            for other, span in spans.items():
                if other != key and span.start < spans[key].stop and spans[key].start < span.stop:
                    raise ExportError(
                        f"the model writes to '{key}', which shares memory with '{other}'",
                        remedy="keep one buffer, and take the view inside forward",
                    )


def _with_trait(tensor: StoredTensor) -> StoredTensor:
    if (trait := ExternalTensorTrait.get(tensor.value)) is None:
        return tensor
    name = trait.external_name
    return replace(tensor, names=(name,), scope=trait.external_scope or PARAMETER_SCOPE, symbol=f"__auto.{name}")


def _no_value(key: str, tensor: StoredTensor) -> ExportError:
    if tensor.persistent:
        return ExportError(f"'{key}' is on the meta device, so it has no value", remedy="pass external_params=True")
    return ExportError(
        f"'{key.partition('#')[0]}' is on the meta device, and is not in state_dict for a file to supply",
        remedy="give it its real value on the CPU before the export, or make it a persistent buffer",
    )


def _fingerprint(value: torch.Tensor) -> tuple[int, int]:
    """torch counts most writes, but not those through `.data`, which a sum of the bits shows."""
    content = value.contiguous().reshape(-1).view(torch.uint8)
    aligned = content[-content.storage_offset() % 8 :]
    return 0 if value.is_inference() else value._version, int(aligned[: len(aligned) // 8 * 8].view(torch.int64).sum())


def _span(value: torch.Tensor) -> range | None:
    if value.is_meta or value.layout != torch.strided or not value.numel():
        return None
    last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return range(value.data_ptr(), value.data_ptr() + (last + 1) * value.itemsize)


def _identity(value: torch.Tensor) -> Hashable:
    return (span, value.device, value.dtype, value.shape, value.stride()) if (span := _span(value)) else id(value)


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    if (left.dtype, left.shape, left.device) != (right.dtype, right.shape, right.device) or left.is_meta:
        return False
    return torch.equal(*(side.contiguous().reshape(-1).view(torch.uint8) for side in (left, right)))
