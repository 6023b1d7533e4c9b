"""Replaces products, attention, norms and quantization by calls of the tuned kernels, where those apply."""

from turbine_te.backends.iree.kernel_calls import cpu
from turbine_te.backends.iree.kernel_calls.call import call_kernel
from turbine_te.dynamo.program import Function
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cuda.gpu import Gpu

__all__ = ["call_kernel", "use_kernels"]


def use_kernels(function: Function, processor: Isa | Gpu, *, has_cache: bool = False) -> None:
    """`has_cache` says that the function is one of a language model's."""
    if isinstance(processor, Isa):
        cpu.use_kernels(function, processor, has_cache=has_cache)
    else:
        from turbine_te.backends.iree.kernel_calls import cuda  # Triton is optional

        cuda.use_kernels(function, processor)
