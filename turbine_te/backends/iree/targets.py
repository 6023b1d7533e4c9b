"""The CPUs and GPUs that a module can be compiled for."""

import importlib.util
import re
from dataclasses import dataclass
from functools import cache

from turbine_te.backends.iree.compiler import run_compiler
from turbine_te.errors import UsageError
from turbine_te.kernels.cpu.isa import Isa, select_isa
from turbine_te.kernels.cuda.gpu import GPUS, Gpu
from turbine_te.runtime import machine
from turbine_te.runtime.manifest import Manifest

CPU_FLAG, FEATURES_FLAG = "--iree-llvmcpu-target-cpu", "--iree-llvmcpu-target-cpu-features"
# Each name's architecture, LLVM CPU and further features.
_NAMED = {
    "x86-64-v3": ("x86_64", "x86-64-v3", ""),
    "x86-64-v4": ("x86_64", "x86-64-v4", ""),
    "x86-64-v4-bf16": ("x86_64", "x86-64-v4", "+avx512bf16,+avx512vbmi"),
    "aarch64": ("aarch64", "generic", "+neon"),
}
# LLVM may use these of its own accord, but IREE cannot detect them, so `load` could not refuse a CPU without them.
_UNDETECTABLE = re.compile(
    r"gfni|avxvnni.*|avxifma|avxneconvert|avx10.*|tbm|egpr|ndd|nf|ccmp|cf|zu|ppx|push2pop2|jmpabs"
)


@dataclass(frozen=True)
class CpuTarget:
    architecture: str
    features: tuple[str, ...]  # as LLVM names them
    flags: tuple[str, ...]

    @property
    def processor(self) -> Isa:
        return select_isa(self.features)

    def describe(self, manifest: Manifest) -> None:
        manifest.architecture, manifest.cpu_features = self.architecture, list(self.features)


@dataclass(frozen=True)
class GpuTarget:
    processor: Gpu
    flags = (
        "--iree-hal-target-backends=cuda",
        "--iree-cuda-target=sm_80",  # IREE's own code generator knows no sm_90, and its PTX runs on any later GPU
        "--iree-stream-resource-memory-model=discrete",
        "--iree-stream-resource-min-offset-alignment=128",  # for the descriptors of Hopper's asynchronous copies
    )

    def describe(self, manifest: Manifest) -> None:
        manifest.gpu = self.processor.name


Target = CpuTarget | GpuTarget


def is_gpu_target(name: object) -> bool:
    return isinstance(name, str) and name.partition(":")[0] == "cuda"


def resolve_gpu_target(name: str) -> GpuTarget:
    gpu = GPUS.get(name.partition(":")[2])
    if gpu is None:
        names = ", ".join(f"cuda:{each}" for each in GPUS)
        raise UsageError(f"unknown target {name!r}", remedy=f"use one of {names}; the first two also run on later GPUs")
    if importlib.util.find_spec("triton") is None:
        raise UsageError(f"compiling for {name} needs Triton", remedy="install turbine-te[cuda]")
    return GpuTarget(gpu)


@cache
def resolve_target(name: str, features: str = "") -> CpuTarget:
    """Asks the compiler which features a target has. An LLVM CPU name is looked up in each architecture."""
    host = machine.architecture()
    architectures = [host] if name == "host" else dict.fromkeys((host, "x86_64", "aarch64"))
    for architecture, cpu, extra in [_NAMED[name]] if name in _NAMED else [(each, name, "") for each in architectures]:
        flags = _flags(architecture, cpu, ",".join(filter(None, (extra, features))))
        done = run_compiler(
            ["-", "--iree-hal-target-backends=llvm-cpu", "--compile-to=preprocessing", *flags], "module {}"
        )
        found = re.search(r'cpu = "([^"]+)", cpu_features = "([^"]*)"', done.stdout)
        if found and "Unknown CPU" not in done.stderr:
            switches = {each[1:]: each[0] == "+" for each in found[2].split(",") if each}
            switches = {each: on and not _UNDETECTABLE.fullmatch(each) for each, on in switches.items()}
            listed = ",".join(("+" if on else "-") + each for each, on in switches.items())
            enabled = tuple(each for each, on in switches.items() if on)
            return CpuTarget(architecture, enabled, _flags(architecture, found[1], listed))
    remedy = f"use host, {', '.join(_NAMED)}, an LLVM CPU name such as znver4, or a GPU such as cuda:sm_90"
    raise UsageError(f"unknown target {name!r}", remedy=remedy)


def _flags(architecture: str, cpu: str, features: str) -> tuple[str, ...]:
    triple = f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf"
    return (triple, f"{CPU_FLAG}={cpu}", *([f"{FEATURES_FLAG}={features}"] if features else []))
