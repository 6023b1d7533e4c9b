"""Compiles a Triton function, with no GPU, to code that takes its arguments as IREE passes them."""

import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from turbine_te.errors import CompileError
from turbine_te.kernels.cuda.gpu import Gpu

ALIGNMENT = 16  # bytes; the widest access of one thread
_PTX_VERSION = 84  # the first with FP8 products on sm_89; drivers from 550 on read it
_ENTRY = re.compile(r"(\.visible \.entry \w+\()(.*?)(\))", re.DOTALL)
_settings_lock = threading.Lock()


@dataclass(frozen=True)
class Buffer:
    element: str  # as Triton names it
    written: bool
    aligned: bool


class RunTimeSize:
    """Stands for a 32-bit integer that each call passes."""


def size(known: int | None) -> int | RunTimeSize:
    return RunTimeSize() if known is None else known


@dataclass(frozen=True)
class Launch:
    """An argument is a buffer, a run-time size, a constant, or a tuple of those.

    A call passes the buffers in the order in which they stand here, and likewise the sizes.
    """

    function: Any
    arguments: tuple[Any, ...]
    warps: int
    stages: int = 1  # of a loop's pipeline, or as many as fit in shared memory
    flushes: bool = True  # library functions, such as exp2, may take subnormal numbers for zero

    def leaves(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        return _leaves(self.arguments, ())

    @property
    def buffers(self) -> list[Buffer]:
        return [leaf for _, leaf in self.leaves() if isinstance(leaf, Buffer)]

    @property
    def size_count(self) -> int:
        return sum(isinstance(leaf, RunTimeSize) for _, leaf in self.leaves())


@dataclass(frozen=True)
class Binary:
    image: bytes  # machine code for Hopper. Otherwise PTX, which the driver compiles for any later GPU as well.
    ptx: str
    threads: int
    shared_bytes: int


def build(launch: Launch, gpu: Gpu, symbol: str, scratch_bytes: int) -> Binary:
    target = GPUTarget("cuda", gpu.capability, 32)
    options = {"num_warps": launch.warps, "enable_fp_fusion": True, "enable_reflect_ftz": launch.flushes}
    options |= {} if gpu.is_hopper else {"ptx_version": _PTX_VERSION}
    with _compiling(symbol):
        for stages in range(launch.stages, 0, -1):
            compiled = triton.compile(_source(launch), target, options | {"num_stages": stages})
            if (needs := compiled.metadata).shared <= gpu.shared_bytes:
                break
        if needs.shared > gpu.shared_bytes or needs.global_scratch_size > scratch_bytes:
            raise RuntimeError(f"it needs {needs.shared} shared bytes and {needs.global_scratch_size} of scratch")
        ptx, backend = _for_iree(compiled.asm["ptx"], launch, scratch_bytes > 0), make_backend(target)
        ptx = ptx.replace(needs.name, symbol)
        image = backend.make_cubin(ptx, {}, backend.parse_options(options), gpu.capability) if gpu.is_hopper else None
    return Binary(image or ptx.encode(), ptx, 32 * needs.num_warps, needs.shared)


@contextmanager
def _compiling(symbol: str) -> Iterator[None]:
    """Triton's cache cannot see a change in a constant's methods, and line information holds this machine's paths."""
    knobs = triton.knobs
    with _settings_lock, tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.compilation.disable_line_info = folder, True
        try:
            yield
        except (triton.TritonError, RuntimeError) as error:
            raise CompileError(f"Triton {triton.__version__} cannot compile the kernel {symbol}: {error}") from error


def _source(launch: Launch) -> Any:
    function, leaves = launch.function, dict(launch.leaves())
    signature = dict(zip(function.arg_names, _type(launch.arguments), strict=True))
    constants = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Buffer | RunTimeSize)}
    aligned = [path for path, leaf in leaves.items() if isinstance(leaf, Buffer) and leaf.aligned]
    hints = {path: [["tt.divisibility", ALIGNMENT]] for path in aligned}
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, hints)


def _for_iree(ptx: str, launch: Launch, has_scratch: bool) -> str:
    """IREE passes all buffers and then all sizes. Triton appends pointers to scratch and to a profiler's memory."""
    passed = [leaf for _, leaf in launch.leaves() if isinstance(leaf, Buffer | RunTimeSize)]

    def reordered(entry: re.Match[str]) -> str:
        *declared, scratch, _profile = entry[2].split(",")
        pairs = list(zip(declared, passed, strict=True))
        buffers, sizes = ([text for text, leaf in pairs if isinstance(leaf, kind)] for kind in (Buffer, RunTimeSize))
        return entry[1] + ",".join([*buffers, *([scratch] if has_scratch else []), *sizes]) + "\n" + entry[3]

    return _ENTRY.sub(reordered, ptx, count=1)


def _leaves(argument: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(argument, tuple):
        for index, item in enumerate(argument):
            yield from _leaves(item, (*path, index))
    else:
        yield path, argument


def _type(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_type, argument))
    if isinstance(argument, Buffer):
        return f"*{argument.element}"
    return "i32" if isinstance(argument, RunTimeSize) else "constexpr"
