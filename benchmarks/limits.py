"""Measures what this machine can do at best: arithmetic with no memory traffic, and reading with no arithmetic."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import iree.runtime as rt
import numpy as np
from iree.compiler import ir
from iree.runtime._binding import create_hal_driver

from turbine_te.backends.iree.compiler import compile_module
from turbine_te.backends.iree.targets import resolve_target
from turbine_te.kernels.cpu.builder import Builder
from turbine_te.kernels.cpu.kernel import CpuKernel
from turbine_te.kernels.cpu.tile import multiply_tile

_WORKGROUPS = 256
_ELEMENTS = 2**28  # 1 GiB, far beyond any cache
_STEPS = 200_000


@dataclass(frozen=True)
class Limits:
    float32_flops: float
    bfloat16_flops: float  # that of float32, where there are no bfloat16 products
    bytes_per_second: float


@dataclass(frozen=True)
class _Probe(CpuKernel):
    name: ClassVar[str] = "probe"
    element: str | None  # of a product's operands; None only reads

    def workgroups(self, *sizes: Any) -> int:
        return _WORKGROUPS

    def emit(self, b: Builder) -> None:
        source, result = b.buffer(self.element or "f32", _ELEMENTS), b.buffer("f32", _WORKGROUPS * 16)
        isa, lanes = self.isa, self.isa.lanes
        if self.element:

            def operands(step: Any) -> Any:
                first = step % 16 * 128  # within the first-level cache
                scalars = [partial(source.load, first + row) for row in range(isa.tile_rows)]
                return scalars, [source.load(first + (1 + each) * lanes, lanes) for each in range(isa.tile_vectors)]

            tile = multiply_tile(b, isa.tile_rows, isa.tile_vectors, _STEPS, operands, unroll=2)
            sums = [vector for row in tile for vector in row]
        else:
            length = _ELEMENTS // _WORKGROUPS // 4

            def read(offset: Any, sums: Any) -> Any:
                places = [(b.workgroup() * 4 + stream) * length + offset for stream in range(4)]
                return [total + source.load(place, lanes) for total, place in zip(sums, places, strict=True)]

            sums = b.fold(0, length, lanes, [b.constant(0, b.floats)] * 4, read)
        result.store(b.workgroup() * 16, sum(sums[1:], sums[0]))


def measure_limits(threads: int, target_name: str) -> Limits:
    target = resolve_target(target_name)
    rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    config = rt.Config(device=create_hal_driver("local-task").create_default_device())
    data = rt.asdevicearray(config.device, np.ones(_ELEMENTS, np.float32))

    def seconds(element: str | None) -> float:
        source, result = f"tensor<{_ELEMENTS}xf32>", f"tensor<{_WORKGROUPS * 16}xf32>"
        text = f"""{_Probe(target.processor, element).render("probe")}
util.func public @main(%x: {source}) -> {result} {{
  %count = arith.constant {_WORKGROUPS} : index
  %y = flow.dispatch @probe::@probe[%count](%x) : ({source}) -> {result}
  util.return %y : {result}
}}"""
        with tempfile.TemporaryDirectory() as folder:
            module, path = ir.Module.parse(text, ir.Context()), Path(folder, "probe.vmfb")
            compile_module(module.operation, path, [*target.flags, "--iree-hal-target-backends=llvm-cpu"], {})
            main = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, path.read_bytes()), config).main
        times = []
        for _ in range(10):
            start = time.perf_counter()
            main(data)
            times.append(time.perf_counter() - start)
        return min(times)

    isa = target.processor
    operations = 2 * _WORKGROUPS * _STEPS * isa.tile_rows * isa.tile_vectors * isa.lanes
    float32 = operations / seconds("f32")
    return Limits(float32, 2 * operations / seconds("i32") if isa.bf16_dot else float32, 4 * _ELEMENTS / seconds(None))
