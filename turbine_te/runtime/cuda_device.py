"""An NVIDIA GPU as an IREE device. Torch's CUDA tensors stay on it; other arrays are copied there and back."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver

from turbine_te.errors import ArtifactError, InputError
from turbine_te.runtime.arrays import Array, as_bytes, is_torch_tensor, numpy_dtype
from turbine_te.runtime.cuda_driver import PrimaryContext, keep_pool_memory
from turbine_te.runtime.devices import ALIGNMENT, Transfer, mapped
from turbine_te.runtime.loans import expect_back
from turbine_te.runtime.manifest import ADDRESS_FUNCTION

_ON_GPU = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_ON_HOST = (
    int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.HOST_CACHED) | int(rt.MemoryType.DEVICE_VISIBLE),
    int(rt.BufferUsage.TRANSFER) | int(rt.BufferUsage.MAPPING),
)


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.index, self._context = index, PrimaryContext(index)
        with self.current():
            self.hal = create_hal_driver("cuda").create_device_by_uri(f"cuda://{index}")

    def current(self) -> AbstractContextManager[None]:
        return self._context.current()

    def adopt(self, context: rt.VmContext, module: rt.VmModule) -> None:
        """As IREE sets up its pool, every call would map all its working memory anew.

        Its caching allocator is no way out: over CUDA, that frees each buffer twice.
        """
        arguments, results = rt.VmVariantList(1), rt.VmVariantList(1)
        arguments.push_int(1)
        context.invoke(module.lookup_function(ADDRESS_FUNCTION), arguments, results)
        address = self.download(results.get_as_object(0, rt.HalBufferView).get_buffer(), [1], np.dtype(np.uint64))
        keep_pool_memory(address.item())

    def transfer(self) -> Transfer:
        return _GpuTransfer(self)

    def upload(self, array: Array) -> rt.HalBuffer:
        content = as_bytes(np.ascontiguousarray(array)) if array.size else np.zeros(ALIGNMENT, np.uint8)
        return self.hal.allocator.allocate_buffer_copy(*_ON_GPU, self.hal, content)

    def download(self, buffer: rt.HalBuffer, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if array.size:
            self.copy([(buffer, staging := self.hal.allocator.allocate_buffer(*_ON_HOST, array.nbytes))])
            array[...] = mapped(staging, shape, dtype)
        return array

    def copy(self, pairs: Sequence[tuple[rt.HalBuffer, rt.HalBuffer]]) -> None:
        """Fills the second buffer of each pair from the first, and waits."""
        commands, done = rt.HalCommandBuffer(self.hal), self.hal.create_semaphore(0)
        for source, target in pairs:
            commands.copy(source, target, length=target.byte_length())
        commands.end()
        self.hal.queue_execute(commands, [], [(done, 1)])
        done.wait(1)


@cache
def cuda_device(index: int, _process: int) -> CudaDevice:
    try:
        return CudaDevice(index)
    except (OSError, RuntimeError, ValueError) as error:
        raise ArtifactError(f"GPU {index} cannot be used: {error}") from error


class _GpuTransfer:
    """IREE has a stream of its own, so torch's current stream is drained before a call, and a call blocks."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._stream: Any = None  # torch's, if any argument is on the GPU
        self._contents: dict[int, Any] = {}

    def lend(self, arrays: Sequence[Any]) -> list[rt.HalBuffer]:
        self._given = arrays
        self._buffers = [
            self._lend(place, each) if is_torch_tensor(each) else self._device.upload(each)
            for place, each in enumerate(arrays)
        ]
        if self._stream is not None:
            self._stream.synchronize()
        return self._buffers

    def write_back(self, place: int) -> None:
        given = self._given[place]
        if place not in self._contents:
            given[...] = self._device.download(self._buffers[place], given.shape, given.dtype)
        elif self._contents[place].data_ptr() != given.data_ptr():
            given.detach().copy_(self._contents[place])

    def take(self, views: Sequence[tuple[rt.HalBufferView, str]]) -> list[Any]:
        if self._stream is None:
            return [self._device.download(view.get_buffer(), view.shape, numpy_dtype(name)) for view, name in views]
        # Results move to torch's own memory, which torch never reuses while a stream still reads it.
        torch, place = sys.modules["torch"], self._stream.device
        results = [torch.empty(view.shape, dtype=getattr(torch, name), device=place) for view, name in views]
        pairs = zip(views, results, strict=True)
        if copies := [(view.get_buffer(), self._buffer_of(each)) for (view, _), each in pairs if each.numel()]:
            self._stream.synchronize()  # work that is still queued may be using that memory
            self._device.copy(copies)
        return results

    def _lend(self, place: int, tensor: Any) -> rt.HalBuffer:
        torch = sys.modules["torch"]
        if tensor.device.index != self._device.index:
            raise InputError(f"the model is on cuda:{self._device.index}, but an argument is on {tensor.device}")
        self._stream = self._stream or torch.cuda.current_stream(tensor.device)
        content = tensor.detach().resolve_conj().resolve_neg()
        if not content.is_contiguous() or content.data_ptr() % ALIGNMENT:
            content = content.clone(memory_format=torch.contiguous_format)
        self._contents[place] = content
        return self._buffer_of(content) if content.numel() else self._device.upload(np.empty(0))

    def _buffer_of(self, tensor: Any) -> rt.HalBuffer:
        torch = sys.modules["torch"]
        expect_back(flat := tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        return self._device.hal.from_dlpack_capsule(torch.utils.dlpack.to_dlpack(flat)).get_buffer()
