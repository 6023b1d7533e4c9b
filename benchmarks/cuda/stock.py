"""The timed layer in float16, as iree-turbine exports it and IREE compiles it with no kernels of ours."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import iree.runtime as rt
import torch

from benchmarks.cuda.workloads import TOKENS, WIDTH, layer_weights, plain_layer
from turbine_te.runtime import arrays
from turbine_te.runtime.cuda_device import cuda_device
from turbine_te.runtime.parameters import add_array

FILE = "stock layer.vmfb"
_SCOPE = "model"


class _Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.names, weights = zip(*layer_weights("meta", torch.float16).items(), strict=True)
        self.weights = torch.nn.ParameterList(torch.empty_like(each, device="cpu") for each in weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return plain_layer(x, dict(zip(self.names, self.weights, strict=True)))


def build(folder: Path) -> None:
    from iree.turbine import aot

    aot.externalize_module_parameters(layer := _Layer(), external_scope=_SCOPE)
    exported = aot.export(layer, torch.empty(1, TOKENS, WIDTH, dtype=torch.float16))
    exported.session.set_flags("--iree-cuda-target=sm_80")
    exported.compile(str(folder / FILE), target_backends="cuda")


def load(folder: Path, weights: Mapping[str, torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """It runs on the device and the memory pool that our modules use."""
    device, instance, index = cuda_device(0, os.getpid()), rt.VmInstance(), rt.ParameterIndex()
    for number, weight in enumerate(weights.values()):
        add_array(index, f"weights.{number}", arrays.from_torch(weight.half()))
    module = rt.VmModule.mmap(instance, str(folder / FILE))
    parameters = rt.create_io_parameters_module(instance, index.create_provider(scope=_SCOPE))
    context = rt.VmContext(instance, [parameters, rt.create_hal_module(instance, device.hal), module])

    def run(x: torch.Tensor) -> torch.Tensor:
        transfer, inputs, outputs = device.transfer(), rt.VmVariantList(1), rt.VmVariantList(1)
        inputs.push_ref(rt.HalBufferView(*transfer.lend([x]), x.shape, int(rt.HalElementType.FLOAT_16)).ref)
        context.invoke(module.lookup_function("main"), inputs, outputs)
        return transfer.take([(outputs.get_as_object(0, rt.HalBufferView), "float16")])[0]

    return run
