"""`load`, and the callable that it returns."""

import numbers
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from turbine_te.errors import ArtifactError, InputError, UsageError
from turbine_te.runtime import arrays, machine, structure
from turbine_te.runtime.iree_session import MAX_THREADS, IreeSession
from turbine_te.runtime.manifest import EntryPoint, Manifest, ValueSpec, Variant
from turbine_te.runtime.parameters import Params
from turbine_te.runtime.session import NUMBERS, Session, SizeError

_File = str | os.PathLike[str]


def load(path: _File, params: _File | Mapping[str, _File] | None = None, threads: int | None = None) -> "LoadedModel":
    """Loads a compiled module as a callable with the model's own signature.

    Args:
        path: An `.onnx` file, or a `.vmfb` file. That is native code: load only what you would run as a program.
        params: An `.irpa` or `.safetensors` file, for a module with external parameters, or a dict of them by scope.
            By default they come from the file beside it.
        threads: How many cores to use. By default, all that the process is allowed. A GPU module needs none.
    """
    if threads is None:
        threads = min(machine.allowed_cores(), MAX_THREADS)
    if not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise UsageError(f"threads must be an integer from 1 to {MAX_THREADS}, but got {threads!r}")
    engine = _onnx_engine() if Path(path).suffix.lower() == ".onnx" else IreeSession
    if isinstance(params, Mapping):
        files: Params | None = {scope: Path(file) for scope, file in params.items()}
    else:
        files = None if params is None else Path(params)
    return LoadedModel(engine(Path(path), files, threads), threads)


def _onnx_engine() -> Callable[[Path, Params | None, int], Session]:
    try:
        from turbine_te.runtime.onnx_session import OnnxSession
    except ModuleNotFoundError as error:
        raise UsageError(f"running an ONNX file needs {error.name}", remedy="install turbine-te[onnx]") from error
    return OnnxSession


