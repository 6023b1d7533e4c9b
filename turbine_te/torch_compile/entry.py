"""What TorchDynamo calls. AOTAutograd turns its graph into pure ones, for the forward and the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from turbine_te.backends.iree.targets import resolve_target
from turbine_te.errors import ExportError, UsageError
from turbine_te.torch_compile.decompositions import DECOMPOSITIONS
from turbine_te.torch_compile.regroup import regrouped
from turbine_te.torch_compile.runner import Runner, warn_of_fallback
from turbine_te.torch_compile.split import split

_OPTIONS = ("target", "threads")


def backend(
    graph: GraphModule, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` may hold the `target` of `compile`, and the `threads` of `load`."""
    options = dict(options or {})
    if mode is not None:
        raise UsageError(f"the turbine_te back end has no modes, but got mode={mode!r}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise UsageError(f"unknown option {unknown[0]!r}; the options are {' and '.join(_OPTIONS)}")
    resolve_target(options.get("target", "host"))

    tensors = [each for each in examples if isinstance(each, torch.Tensor)]
    is_training = torch.is_grad_enabled() and any(each.requires_grad and each.is_cpu for each in tensors)
    compiler = aot_autograd(
        fw_compiler=partial(_compile, options, is_inference=False),
        inference_compiler=partial(_compile, options, is_inference=True),
        decompositions=DECOMPOSITIONS,
    )
    # The gradient of torch's fused attention is an opaque op.
    with sdpa_kernel(SDPBackend.MATH) if is_training else nullcontext():
        return compiler(graph, examples)


def _compile(options: Mapping[str, Any], module: GraphModule, _examples: Any, *, is_inference: bool) -> Any:
    weights = _unwritten_weights() if is_inference else set()
    try:
        return make_boxed_func(split(regrouped(module), weights, partial(Runner, **options)).forward)
    except ExportError as error:
        warn_of_fallback(error)
        return make_boxed_func(module.forward)


def _unwritten_weights() -> set[int]:
    """The positions of the parameters and buffers that the graph only reads."""
    found = TracingContext.get().fw_metadata
    assert found is not None
    written = {place for place, each in enumerate(found.input_info) if each.mutates_data}
    return set(found.static_input_indices) - written
