"""Runs IREE's compiler. It is a separate process, so that a crash in it is an error here and its memory is returned."""

import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from turbine_te.errors import CompileError
from turbine_te.kernels.cpu.kernel import STACK_LIMIT

DEFAULT_FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-strip-assertions=false",
    "--iree-opt-const-eval=false",  # weights are folded before this, without a second compilation
    f"--iree-llvmcpu-stack-allocation-limit={STACK_LIMIT}",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-vm-bytecode-module-strip-source-map",
)
_REPORTING_FLAGS = (
    "--mlir-print-op-on-diagnostic=false",
    "--mlir-print-ir-after-failure",
    "--mlir-elide-elementsattrs-if-larger=8",
    "--mlir-elide-resource-strings-if-larger=0",
)
_DIAGNOSTIC_LINES = 12

# The op and the user's source line behind each name that is used as a location.
Origins = Mapping[str, tuple[str, str | None]]


def compile_module(module: ir.Operation, output: Path, flags: Sequence[str], origins: Origins) -> None:
    """Of two flags with the same name, the later one holds."""
    merged = {flag.partition("=")[0]: flag for flag in (*DEFAULT_FLAGS, *flags)}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.mlirbc")
        with source.open("wb") as file:
            module.write_bytecode(file)
        done = run_compiler([str(source), f"-o={output}", *_REPORTING_FLAGS, *merged.values()])
    if done.returncode:
        ending = f"was stopped by signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise diagnosed(f"IREE's compiler {ending}", done.stderr, origins)


def run_compiler(arguments: Sequence[str], stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [find_tool("iree-compile"), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace", check=False)


def diagnosed(summary: str, diagnostics: str, origins: Origins) -> CompileError:
    messages, _, dump = diagnostics.partition("// -----// IR Dump")
    messages += "\n".join(re.findall(r"^.*: error: .*$", dump, re.MULTILINE))
    found = [origins[name] for name in re.findall(r"\w+/\w+", messages) if name in origins]
    if "failed to legalize operation 'torch.constant" in messages:
        # IREE blames an argument of the op that it could not lower. That op is the one left in the dump.
        left = set(re.findall(r"torch\.(aten\.\w+)", dump))
        found = [origin for origin in origins.values() if origin[0].rpartition(".")[0] in left]
        messages = f"it has no lowering for {', '.join(sorted(left))} with these arguments"
    op, source = found[0] if found else (None, None)
    lines = [line[:400] for line in messages.strip().splitlines()[:_DIAGNOSTIC_LINES]]
    return CompileError("\n    ".join([f"{summary}:", *lines]), op=op, source=source)
