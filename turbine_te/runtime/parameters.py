"""Parameter files: IREE archives (`.irpa`) and `.safetensors`."""

import ctypes
import json
import math
import mmap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import iree.runtime as rt
import numpy as np
import safetensors

from turbine_te.errors import ArtifactError, UsageError
from turbine_te.runtime import kinds
from turbine_te.runtime.arrays import Array, as_bytes, numpy_dtype
from turbine_te.runtime.manifest import Manifest, StoredSpec, archive_path

# An archive knows only byte lengths. Types and shapes go in each entry's metadata, as iree-turbine spells them.
_METADATA_PREFIX = "PYTORCH:"
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_KINDS = {".irpa": kinds.ARCHIVE, ".safetensors": kinds.SAFETENSORS}
_PROBLEMS_SHOWN = 8


Params = Path | Mapping[str, Path]  # one file, or one for each scope


def add_array(index: rt.ParameterIndex, name: str, array: Array, export_id: str | None = None) -> None:
    description = {"type": "Tensor", "dtype": array.dtype.name, "shape": array.shape}
    # Each entry has the id, since one of its own would be a tensor that the model lacks.
    metadata = json.dumps(description | ({"export_id": export_id} if export_id else {}))
    index.add_buffer(name, as_bytes(np.ascontiguousarray(array)), metadata=_METADATA_PREFIX + metadata)


def write_archive(path: Path, tensors: Mapping[str, Array], export_id: str | None = None) -> None:
    index = rt.ParameterIndex()
    for name, array in tensors.items():
        add_array(index, name, array, export_id)
    save_index(index, path)


def save_index(index: rt.ParameterIndex, path: Path) -> None:
    path.touch()
    usual = path.stat().st_mode  # IREE's own would keep other users from reading it
    try:
        index.create_archive_file(str(path))
        path.chmod(usual)
    except (RuntimeError, ValueError, LookupError) as error:
        raise OSError(str(error)) from error


def open_beside(manifest: Manifest, module: Path) -> "list[ParameterFile]":
    """The parameters that were written with the module."""
    needed = [tensor for tensor in manifest.tensors if tensor.external]
    if not needed:
        return []
    # Before exports had ids, any suffix was replaced.
    path = archive_path(module) if manifest.export_id else module.with_suffix(".irpa")
    if not path.exists():
        raise ArtifactError(
            f"'{module}' needs parameters such as '{needed[0].names[0]}', and '{path}' does not exist",
            remedy="put that file beside the module, or pass params= an .irpa or .safetensors file",
        )
    files = open_parameters(manifest, module, path)
    for file in files:
        if file.export_ids != {manifest.export_id}:
            raise ArtifactError(
                f"'{path}' is not from the same export as '{module}'",
                remedy="put the module's own file beside it, or pass this one as params= to run with its weights",
            )
    return files


def open_parameters(manifest: Manifest, module: Path, params: Params) -> "list[ParameterFile]":
    """The file of each scope that the module reads."""
    scopes: dict[str, list[StoredSpec]] = {}
    for tensor in manifest.tensors:
        if tensor.external:
            scopes.setdefault(tensor.scope, []).append(tensor)
    if not scopes:
        raise UsageError(
            f"params= was given, but '{module}' reads no parameter file", remedy="export with external_params=True"
        )
    if isinstance(params, Path):
        names = Counter(tensor.names[0] for needed in scopes.values() for tensor in needed)
        if shared := [name for name, count in names.items() if count > 1]:
            raise UsageError(
                f"'{module}' reads '{shared[0]}' in several scopes, which one file cannot tell apart",
                remedy=f"pass params= a dict with a file for each of {list(scopes)}",
            )
        params = dict.fromkeys(scopes, params)
    if params.keys() != scopes.keys():
        raise UsageError(f"'{module}' reads the scopes {list(scopes)}, but params= has {list(params)}")
    return [ParameterFile(params[scope], needed) for scope, needed in scopes.items()]


@dataclass(frozen=True)
class Entry:
    stored: rt.ParameterIndexEntry
    dtype: str | None = None
    shape: list[int] | None = None
    export_id: str | None = None


