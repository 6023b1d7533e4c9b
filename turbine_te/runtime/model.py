"""`load`, and the callable that it returns."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from turbine_te.errors import ArtifactError, InputError, UsageError
from turbine_te.runtime import arrays, machine, structure
from turbine_te.runtime.files import finish_replacing
from turbine_te.runtime.inputs import check_mutable, inputs_of
from turbine_te.runtime.iree_session import MAX_THREADS, IreeSession
from turbine_te.runtime.manifest import EntryPoint, Manifest, Variant
from turbine_te.runtime.parameters import Params
from turbine_te.runtime.session import Session, SizeError

if TYPE_CHECKING:
    from turbine_te.runtime.onnx_session import OnnxSession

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
    if isinstance(params, Mapping):
        files: Params | None = {scope: Path(file) for scope, file in params.items()}
    else:
        files = None if params is None else Path(params)
    return LoadedModel(_engine(Path(path))(Path(path), files, threads), threads)


def read_manifest(path: _File) -> Manifest:
    """Runs none of the artifact's code, and needs neither its parameters nor a machine that suits it."""
    return _engine(Path(path)).read_manifest(Path(path))


def _engine(path: Path) -> "type[IreeSession | OnnxSession]":
    finish_replacing(path)
    if path.suffix.lower() != ".onnx":
        return IreeSession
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
        self._session, self._arguments = session, entry.arguments
        self._general, *special = entry.variants
        on_gpu = session.manifest.gpu is not None
        self._inputs = inputs_of(self._general, on_gpu=on_gpu)
        self._special = [(variant, inputs_of(variant, on_gpu=on_gpu)) for variant in reversed(special)]
        self._takes_tensors = any(spec.shape is not None for spec in self._general.inputs)
        self.__signature__ = structure.python_signature(entry.arguments)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = structure.flatten_call(self._arguments, args, kwargs)
        values = [each.checked(given[each.name]) for each in self._inputs]
        use_torch = any(map(arrays.is_torch_tensor, given.values())) if self._takes_tensors else "torch" in sys.modules
        variant, results = self._run(values)
        if use_torch:
            for place, each in enumerate(results):
                if type(each) is np.ndarray:
                    results[place] = arrays.to_torch(each, variant.outputs[place].dtype)
        return structure.unflatten(variant.result, iter(results), with_classes=use_torch)

    def by_name(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and returns NumPy arrays and numbers under the manifest's names, without their nesting."""
        variant, results = self._run([each.checked(given[each.name]) for each in self._inputs])
        return {spec.name: result for spec, result in zip(variant.outputs, results, strict=True)}

    def _run(self, values: Sequence[Any]) -> tuple[Variant, list[Any]]:
        # Each variant checks its own sizes, and a special one is there because the general one refuses them.
        candidates = [
            variant
            for variant, inputs in self._special
            if all(each.fits(value) for each, value in zip(inputs, values, strict=True))
        ]
        for variant in (*candidates, self._general):
            check_mutable(variant, values)
            try:
                return variant, self._session.call(variant, values)
            except SizeError as error:
                refusal = str(error)  # the error itself would tie this frame, and the model, into a cycle
        pairs = zip(self._general.inputs, values, strict=True)
        got = ", ".join(
            f"'{spec.name}' = {value}" if spec.shape is None else f"'{spec.name}' of shape {list(value.shape)}"
            for spec, value in pairs
        )
        raise InputError(f"{refusal}; got {got}")
