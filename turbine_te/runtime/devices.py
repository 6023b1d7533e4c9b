"""An IREE device, and how arrays get into and out of its memory."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver

from turbine_te.runtime.arrays import Array, as_bytes, numpy_dtype
from turbine_te.runtime.loans import expect_back

ALIGNMENT = 64  # compiled code assumes it of every buffer
_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING)
_flags_lock = threading.Lock()
_ANYWHERE = nullcontext()


class Transfer(Protocol):
    """The tensors of one call."""

    def lend(self, arrays: Sequence[Any]) -> list[rt.HalBuffer]:
        """Buffers that hold the arguments, ready to be read."""

    def write_back(self, place: int) -> None:
        """Gives that argument the values that its buffer now has."""

    def take(self, views: Sequence[tuple[rt.HalBufferView, str]]) -> list[Any]:
        """Results of these types as arrays, which share no memory with the arguments or with one another."""


class Device(Protocol):
    hal: rt.HalDevice

    def current(self) -> AbstractContextManager[None]:
        """The device may be used only inside this."""

    def adopt(self, context: rt.VmContext, module: rt.VmModule) -> None:
        """Called once a module is loaded."""

    def transfer(self) -> Transfer: ...


def mapped(buffer: rt.HalBuffer | rt.HalBufferView, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return buffer.map().asarray(shape, dtype)  # type: ignore[no-any-return]


class CpuDevice:
    def __init__(self, threads: int) -> None:
        with _flags_lock:
            # A driver reads this process-wide flag when it is created. Its workers keep the process's affinity.
            rt.flags.parse_flags(f"--task_topology_group_count={threads}")
            driver = create_hal_driver("local-sync" if threads == 1 else "local-task")
            rt.flags.parse_flags("--task_topology_group_count=0")
        self.hal = driver.create_default_device()

    def current(self) -> AbstractContextManager[None]:
        return _ANYWHERE

    def adopt(self, context: rt.VmContext, module: rt.VmModule) -> None:
        pass

    def transfer(self) -> Transfer:
        return _InPlace(self.hal.allocator)


@cache
def cpu_device(threads: int, _process: int) -> CpuDevice:
    """Models with the same thread count share their workers."""
    return CpuDevice(threads)


class _InPlace:
    def __init__(self, allocator: rt.HalAllocator) -> None:
        self._allocator = allocator
        self._lent: list[Array] = []

    def lend(self, arrays: Sequence[Any]) -> list[rt.HalBuffer]:
        self._given = arrays
        return [self._lend(array) for array in arrays]

    def write_back(self, place: int) -> None:
        if self._lent[place] is not self._given[place]:
            self._given[place][...] = self._lent[place]

    def take(self, views: Sequence[tuple[rt.HalBufferView, str]]) -> list[Any]:
        seen = self._lent.copy()
        for view, name in views:
            dtype = numpy_dtype(name)
            array = mapped(view, view.shape, dtype) if view.byte_length else np.empty(view.shape, dtype)
            # The compiler merges equal values, so a result can be the very memory of an input or of another result.
            for other in seen:
                if np.may_share_memory(array, other):
                    array = array.copy()
                    break
            seen.append(array)
        return seen[len(self._lent) :]

    def _lend(self, array: Array) -> rt.HalBuffer:
        """The array's own memory, or a copy if its layout needs one."""
        flags = array.flags
        if flags.c_contiguous and flags.writeable and array.size:
            content = as_bytes(array)
            if ctypes.addressof(ctypes.c_char.from_buffer(content.data)) % ALIGNMENT == 0:  # quicker than `.ctypes`
                self._lent.append(array)
                expect_back(content)
                return self._allocator.import_host_allocation(content, _MEMORY, _USAGE)
        buffer = self._allocator.allocate_buffer(_MEMORY, _USAGE, max(array.nbytes, ALIGNMENT))
        self._lent.append(mapped(buffer, array.shape, array.dtype))
        self._lent[-1][...] = array
        return buffer