class ParameterFile:
    """A mapped file, checked against the tensors that a module needs of one scope."""

    def __init__(self, path: Path, needed: Sequence[StoredSpec]) -> None:
        self.export_ids: set[str | None] = set()
        self._index = rt.ParameterIndex()
        self._found: list[tuple[StoredSpec, rt.ParameterIndexEntry]] = []
        entries = self._read_entries(path)
        problems = []
        for spec in needed:
            found = {name: entries[name] for name in spec.names if name in entries}
            if problem := _mismatch(spec, found):
                problems.append(problem)
            else:
                self._add(spec, (entry := next(iter(found.values()))).stored)
                self.export_ids.add(entry.export_id)
        if problems:
            more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
            lines = [f"the parameter file '{path}' does not fit the module:", *problems[:_PROBLEMS_SHOWN], *more]
            raise ArtifactError("\n  ".join(lines))

    def provider(self) -> rt.ParameterProvider:
        return self._index.create_provider(scope=self._found[0][0].scope)

    def arrays(self) -> dict[str, Array]:
        """A copy of each tensor, by its key."""
        return {
            spec.key: entry_bytes(entry).view(numpy_dtype(spec.dtype)).reshape(spec.shape)
            for spec, entry in self._found
        }

    def release_pages(self) -> None:
        """What a module read at load now lives elsewhere, repacked or aligned. The rest is paged in as it is used."""
        stored = [entry for _, entry in self._found if entry.is_file]
        for entry in stored if hasattr(mmap, "MADV_DONTNEED") else ():
            address = np.asarray(entry.file_view).ctypes.data
            start, length = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(entry.length)
            ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)

    def _add(self, spec: StoredSpec, entry: rt.ParameterIndexEntry) -> None:
        self._found.append((spec, entry))
        if entry.is_splat:
            self._index.add_splat(spec.names[0], np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
            return
        handle, offset = entry.file_storage
        self._index.add_from_file_handle(spec.names[0], handle, entry.length, offset=offset)

    def _read_entries(self, path: Path) -> dict[str, Entry]:
        suffix = path.suffix.lower()
        kinds.require_kind(path, _KINDS.get(suffix, "an .irpa or a .safetensors file"))
        if suffix not in _KINDS:
            raise ArtifactError(f"the parameter file '{path}' must be an .irpa or a .safetensors file")
        self._file_index = index = rt.ParameterIndex()
        try:
            # IREE must own the mapping: its workers would release a Python one without holding the GIL.
            index.load(str(path), format=suffix[1:], mmap=True)
            if suffix == ".irpa":
                return {name: describe_entry(entry) for name, entry in index.items()}
            with safetensors.safe_open(path, "numpy") as file:
                slices = [(name, entry, file.get_slice(name)) for name, entry in index.items()]
                return {
                    name: Entry(entry, _SAFETENSORS_DTYPES.get(view.get_dtype(), view.get_dtype()), view.get_shape())
                    for name, entry, view in slices
                }
        except (ValueError, RuntimeError, LookupError, TypeError, safetensors.SafetensorError) as error:
            raise ArtifactError(f"'{path}' is cut short or damaged, or is not {_KINDS[suffix]}: {error}") from error


def entry_bytes(entry: rt.ParameterIndexEntry) -> Array:
    pattern = np.frombuffer(entry.splat_pattern if entry.is_splat else entry.file_view, np.uint8)
    return np.resize(pattern, entry.length)


def describe_entry(entry: rt.ParameterIndexEntry) -> Entry:
    metadata = entry.metadata.decode(errors="replace")
    if not metadata.startswith(_METADATA_PREFIX):
        return Entry(entry)
    description = json.loads(metadata.removeprefix(_METADATA_PREFIX))
    match description:
        case {"dtype": str(dtype), "shape": list(shape)}:
            return Entry(entry, dtype, shape, str(description.get("export_id", "")) or None)
    raise ValueError(f"'{entry.key}' has no valid type and shape")


def _mismatch(spec: StoredSpec, found: Mapping[str, Entry]) -> str | None:
    expected = f"{spec.dtype} of shape {spec.shape}"
    if not found:
        return f"'{spec.names[0]}' is missing; expected {expected}"
    length = math.prod(spec.shape) * numpy_dtype(spec.dtype).itemsize
    for name, entry in found.items():
        if entry.dtype is not None and (entry.dtype, entry.shape) != (spec.dtype, spec.shape):
            return f"'{name}' is {entry.dtype} of shape {entry.shape}; expected {expected}"
        if entry.stored.length != length:
            return f"'{name}' has {entry.stored.length} bytes; expected {length}, for {expected}"
    contents = [entry_bytes(entry.stored) for entry in found.values()] if len(found) > 1 else []
    if any(not np.array_equal(contents[0], other) for other in contents[1:]):
        return f"{' and '.join(map(repr, found))} differ, but they were one tied tensor at export"
    return None
