"""A linear layer that holds FP8 weights."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from turbine_te import ops

_PER_ROW = (0,)


class QuantizedLinear(nn.Module):
    """Computes in E4M3, with a scale per output channel for the weight and per token for the input.

    Its `state_dict` holds the codes as `weight`, and `weight_scale` of shape `[out_features, 1]`.
    """

    weight_scale: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        scale = ops.dynamic_scale(weight.detach(), _PER_ROW)
        self._buffers["weight"] = ops.quantize(weight.detach(), scale)
        self.register_buffer("weight_scale", scale)
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        self._dtype = weight.dtype

    @property
    def codes(self) -> Tensor:
        return cast(Tensor, self._buffers["weight"])

    @property
    def weight(self) -> Tensor:
        """The values that the codes stand for. Models read a layer's weight, or cast their activations to its type."""
        return ops.dequantize(self.codes, self.weight_scale, dtype=self._dtype)

    def forward(self, input: Tensor) -> Tensor:  # named as in nn.Linear, for callers that use the keyword
        scale = ops.dynamic_scale(input, _PER_ROW)
        codes = ops.quantize(input, scale)
        return ops.scaled_matmul(codes, self.codes, scale, self.weight_scale, self.bias, dtype=input.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """torch would cast other values to FP8 without a scale."""
        weight, errors = state.get(f"{prefix}weight"), args[-1]
        if weight is not None and weight.dtype != self.codes.dtype:
            errors.append(f"'{prefix}weight' is {weight.dtype}, not FP8 codes: load it first, and then call quantize")
        else:
            super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and scales follow the model to another device, but never to another type."""
        cast_example = fn(torch.empty(0, dtype=self._dtype, device=self.codes.device))
        self._dtype = cast_example.dtype

        def keep_type(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(changed.device) if is_buffer and changed.dtype != tensor.dtype else changed

        return cast(Self, super()._apply(keep_type, recurse))
