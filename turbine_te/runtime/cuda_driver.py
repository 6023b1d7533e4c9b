"""Asks NVIDIA's driver for what IREE's runtime does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from turbine_te.errors import ArtifactError

_LIBRARY = "libcuda.so.1"
_CAPABILITY = (75, 76)  # the attributes for its major and minor number
_HOPPER = 90
_POOL_OF_POINTER, _RELEASE_THRESHOLD = 17, 4


@dataclass(frozen=True)
class InstalledGpu:
    index: int
    name: str
    capability: int

    def runs(self, architecture: str) -> bool:
        """Code for Hopper uses instructions that later GPUs lack."""
        needed = int(architecture.removeprefix("sm_"))
        return self.capability == needed if needed == _HOPPER else self.capability >= needed


def choose_gpu(architecture: str) -> InstalledGpu:
    """The first that can run code for that architecture."""
    try:
        gpus = installed_gpus()
    except OSError as error:
        raise ArtifactError(
            f"the module was built for an NVIDIA GPU ({architecture}), and none can be used here: {error}",
            remedy='run it where there is such a GPU and its driver, or compile it again with target="host"',
        ) from error
    for gpu in gpus:
        if gpu.runs(architecture):
            return gpu
    found = ", ".join(f"{gpu.name} (sm_{gpu.capability})" for gpu in gpus) or "no GPU"
    usable = any(gpu.runs("sm_80") for gpu in gpus)
    raise ArtifactError(
        f"the module was built for {architecture}, and this machine has {found}",
        remedy=f'compile it again with target="{"cuda:sm_80" if usable else "host"}"',
    )


def installed_gpus() -> list[InstalledGpu]:
    _call("cuInit", 0)
    gpus = []
    for index in range(_query("cuDeviceGetCount")):
        device, name = _query("cuDeviceGet", index), ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        major, minor = (_query("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY)
        gpus.append(InstalledGpu(index, name.value.decode(), 10 * major + minor))
    return gpus


class PrimaryContext:
    """The context that torch and IREE both use on a GPU. IREE expects it to be the calling thread's."""

    def __init__(self, index: int) -> None:
        self._handle = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), _query("cuDeviceGet", index))

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread that had no context keeps this one, without which it could not free a buffer later on."""
        _call("cuCtxGetCurrent", ctypes.byref(previous := ctypes.c_void_p()))
        _call("cuCtxSetCurrent", self._handle)
        try:
            yield
        finally:
            if previous:
                _call("cuCtxSetCurrent", previous)


def keep_pool_memory(address: int) -> None:
    """Stops the pool that holds this address from handing free memory back whenever anything waits for the GPU."""
    pool = ctypes.c_void_p()
    _call("cuPointerGetAttribute", ctypes.byref(pool), _POOL_OF_POINTER, ctypes.c_uint64(address))
    if pool:  # not every GPU has pools
        _call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(2**64 - 1)))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise OSError(f"{function} failed: {(text.value or b'unknown error').decode()}")


def _query(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value
