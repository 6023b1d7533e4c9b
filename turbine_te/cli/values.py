"""Reads and writes the arrays and numbers of a call, as `.npy` and `.npz` files. Nothing is unpickled."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from turbine_te.errors import InputError, UsageError
from turbine_te.runtime.arrays import Array, numpy_dtype
from turbine_te.runtime.files import replacing

_SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK")


@dataclass
class Given:
    positional: list[Any] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def read(items: Sequence[str]) -> "Given":
        given = Given()
        for item in items:
            name, _, text = item.partition("=") if "=" in item and not Path(item).exists() else ("", "", item)
            values = {"": number} if (number := _number(text)) is not None else _read_file(Path(text).expanduser())
            if name and len(values) != 1:
                raise InputError(f"'{text}' holds {len(values)} arrays, so it cannot be the input '{name}'")
            for key, value in values.items():
                if not name and re.fullmatch(r"(arr_\d+)?", key):  # as np.savez calls those without a name
                    given.positional.append(value)
                elif given.named.setdefault(name or key, value) is not value:
                    raise InputError(f"the input '{name or key}' is given twice")
        return given

    def bound_to(self, names: Sequence[str]) -> dict[str, Any]:
        """The values without a name take, in order, the names that are left."""
        takes = f"the model takes {', '.join(names) or 'no input'}"
        if unknown := [name for name in self.named if name not in names]:
            raise InputError(f"there is no input '{unknown[0]}'; {takes}")
        left = [name for name in names if name not in self.named]
        if len(self.positional) > len(left):
            raise InputError(f"got {len(self.positional) + len(self.named)} inputs, but {takes}")
        return self.named | dict(zip(left, self.positional, strict=False))


def converted(name: str, value: Any, dtype_name: str, *, may_round: bool) -> Array:
    """As an array of that type, if that changes no value."""
    array, dtype = np.asarray(value), numpy_dtype(dtype_name)
    if array.dtype == dtype or (array.dtype == np.dtype(f"V{dtype.itemsize}") and _is_extension(dtype)):
        return array.view(dtype)  # np.save keeps only the width of bfloat16 and FP8
    if array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            is_same = (result == array) & (result.astype(array.dtype) == array) | np.isnan(result) & np.isnan(array)
        is_rounding = dtype.kind not in "biu" and np.array_equal(np.isfinite(result), np.isfinite(array))
        if is_same.all() or (is_rounding and may_round):
            return result
        raise InputError(
            f"the input '{name}' must be {dtype_name}, which cannot hold its {array.dtype} value "
            f"{array[~is_same][0] if is_rounding else _unfit(array, result, is_same)}",
            remedy="pass --round" if is_rounding else None,
        )
    raise InputError(f"the input '{name}' must be {dtype_name}, but is {array.dtype}")


def check_output_name(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise UsageError(f"the output '{path}' must be an .npy or an .npz file")
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise UsageError(f"an .npy file holds one array, and the results are {list(names)}", remedy="use .npz")


def write(path: Path, values: Mapping[str, Any]) -> None:
    """The format has no names for bfloat16 and FP8, so they are widened, which is exact."""
    arrays = {name: np.asarray(value) for name, value in values.items()}
    arrays = {name: each.astype(np.float32) if _is_extension(each.dtype) else each for name, each in arrays.items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names for its own arguments
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)


def _unfit(array: Array, result: Array, is_same: Array) -> Any:
    overflows = np.isfinite(array) != np.isfinite(result)
    return array[overflows if overflows.any() else ~is_same][0]


def _is_extension(dtype: np.dtype[Any]) -> bool:
    return hasattr(ml_dtypes, dtype.name)


def _number(text: str) -> Any:
    for parse in (int, float, lambda word: ("false", "true").index(word.lower()) == 1):
        try:
            return parse(text)
        except ValueError:
            pass
    return None


def _read_file(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.peek().startswith(_SIGNATURES):
                raise ValueError("it is not an .npy or an .npz file")
            content = np.load(file, allow_pickle=False)
            arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
        if others := [name for name, each in arrays.items() if not isinstance(each, np.ndarray)]:
            raise ValueError(f"it is an archive of other files than arrays, such as '{others[0]}'")
    except Exception as error:  # from the file system, zipfile, zlib, or the parser of the header
        reason = getattr(error, "strerror", None) or error
        reason = "it holds pickled Python objects, which are never loaded" if "allow_pickle" in str(error) else reason
        raise InputError(f"cannot read '{path}': {reason}") from error
    return arrays
