"""Runs IREE's compiler. It is a separate process, so that a crash in it is an error here and its memory is returned."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

from turbine_te.errors import CompileError, UsageError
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
TIME_LIMIT_VARIABLE = "TURBINE_TE_COMPILE_SECONDS"
_LEAST_SECONDS, _OPS_A_SECOND = 300, 5  # far slower than any compilation that ends

# The op and the user's source line behind each name that is used as a location.
Origins = Mapping[str, tuple[str, str | None]]


def compile_module(module: ir.Operation, output: Path, flags: Sequence[str], origins: Origins) -> None:
    """Of two flags with the same name, the later one holds."""
    merged = list({flag.partition("=")[0]: flag for flag in (*DEFAULT_FLAGS, *flags)}.values())
    seconds = _time_limit(len(origins))
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.mlirbc")
        with source.open("wb") as file:
            module.write_bytecode(file)
        try:
            done = run_compiler([str(source), f"-o={output}", *_REPORTING_FLAGS, *merged], timeout=seconds)
        except subprocess.TimeoutExpired:
            raise CompileError(
                f"IREE's compiler did not finish in {seconds:g} seconds, and was stopped",
                remedy=f"if it needs longer, set {TIME_LIMIT_VARIABLE} to more seconds",
                reproducer=_keep(source, merged),
            ) from None
        if done.returncode:
            ending = f"was stopped by signal {-done.returncode}" if done.returncode < 0 else "failed"
            raise diagnosed(f"IREE's compiler {ending}", done.stderr, origins, _keep(source, merged))


def run_compiler(
    arguments: Sequence[str], stdin: str = "", timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    command = [find_tool("iree-compile"), *arguments]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, errors="replace", check=False, timeout=timeout
    )


def _time_limit(op_count: int) -> float:
    text = os.environ.get(TIME_LIMIT_VARIABLE)
    if text is not None and not re.fullmatch(r"\d{1,6}(\.\d+)?", text):
        raise UsageError(f"{TIME_LIMIT_VARIABLE} must be a number of seconds, but is {text!r}")
    return _LEAST_SECONDS + op_count // _OPS_A_SECOND if text is None else float(text)


def _keep(source: Path, flags: Sequence[str]) -> Path:
    """A script that repeats the failure, in a folder that only this user can read, since the module has the weights."""
    folder = Path(tempfile.mkdtemp(prefix="turbine_te_failure_"))
    source.rename(folder / source.name)
    command = shlex.join(["iree-compile", str(folder / source.name), "-o", str(folder / "module.vmfb"), *flags])
    (script := folder / "reproduce.sh").write_text(command + "\n")
    return script


def diagnosed(summary: str, diagnostics: str, origins: Origins, reproducer: Path | None = None) -> CompileError:
    messages, _, dump = diagnostics.partition("// -----// IR Dump")
    messages += "\n".join(re.findall(r"^.*: error: .*$", dump, re.MULTILINE))
    found = [origins[name] for name in re.findall(r"\w+/\w+", messages) if name in origins]
    if "failed to legalize operation 'torch.constant" in messages:
        # IREE blames an argument of the op that it could not lower. That op is the one left in the dump.
        left = set(re.findall(r"torch\.(aten\.\w+)", dump))
        found = [origin for origin in origins.values() if origin[0].rpartition(".")[0] in left]
        messages = f"it has no lowering for {', '.join(sorted(left))} with these arguments"
    op, source = found[0] if found else (None, None)
    # Warnings and notes would crowd out the error, and a target's description fills a screen.
    lines = [line for line in messages.strip().splitlines() if not re.search(r": (warning|note|remark): ", line)]
    lines = [line.partition("#hal.executable.target")[0][:400] for line in dict.fromkeys(lines)][:_DIAGNOSTIC_LINES]
    return CompileError("\n    ".join([f"{summary}:", *lines]), op=op, source=source, reproducer=reproducer)
