"""The CPUs that a module can be compiled for."""

import re
from dataclasses import dataclass
from functools import cache

from turbine_te.backends.iree.compiler import run_compiler
from turbine_te.errors import CompileError, UsageError
from turbine_te.kernels.cpu.isa import Isa, select_isa
from turbine_te.runtime import machine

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
class Target:
    architecture: str
    features: tuple[str, ...]  # as LLVM names them
    flags: tuple[str, ...]

    @property
    def isa(self) -> Isa:
        return select_isa(self.features)


@cache
def resolve_target(name: str, features: str = "") -> Target:
    """Asks the compiler which features a target has. An LLVM CPU name is looked up in each architecture."""
    host = machine.architecture()
    others = [] if name == "host" else sorted({"x86_64", "aarch64"} - {host})
    for architecture, cpu, extra in (
        [_NAMED[name]] if name in _NAMED else [(each, name, "") for each in (host, *others)]
    ):
        flags = (f"--iree-llvmcpu-target-triple={architecture}-unknown-unknown-eabi-elf",)
        found = _describe(flags, cpu, ",".join(filter(None, (extra, features))))
        if found is not None:
            cpu, enabled = found
            listed = [("-" if _UNDETECTABLE.fullmatch(each) else "+") + each for each in enabled]
            disabled = [each for each in features.split(",") if each.startswith("-")]
            cpu_flags = (
                f"--iree-llvmcpu-target-cpu={cpu}",
                f"--iree-llvmcpu-target-cpu-features={','.join(listed + disabled)}",
            )
            return Target(architecture, tuple(each[1:] for each in listed if each[0] == "+"), flags + cpu_flags)
    raise UsageError(
        f"unknown target {name!r}", remedy=f"use host, {', '.join(_NAMED)}, or an LLVM CPU name such as znver4"
    )


def _describe(flags: tuple[str, ...], cpu: str, features: str) -> tuple[str, list[str]] | None:
    options = [
        f"--iree-llvmcpu-target-cpu={cpu}",
        *([f"--iree-llvmcpu-target-cpu-features={features}"] if features else []),
    ]
    try:
        text = run_compiler(
            "-",
            "-",
            ["--iree-hal-target-backends=llvm-cpu", *flags, *options, "--compile-to=preprocessing"],
            stdin="module {}",
        )
    except CompileError:
        return None
    found = re.search(r'cpu = "([^"]+)", cpu_features = "([^"]*)"', text)
    if found is None:
        return None
    listed = found[2].split(",")
    return found[1], [each[1:] for each in dict.fromkeys(listed) if each[:1] == "+" and f"-{each[1:]}" not in listed]
