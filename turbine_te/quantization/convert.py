"""`quantize`: a copy of a model whose linear layers compute in FP8."""

import copy
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from turbine_te.errors import UsageError
from turbine_te.quantization.linear import QuantizedLinear

_Model = TypeVar("_Model", bound=nn.Module)


def quantize(model: _Model) -> _Model:
    """Returns a copy of `model` whose linear layers compute in E4M3. `model` is left as it was.

    Weights get a scale per output channel, and activations one per token. A language model's output head keeps its
    precision, since quantizing it doubles the loss of accuracy.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"quantize takes an nn.Module, but got a {type(model).__name__}")
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    layers = [layer for layer in model.modules() if layer is not head and _weight_of(layer) is not None]
    if not layers:
        raise UsageError(f"{type(model).__name__} has no linear layer left to quantize")

    # Seeding the memo puts each new layer in place wherever the old one was referred to, and never copies its weight.
    memo: dict[int, Any] = {}
    by_weight: dict[int, QuantizedLinear] = {}
    for layer in layers:
        memo[id(layer)] = new = QuantizedLinear(cast(torch.Tensor, _weight_of(layer)), cast(Any, layer.bias))
        new.train(layer.training)
        if isinstance(layer.weight, nn.Parameter):
            new._buffers.update(by_weight.setdefault(id(layer.weight), new)._buffers)  # tied weights stay tied
        _copy_hooks(layer, new)
    result = copy.deepcopy(model, memo)
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # its fused eager path would go around the new layers
    return result


def _weight_of(layer: nn.Module) -> torch.Tensor | None:
    """The `[out, in]` weight of a layer that does nothing but a linear map."""
    kind = type(layer)
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return cast(torch.Tensor, layer.weight).T
    # nn.MultiheadAttention reads its output layer's weight and never calls the layer.
    if kind.forward is nn.Linear.forward and kind is not NonDynamicallyQuantizableLinear:
        return cast(torch.Tensor, layer.weight)
    return None


def _copy_hooks(layer: nn.Module, new: nn.Module) -> None:
    for key, hook in layer._forward_pre_hooks.items():
        # Pruning and weight norm only compute the weight, which is now fixed.
        if not type(hook).__module__.startswith("torch.nn.utils"):
            new.register_forward_pre_hook(hook, with_kwargs=key in layer._forward_pre_hooks_with_kwargs)
    for key, hook in layer._forward_hooks.items():
        new.register_forward_hook(hook, with_kwargs=key in layer._forward_hooks_with_kwargs)