class LoadedModel:
    """Calling it runs the first entry point; each entry point is also an attribute and an item.

    State carries over from call to call. Calls from several threads take turns.
    """

    def __init__(self, session: Session, threads: int) -> None:
        self._session = session
        self.manifest: Manifest = session.manifest
        self.threads = threads
        if not self.manifest.entry_points:
            raise ArtifactError("the module has no public function")
        self._entry_points = {entry.name: _Caller(session, entry) for entry in self.manifest.entry_points}
        self._first = next(iter(self._entry_points.values()))
        self.__signature__ = self._first.__signature__
        if "reset" in self._entry_points:
            vars(self)["reset"] = self._entry_points["reset"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._first(*args, **kwargs)

    def __getattr__(self, name: str) -> "_Caller":
        entry_points: dict[str, _Caller] = vars(self).get("_entry_points", {})
        if name not in entry_points:
            raise AttributeError(f"the module has no entry point '{name}'; it has {', '.join(entry_points)}")
        return entry_points[name]

    def __getitem__(self, name: str) -> "_Caller":
        return self._entry_points[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._entry_points]

    def reset(self) -> None:
        """Restores the state that the model had when it was loaded. An entry point of this name hides it."""
        self._session.reset()


@contextmanager
def preserved(model: LoadedModel) -> Iterator[None]:
    """Undoes what the calls inside do to the model's state."""
    has_state = any(tensor.mutable for tensor in model.manifest.tensors)
    saved = model._session.save_state() if has_state else None
    try:
        yield
    finally:
        if has_state:
            model._session.restore_state(saved)


class _Caller:
    def __init__(self, session: Session, entry: EntryPoint) -> None:
        self._session, self._entry = session, entry
        self._takes_tensors = any(spec.shape is not None for spec in entry.variants[0].inputs)
        self.__signature__ = structure.python_signature(entry.arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        general = self._entry.variants[0]
        given = structure.flatten_call(self._entry.arguments, args, kwargs)
        values = [_checked(spec, given[spec.name], self._session.manifest.gpu) for spec in general.inputs]
        use_torch = any(map(arrays.is_torch_tensor, given.values())) if self._takes_tensors else "torch" in sys.modules
        variant, results = self._run(values)
        if use_torch:
            pairs = zip(variant.outputs, results, strict=True)
            results = [
                arrays.to_torch(each, spec.dtype) if isinstance(each, np.ndarray) else each for spec, each in pairs
            ]
        return structure.unflatten(variant.result, iter(results), with_classes=use_torch)

    def _run(self, values: Sequence[Any]) -> tuple[Variant, list[Any]]:
        general, *special = self._entry.variants
        # A special variant is there because the general one refuses its sizes.
        candidates = [variant for variant in special if all(map(_fits, variant.inputs, values))]
        for variant in (*reversed(candidates), general):
            _check_mutable(variant, values)
            try:
                return variant, self._session.call(variant, values)
            except SizeError as error:
                refusal = error
        pairs = zip(general.inputs, values, strict=True)
        got = ", ".join(
            f"'{spec.name}' = {value}" if spec.shape is None else f"'{spec.name}' of shape {list(value.shape)}"
            for spec, value in pairs
        )
        raise InputError(f"{refusal}; got {got}")


def _checked(spec: ValueSpec, value: Any, gpu: str | None) -> Any:
    """An argument as an array, a CUDA tensor or a number, once its type, rank and fixed sizes are as exported."""
    if spec.shape is None:
        return _checked_number(spec, value)
    if arrays.is_torch_tensor(value):
        is_placed = value.is_cpu or (gpu and value.is_cuda)
        if not is_placed or value.is_nested or arrays.dtype_name(value.layout) != "strided":
            place = "CPU or CUDA" if gpu else "CPU"
            raise InputError(f"argument '{spec.name}' must be a dense {place} tensor, but got a {value.type()}")
        value = arrays.from_torch(value) if value.is_cpu else value
    elif isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value)
    else:
        shown = "None" if value is None else f"a {type(value).__name__}"
        raise InputError(f"argument '{spec.name}' must be a torch tensor or a NumPy array, but got {shown}")
    dtype = value.dtype if isinstance(value, np.ndarray) else arrays.dtype_name(value.dtype)
    if dtype != (arrays.numpy_dtype(spec.dtype) if isinstance(value, np.ndarray) else spec.dtype):
        raise InputError(f"argument '{spec.name}' must have dtype {spec.dtype}, but got {dtype}")
    if not _fits(spec, value):
        shape = f"[{', '.join(map(str, spec.shape))}]"
        expected = f"shape {shape}" if value.ndim == len(spec.shape) else f"rank {len(spec.shape)}, with shape {shape}"
        raise InputError(f"argument '{spec.name}' must have {expected}, but got shape {list(value.shape)}")
    return value


def _checked_number(spec: ValueSpec, value: Any) -> Any:
    kind = NUMBERS[spec.dtype]
    if kind is int:
        limits = np.iinfo(spec.dtype)
        fits = isinstance(value, numbers.Integral) and limits.min <= int(value) <= limits.max
        wanted = f"a {limits.bits}-bit integer"
    else:
        fits, wanted = isinstance(value, numbers.Real if kind is float else bool | np.bool), f"a {kind.__name__}"
    if not fits:
        raise InputError(f"argument '{spec.name}' must be {wanted}, but got {value!r}")
    return kind(value)


def _fits(spec: ValueSpec, value: Any) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape, value.shape, strict=False)
    return value.ndim == len(spec.shape) and all(size == wanted or type(wanted) is str for wanted, size in sizes)


def _check_mutable(variant: Variant, values: Sequence[Any]) -> None:
    for index in variant.mutated_inputs:
        array, name = arrays.footprint(values[index]), variant.inputs[index].name
        repeats = any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True))
        if not array.flags.writeable or (repeats and array.size):
            raise InputError(f"the model writes to argument '{name}', which is read-only or broadcast")
        for other, value in enumerate(values):
            if other != index and np.shares_memory(array, arrays.footprint(value)):
                raise InputError(
                    f"the model writes to argument '{name}', which shares memory with '{variant.inputs[other].name}'",
                    remedy="pass a copy of one of them",
                )
