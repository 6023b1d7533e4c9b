"""Runs the functions of a `.vmfb` on NumPy arrays."""

import mmap
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver

from turbine_te.errors import ArtifactError, TurbineError
from turbine_te.runtime import machine
from turbine_te.runtime.arrays import Array, as_bytes, numpy_dtype
from turbine_te.runtime.loans import expect_back, lend_for_life
from turbine_te.runtime.manifest import (
    MANIFEST_KEY,
    RESET_FUNCTION,
    Manifest,
    Variant,
)
from turbine_te.runtime.parameters import ParameterFile, Params, open_parameters
from turbine_te.runtime.session import NUMBERS, explained

MAX_THREADS = 64  # the most workers that one IREE executor has
_ALIGNMENT = 64  # compiled code assumes it of every buffer
_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING)
_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
    **{f"{sign}int{bits}": f"INT_{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_flags_lock = threading.Lock()


class IreeSession:
    def __init__(self, path: Path, params: Params | None, threads: int) -> None:
        instance, module = _instance(), _map_module(path)
        lend_for_life(self, module.stashed_flatbuffer_blob)
        self._reset = module.lookup_function(RESET_FUNCTION)
        if self._reset is None or MANIFEST_KEY not in self._reset.reflection:
            raise ArtifactError(f"'{path}' has no manifest: it was not made by turbine_te.aot.export")
        self.manifest = Manifest.from_json(self._reset.reflection[MANIFEST_KEY])
        machine.check_fit(self.manifest)

        self._process = os.getpid()
        self._lock = threading.Lock()
        self._device = _device(threads, self._process)
        self._parameters = _open_parameters(self.manifest, path, params)
        modules = [rt.create_hal_module(instance, self._device), module]
        if self._parameters:
            modules.insert(0, rt.create_io_parameters_module(instance, *(file.provider() for file in self._parameters)))
        try:
            self._context = rt.VmContext(instance, modules)
        except (RuntimeError, ValueError) as error:
            raise ArtifactError(f"'{path}' cannot run here: {error}") from error
        for file in self._parameters:
            file.release_repacked()
        variants = [variant for entry in self.manifest.entry_points for variant in entry.variants]
        self._functions = {variant.function: module.lookup_function(variant.function) for variant in variants}

    def reset(self) -> None:
        self._invoke(self._reset, rt.VmVariantList(0), rt.VmVariantList(0))

    def call(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        inputs, outputs = rt.VmVariantList(len(values)), rt.VmVariantList(len(variant.outputs))
        lent = []
        for spec, value in zip(variant.inputs, values, strict=True):
            if spec.shape is None:
                (inputs.push_float if isinstance(value, float) else inputs.push_int)(value)
                lent.append(value)
            else:
                array, buffer = self._lend(value)
                inputs.push_ref(rt.HalBufferView(buffer, value.shape, _element_type(spec.dtype)).ref)
                lent.append(array)
        self._invoke(self._functions[variant.function], inputs, outputs)
        for index in variant.mutated_inputs:
            if lent[index] is not values[index]:
                values[index][...] = lent[index]

        results: list[Any] = []
        for index, spec in enumerate(variant.outputs):
            if spec.shape is None:
                results.append(NUMBERS[spec.dtype](outputs.get_variant(index)))
                continue
            view = outputs.get_as_object(index, rt.HalBufferView)
            dtype = numpy_dtype(spec.dtype)
            if not view.byte_length:
                results.append(np.empty(view.shape, dtype))
                continue
            array = view.map().asarray([view.byte_length], np.dtype(np.uint8)).view(dtype).reshape(view.shape)
            # The compiler merges equal values, so a result can be the very memory of an input or of another result.
            shared = any(np.may_share_memory(array, other) for other in (*lent, *results))
            results.append(array.copy() if shared else array)
        return results

    def _lend(self, array: Array) -> tuple[Array, rt.HalBuffer]:
        """The array, or a copy if its layout needs one, and its memory as a buffer."""
        flags = array.flags
        if not (flags.c_contiguous and flags.writeable and array.size and array.ctypes.data % _ALIGNMENT == 0):
            buffer = self._device.allocator.allocate_buffer(_MEMORY, _USAGE, max(array.nbytes, _ALIGNMENT))
            memory = buffer.map().asarray([array.nbytes], np.dtype(np.uint8))
            copy = memory.view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy, buffer
        expect_back(content := as_bytes(array))
        return array, self._device.allocator.import_host_allocation(content, _MEMORY, _USAGE)

    def _invoke(self, function: Any, inputs: rt.VmVariantList, outputs: rt.VmVariantList) -> None:
        if os.getpid() != self._process:
            raise TurbineError("a model's threads do not survive a fork", remedy="call load in the child process")
        try:
            with self._lock:
                self._context.invoke(function, inputs, outputs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise explained(error) from None


@cache
def _instance() -> rt.VmInstance:
    return rt.VmInstance()


@cache
def _element_type(dtype: str) -> int:
    return int(getattr(rt.HalElementType, _ELEMENT_TYPES[dtype]))


@cache
def _device(threads: int, _process: int) -> rt.HalDevice:
    """Models with the same thread count share their workers."""
    with _flags_lock:
        # A driver reads this process-wide flag when it is created. Its workers keep the process's affinity.
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        driver = create_hal_driver("local-sync" if threads == 1 else "local-task")
        rt.flags.parse_flags("--task_topology_group_count=0")
    return driver.create_default_device()


def _map_module(path: Path) -> rt.VmModule:
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot read the module '{path}': {error}") from error
    try:
        return rt.VmModule.wrap_buffer(_instance(), memory)
    except (RuntimeError, ValueError, IndexError) as error:
        raise ArtifactError(f"'{path}' is damaged, or is not a module for this release of IREE: {error}") from error


def _open_parameters(manifest: Manifest, module: Path, params: Params | None) -> list[ParameterFile]:
    if params is None:
        needed, params = [tensor for tensor in manifest.tensors if tensor.external], module.with_suffix(".irpa")
        if not needed:
            return []
        if not params.exists():
            raise ArtifactError(
                f"'{module}' needs parameters such as '{needed[0].names[0]}', and '{params}' does not exist",
                remedy="put that file beside the module, or pass params= an .irpa or .safetensors file",
            )
    return open_parameters(manifest, module, params)
