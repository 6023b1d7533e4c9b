"""Each engine, prepared as its own documentation advises. Peers get static shapes, which favours them."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim

import turbine_te as tte
from benchmarks.workloads import Workload

Run = Callable[[], Any]


@dataclass(frozen=True)
class Setup:
    workload: Workload
    threads: int
    target: str
    folder: Path

    @property
    def arrays(self) -> list[Any]:
        return [tensor.numpy() for tensor in self.workload.inputs]

    def model(self, precision: str) -> torch.nn.Module:
        model = self.workload.model
        if precision.startswith("fp8"):
            model = tte.quantize(model)
        return copy.deepcopy(model).bfloat16() if precision.endswith("bfloat16") else model

    @property
    def dynamic_shapes(self) -> Any:
        shape = {0: Dim("batch"), 1: Dim("length", max=self.workload.model.model.config.max_position_embeddings)}
        return shape, shape

    @cached_property
    def onnx_file(self) -> Path:
        path = self.folder / "model.onnx"
        torch.onnx.export(self.workload.model, self.workload.inputs, path, dynamo=True, verbose=False)
        return path


def ours(precision: str, setup: Setup) -> Run:
    exported = tte.aot.export(setup.model(precision), args=setup.workload.inputs, dynamic_shapes=setup.dynamic_shapes)
    exported.compile(path := setup.folder / f"{precision}.vmfb", target=setup.target)
    return partial(tte.load(path, threads=setup.threads), *setup.workload.inputs)


def eager(precision: str, setup: Setup) -> Run:
    return partial(torch.inference_mode()(setup.model(precision)), *setup.workload.inputs)


def our_onnx(precision: str, setup: Setup) -> Run:
    """With static shapes, like the file of torch.onnx.export that it is compared with."""
    path = setup.folder / f"{precision}.onnx"
    tte.aot.export(setup.model(precision), args=setup.workload.inputs).save_onnx(path)
    return _plain_session(path, setup)


def onnxruntime(_precision: str, setup: Setup) -> Run:
    return _plain_session(setup.onnx_file, setup)


def _plain_session(path: Path, setup: Setup) -> Run:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = setup.threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {spec.name: array for spec, array in zip(session.get_inputs(), setup.arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(precision: str, setup: Setup) -> Run:
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would otherwise report usage over the network
    import openvino as ov

    config = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": setup.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request, arrays = ov.Core().compile_model(setup.onnx_file, "CPU", config).create_infer_request(), setup.arrays
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def aot_inductor(precision: str, setup: Setup) -> Run:
    program = torch.export.export(setup.model(precision), setup.workload.inputs)
    path = str(setup.folder / f"{precision}.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs={"freezing": True})
    return partial(torch._inductor.aoti_load_package(path), *setup.workload.inputs)


def iree_turbine(_precision: str, setup: Setup) -> Run:
    import iree.compiler
    import iree.runtime as rt
    from iree.turbine import aot

    # Its own short list of decompositions does not cover transformers' masks.
    program = torch.export.export(setup.workload.model, setup.workload.inputs).run_decompositions()
    aot.export(program).save_mlir(source := setup.folder / "turbine.mlirbc")
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"]
    flags.append(f"--iree-llvmcpu-stack-allocation-limit={128 * 1024}")
    content = iree.compiler.compile_file(str(source), target_backends=["llvm-cpu"], extra_args=flags)
    rt.flags.parse_flags(f"--task_topology_group_count={setup.threads}")
    config = rt.Config("local-task")
    main, arrays = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, content), config).main, setup.arrays
    return lambda: main(*arrays).to_host()


@dataclass(frozen=True)
class Engine:
    name: str
    precision: str
    prepare: Callable[[str, Setup], Run]

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("turbine_te")


ENGINES = [
    *(Engine("turbine_te", precision, ours) for precision in ("fp8", "fp8+bfloat16", "bfloat16", "float32")),
    *(Engine("turbine_te-onnx", precision, our_onnx) for precision in ("fp8", "float32")),
    *(Engine("eager", precision, eager) for precision in ("float32", "bfloat16")),
    Engine("onnxruntime", "float32", onnxruntime),
    *(Engine("openvino", precision, openvino) for precision in ("float32", "bfloat16")),
    *(Engine("aotinductor", precision, aot_inductor) for precision in ("float32", "bfloat16")),
    Engine("iree-turbine", "float32", iree_turbine),
]
