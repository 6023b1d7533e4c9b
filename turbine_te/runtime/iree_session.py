"""Runs the functions of a `.vmfb` on the CPU or on a GPU."""

import mmap
import os
import zipfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import iree.runtime as rt

from turbine_te.errors import ArtifactError, TurbineError
from turbine_te.runtime import kinds, machine
from turbine_te.runtime.cuda_device import cuda_device
from turbine_te.runtime.cuda_driver import choose_gpu
from turbine_te.runtime.devices import Device, cpu_device
from turbine_te.runtime.loans import lend_for_life, new_turn_lock, stop_if_exiting
from turbine_te.runtime.manifest import (
    MANIFEST_KEY,
    RESET_FUNCTION,
    RESTORE_FUNCTION,
    SAVE_FUNCTION,
    Manifest,
    Variant,
)
from turbine_te.runtime.manifest_reader import parse_manifest
from turbine_te.runtime.parameters import Params, open_beside, open_parameters
from turbine_te.runtime.session import NUMBERS, explained

MAX_THREADS = 64  # the most workers that one IREE executor has
_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    "float8_e8m0fnu": "FLOAT_8_E8M0_FNU",
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
    **{f"{sign}int{bits}": f"INT_{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_Result = TypeVar("_Result")


class IreeSession:
    def __init__(self, path: Path, params: Params | None, threads: int) -> None:
        instance, module = _instance(), _map_module(path)
        lend_for_life(self, module.stashed_flatbuffer_blob)
        self._reset, self.manifest = module.lookup_function(RESET_FUNCTION), _manifest_of(module, path)
        machine.check_fit(self.manifest)

        self._process = os.getpid()
        self._lock = new_turn_lock()
        self._device = _device(self.manifest, threads, self._process)
        self._parameters = (
            open_beside(self.manifest, path) if params is None else open_parameters(self.manifest, path, params)
        )
        modules = [rt.create_hal_module(instance, self._device.hal), module]
        if self._parameters:
            modules.insert(0, rt.create_io_parameters_module(instance, *(file.provider() for file in self._parameters)))
        try:
            with self._device.current():
                self._context = rt.VmContext(instance, modules)
                self._device.adopt(self._context, module)
        except (RuntimeError, ValueError, OSError) as error:
            raise ArtifactError(f"'{path}' cannot run here: {error}") from error
        for file in self._parameters:
            file.release_pages()
        self._save, self._restore = map(module.lookup_function, (SAVE_FUNCTION, RESTORE_FUNCTION))
        self._functions: dict[str, _Function] = {}
        for variant in self.manifest.variants:
            if (function := module.lookup_function(variant.function)) is None:
                raise ArtifactError(f"'{path}' lacks the function '{variant.function}', which its manifest lists")
            self._functions[variant.function] = _Function(function, variant)

    @staticmethod
    def read_manifest(path: Path) -> Manifest:
        return _manifest_of(_map_module(path), path)

    def reset(self) -> None:
        self._exclusively(self._context.invoke, self._reset, rt.VmVariantList(0), rt.VmVariantList(0))

    def save_state(self) -> rt.VmVariantList:
        if self._save is None:
            raise ArtifactError("this module is of a release whose state cannot be saved", remedy="export it again")
        saved = rt.VmVariantList(len(self.manifest.tensors))
        self._exclusively(self._context.invoke, self._save, rt.VmVariantList(0), saved)
        return saved

    def restore_state(self, saved: rt.VmVariantList) -> None:
        self._exclusively(self._context.invoke, self._restore, saved, rt.VmVariantList(0))

    def call(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        return self._exclusively(self._functions[variant.function].call, self._context, self._device, values)

    def _exclusively(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        if os.getpid() != self._process:
            raise TurbineError("a model's threads do not survive a fork", remedy="call load in the child process")
        try:
            with self._lock, self._device.current():
                stop_if_exiting()
                return action(*arguments)
        except TurbineError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise explained(error) from None


class _Function:
    """A compiled function, with all that its calls have in common."""

    def __init__(self, function: rt.VmFunction, variant: Variant) -> None:
        self._function, self._result_count = function, len(variant.outputs)
        self._element_types = [None if spec.shape is None else _element_type(spec.dtype) for spec in variant.inputs]
        self._tensors = [place for place, spec in enumerate(variant.inputs) if spec.shape is not None]
        self._mutated = [self._tensors.index(place) for place in variant.mutated_inputs]
        results = list(enumerate(variant.outputs))
        self._tensor_results = [(place, spec.dtype) for place, spec in results if spec.shape is not None]
        self._number_results = [(place, NUMBERS[spec.dtype]) for place, spec in results if spec.shape is None]

    def call(self, context: rt.VmContext, device: Device, values: Sequence[Any]) -> list[Any]:
        inputs, outputs = rt.VmVariantList(len(values)), rt.VmVariantList(self._result_count)
        transfer = device.transfer()
        buffers = iter(transfer.lend([values[place] for place in self._tensors]))
        for element_type, value in zip(self._element_types, values, strict=True):
            if element_type is None:
                (inputs.push_float if isinstance(value, float) else inputs.push_int)(value)
            else:
                inputs.push_ref(rt.HalBufferView(next(buffers), value.shape, element_type).ref)
        context.invoke(self._function, inputs, outputs)
        for place in self._mutated:
            transfer.write_back(place)
        views = [(outputs.get_as_object(place, rt.HalBufferView), dtype) for place, dtype in self._tensor_results]
        results = transfer.take(views)
        for place, kind in self._number_results:
            results.insert(place, kind(outputs.get_variant(place)))
        return results


@cache
def _instance() -> rt.VmInstance:
    return rt.VmInstance()


def _element_type(dtype: str) -> int:
    return int(getattr(rt.HalElementType, _ELEMENT_TYPES[dtype]))


def _device(manifest: Manifest, threads: int, process: int) -> Device:
    return cuda_device(choose_gpu(manifest.gpu).index, process) if manifest.gpu else cpu_device(threads, process)


def _map_module(path: Path) -> rt.VmModule:
    kinds.require_kind(path, kinds.MODULE)
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if memory[:2] == b"PK":
                _check_code(file)
        return rt.VmModule.wrap_buffer(_instance(), memory)
    except (OSError, EOFError, RuntimeError, ValueError, IndexError, zipfile.BadZipFile) as error:
        raise ArtifactError(
            f"'{path}' is cut short or damaged, or is not a module for this release of IREE: {error}"
        ) from error


def _check_code(file: BinaryIO) -> None:
    """A module is a zip file, whose checksums IREE ignores. Damaged code could crash; weights are left unread."""
    with zipfile.ZipFile(file) as members:
        for member in members.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed")
            if not member.filename.endswith(".bin"):
                members.read(member)


def _manifest_of(module: rt.VmModule, path: Path) -> Manifest:
    reset = module.lookup_function(RESET_FUNCTION)
    if reset is None or MANIFEST_KEY not in reset.reflection:
        raise ArtifactError(f"'{path}' has no manifest: it was not made by turbine_te.aot.export")
    return parse_manifest(reset.reflection[MANIFEST_KEY], path)
