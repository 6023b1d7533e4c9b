"""Each engine, prepared as its own documentation advises. Peers get static shapes, which favours them."""

import copy
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

import turbine_te as tte
from benchmarks.workloads import Inputs, Workload

Run = Callable[[], Any]


@dataclass(frozen=True)
class Setup:
    workload: Workload
    threads: int
    target: str
    folder: Path
    loaded: dict[str, Any] = field(default_factory=dict)  # our modules with dynamic shapes, by precision

    def model(self, precision: str) -> torch.nn.Module:
        model = self.workload.model
        if precision.startswith("fp8"):
            model = tte.quantize(model)
        return copy.deepcopy(model).bfloat16() if precision.endswith("bfloat16") else model

    def path(self, suffix: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), f"model{suffix}")

    @cached_property
    def onnx_file(self) -> Path:
        """Its dimensions are `batch` and `length`, which each engine fixes before it optimizes."""
        workload, path = self.workload, self.path(".onnx")
        options = {"dynamic_shapes": workload.dynamic_shapes, "dynamo": True, "verbose": False}
        torch.onnx.export(workload.model, workload.inputs(2, 16), path, **options)
        return path

    @cached_property
    def int8_file(self) -> Path:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        model = onnx.load(self.onnx_file)
        del model.graph.value_info[:]  # the quantizer infers shapes itself, and stumbles over those given
        quantize_dynamic(model, path := self.path(".onnx"), ["MatMul"], per_channel=True)
        return path


def in_precision(inputs: Inputs, precision: str) -> Inputs:
    narrows = precision.endswith("bfloat16")
    return tuple(each.bfloat16() if narrows and each.is_floating_point() else each for each in inputs)


def _compiled(precision: str, setup: Setup, inputs: Inputs, shapes: Any) -> Any:
    exported = tte.aot.export(setup.model(precision), args=in_precision(inputs, precision), dynamic_shapes=shapes)
    exported.compile(path := setup.path(".vmfb"), target=setup.target)
    return tte.load(path, threads=setup.threads)


def ours(precision: str, setup: Setup, inputs: Inputs) -> Run:
    """One module serves all sizes."""
    if precision not in setup.loaded:
        workload = setup.workload
        setup.loaded[precision] = _compiled(precision, setup, workload.inputs(2, 16), workload.dynamic_shapes)
    return partial(setup.loaded[precision], *in_precision(inputs, precision))


def ours_static(precision: str, setup: Setup, inputs: Inputs) -> Run:
    return partial(_compiled(precision, setup, inputs, None), *in_precision(inputs, precision))


def eager(precision: str, setup: Setup, inputs: Inputs) -> Run:
    return partial(torch.inference_mode()(setup.model(precision)), *in_precision(inputs, precision))


def our_onnx(precision: str, setup: Setup, inputs: Inputs) -> Run:
    tte.aot.export(setup.model(precision), args=inputs).save_onnx(path := setup.path(".onnx"))
    return _plain_session(path, setup, inputs)


def onnxruntime(precision: str, setup: Setup, inputs: Inputs) -> Run:
    return _plain_session(setup.int8_file if precision == "int8" else setup.onnx_file, setup, inputs)


def _plain_session(path: Path, setup: Setup, inputs: Inputs) -> Run:
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = setup.threads
    for name, size in zip(("batch", "length"), inputs[0].shape, strict=False):
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {spec.name: each.numpy() for spec, each in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(precision: str, setup: Setup, inputs: Inputs) -> Run:
    sys.modules["openvino_telemetry"] = None  # importing OpenVINO would otherwise report usage over the network
    if setup.target == "x86-64-v3":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    import openvino as ov

    config = {
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": setup.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    core, arrays = ov.Core(), [each.numpy() for each in inputs]
    model = core.read_model(setup.onnx_file)
    model.reshape({place: list(each.shape) for place, each in enumerate(arrays)})
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def aot_inductor(precision: str, setup: Setup, inputs: Inputs) -> Run:
    inputs, path = in_precision(inputs, precision), str(setup.path(".pt2"))
    program = torch.export.export(setup.model(precision), inputs)
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs={"freezing": True})
    return partial(torch._inductor.aoti_load_package(path), *inputs)


def compile_with_turbine(setup: Setup, inputs: Inputs) -> Path:
    import iree.compiler
    from iree.turbine import aot

    # Its own short list of decompositions does not cover transformers' masks.
    program = torch.export.export(setup.workload.model, inputs).run_decompositions()
    aot.export(program).save_mlir(source := setup.path(".mlirbc"))
    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"]
    flags.append(f"--iree-llvmcpu-stack-allocation-limit={128 * 1024}")
    path = source.with_suffix(".vmfb")
    iree.compiler.compile_file(str(source), output_file=str(path), target_backends=["llvm-cpu"], extra_args=flags)
    return path


def iree_turbine(_precision: str, setup: Setup, inputs: Inputs) -> Run:
    import iree.runtime as rt

    content, arrays = compile_with_turbine(setup, inputs).read_bytes(), [each.numpy() for each in inputs]
    rt.flags.parse_flags(f"--task_topology_group_count={setup.threads}")
    config = rt.Config("local-task")
    main = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, content), config).main
    return lambda: main(*arrays).to_host()


@dataclass(frozen=True)
class Engine:
    name: str
    precision: str
    prepare: Callable[[str, Setup, Inputs], Run]

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("turbine_te")


ENGINES = [
    *(Engine("turbine_te", precision, ours) for precision in ("fp8", "fp8+bfloat16", "bfloat16", "float32")),
    Engine("turbine_te-static", "fp8", ours_static),
    *(Engine("turbine_te-onnx", precision, our_onnx) for precision in ("fp8", "float32")),
    *(Engine("eager", precision, eager) for precision in ("float32", "bfloat16")),
    *(Engine("onnxruntime", precision, onnxruntime) for precision in ("float32", "int8")),
    *(Engine("openvino", precision, openvino) for precision in ("float32", "bfloat16")),
    *(Engine("aotinductor", precision, aot_inductor) for precision in ("float32", "bfloat16")),
    Engine("iree-turbine", "float32", iree_turbine),
]
