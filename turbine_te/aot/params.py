"""Reading and writing IREE parameter archives, in the form that iree-turbine also uses."""

import os
from collections.abc import Iterator
from pathlib import Path

import iree.runtime as rt
import torch
from torch import nn

from turbine_te.dynamo.model_state import members
from turbine_te.dynamo.traits import ExternalTensorTrait
from turbine_te.errors import ArtifactError, UsageError
from turbine_te.runtime import arrays
from turbine_te.runtime.files import replacing
from turbine_te.runtime.parameters import add_array, describe_entry, entry_bytes, save_index


def externalize_module_parameters(module: nn.Module, *, external_scope: str = "", prefix: str = "") -> None:
    """Marks each parameter and persistent buffer as external, under its name in `state_dict`."""
    for name, tensor in _persistent(module, prefix):
        ExternalTensorTrait(external_scope, name).set(tensor)


def save_module_parameters(file_path: str | os.PathLike[str], module: nn.Module, *, prefix: str = "") -> None:
    builder = ParameterArchiveBuilder()
    builder.add_module(module, prefix=prefix)
    builder.save(file_path)


class ParameterArchiveBuilder:
    """It refers to what is added, without a copy, until it is saved."""

    def __init__(self) -> None:
        self.index = rt.ParameterIndex()
        self._keys: set[str] = set()

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_meta:
            raise UsageError(f"'{name}' is on the meta device, so it has no value to save")
        add_array(self.index, self._new(name), arrays.from_torch(tensor))

    def add_module(self, module: nn.Module, *, prefix: str = "") -> None:
        for name, tensor in _persistent(module, prefix):
            self.add_tensor(name, tensor)

    def add_blob(self, key: str, blob: bytes) -> None:
        self.index.add_buffer(self._new(key), blob)

    def save(self, file_path: str | os.PathLike[str]) -> None:
        """Adds `.irpa` to a name that does not end so."""
        path = os.fspath(file_path).removesuffix(".irpa") + ".irpa"
        with replacing(Path(path)) as scratch:
            save_index(self.index, scratch)

    def _new(self, key: str) -> str:
        if key in self._keys:
            raise UsageError(f"the archive already has '{key}'", remedy="give each module its own prefix")
        self._keys.add(key)
        return key


class ParameterArchiveEntry:
    def __init__(self, raw: rt.ParameterIndexEntry) -> None:
        self.raw, self.key = raw, raw.key

    def as_flat_tensor(self) -> torch.Tensor:
        """A copy of its bytes."""
        return torch.from_numpy(entry_bytes(self.raw))

    def as_tensor(self) -> torch.Tensor:
        try:
            entry = describe_entry(self.raw)
            if entry.dtype is None or entry.shape is None:
                raise ValueError("it has no metadata that gives a type and a shape")
            content = entry_bytes(self.raw).view(arrays.numpy_dtype(entry.dtype)).reshape(entry.shape)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ArtifactError(f"'{self.key}' cannot be read as a tensor: {error}") from error
        return arrays.to_torch(content, entry.dtype)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"ParameterArchiveEntry({self.key!r})"


class ParameterArchive:
    """The entries of one or more files."""

    def __init__(
        self,
        file_path: str | os.PathLike[str] | None = None,
        *,
        mmap: bool = True,
        readable: bool = True,
        writable: bool = False,
    ) -> None:
        self.index = rt.ParameterIndex()
        if file_path is not None:
            self.load(file_path, mmap=mmap, readable=readable, writable=writable)

    def load(
        self, file_path: str | os.PathLike[str], *, mmap: bool = True, readable: bool = True, writable: bool = False
    ) -> None:
        try:
            self.index.load(os.fspath(file_path), mmap=mmap, readable=readable, writable=writable)
        except (ValueError, RuntimeError, LookupError) as error:
            raise ArtifactError(f"'{file_path}' cannot be read as a parameter file: {error}") from error

    def items(self) -> list[tuple[str, ParameterArchiveEntry]]:
        return [(key, ParameterArchiveEntry(entry)) for key, entry in self.index.items()]


def _persistent(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor, persistent in members(module):
        if persistent:
            yield f"{prefix}.{name}" if prefix else name, tensor
