"""Compiles a program for an NVIDIA GPU."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.dialects import arith

from turbine_te.backends.iree.compiler import compile_module
from turbine_te.backends.iree.module import build_module
from turbine_te.backends.iree.syntax import reference
from turbine_te.backends.iree.targets import GpuTarget
from turbine_te.dynamo.program import Program
from turbine_te.errors import CompileError
from turbine_te.runtime.manifest import ADDRESS_FUNCTION

_PAUSE = "flow"  # after this phase every dispatch has the code that computes its grid, and weights are not yet packed
# The flags that keep constants out of a failure's report would cut them from the bytecode too.
_WHOLE_BYTECODE = (
    "--emit-mlir-bytecode",
    "--mlir-print-ir-after-failure=false",
    f"--mlir-elide-elementsattrs-if-larger={2**32 - 1}",
    f"--mlir-elide-resource-strings-if-larger={2**32 - 1}",
)


def compile_for_gpu(program: Program, target: GpuTarget, output: Path, user_flags: Sequence[str]) -> None:
    built, flags = build_module(program, target, ir.Context()), [*target.flags, *user_flags]
    _add_address_function(built.module, target)
    with tempfile.TemporaryDirectory() as folder:
        paused = Path(folder, "paused.mlirbc")
        first_half = [*flags, f"--compile-to={_PAUSE}"]
        try:
            compile_module(built.module.operation, paused, [*first_half, *_WHOLE_BYTECODE], built.origins)
        except CompileError:
            compile_module(built.module.operation, paused, first_half, built.origins)  # fails with the full report
            raise
        with ir.Context(), ir.Location.unknown():
            module = ir.Module.parseFile(str(paused))
            module.operation.walk(_skip_if_empty)
            compile_module(module.operation, output, [*flags, f"--compile-from={_PAUSE}"], built.origins)


def _add_address_function(module: ir.Module, target: GpuTarget) -> None:
    from turbine_te.kernels.cuda.address import Address  # Triton is optional

    symbol = "turbine_te_address"
    # The count of workgroups is an argument, or IREE would take the result for a constant.
    text = f"""{Address(target.processor).render(symbol)}
util.func public {reference(ADDRESS_FUNCTION)}(%one: i32) -> tensor<1xi64> {{
  %count = arith.index_cast %one : i32 to index
  %address = flow.dispatch @{symbol}::@{symbol}[%count]() : () -> tensor<1xi64>
  util.return %address : tensor<1xi64>
}}"""
    parsed = ir.Module.parse(text, module.context)
    for operation in parsed.body:
        operation.clone(ir.InsertionPoint(module.body))


def _skip_if_empty(operation: ir.Operation) -> ir.WalkResult:
    """CUDA refuses an empty grid, and the device is then lost. IREE skips one only if it is zero along every axis."""
    if operation.name in ("flow.executable.export", "hal.executable.export"):
        for block in operation.regions[0].blocks:
            end = block.operations[len(block.operations) - 1]
            with ir.InsertionPoint(end):
                has_work = arith.constant(ir.IndexType.get(), 1)
                for count in end.operands:
                    has_work = arith.minui(has_work, count)
                for axis, count in enumerate(list(end.operands)):
                    end.operands[axis] = arith.muli(count, has_work)
    return ir.WalkResult.ADVANCE
