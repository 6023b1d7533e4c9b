"""Normalization layers, and the norm that other layers have built in."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from turbine_te.errors import UsageError
from turbine_te.nn.arguments import check_choice, refuse_unsupported
from turbine_te.nn.layer import Device, Layer


class Norm:
    """A norm whose parameters, `<prefix>weight` and `<prefix>bias`, belong to the layer that it is part of."""

    def __init__(
        self,
        layer: nn.Module,
        prefix: str,
        shape: int | Sequence[int],
        normalization: str,
        eps: float,
        zero_centered_gamma: bool,
        dtype: torch.dtype | None,
        device: Device,
    ) -> None:
        check_choice("normalization", normalization, NORMS)
        self.prefix, self.eps, self.zero_centered_gamma = prefix, eps, zero_centered_gamma
        self.shape = [shape] if isinstance(shape, int) else list(shape)
        zeros = torch.zeros(self.shape, dtype=dtype, device=device)
        layer.register_parameter(f"{prefix}weight", nn.Parameter(zeros + (0 if zero_centered_gamma else 1)))
        layer.register_parameter(f"{prefix}bias", nn.Parameter(zeros) if normalization == "LayerNorm" else None)

    def apply(self, layer: nn.Module, x: Tensor) -> Tensor:
        weight, bias = getattr(layer, f"{self.prefix}weight"), getattr(layer, f"{self.prefix}bias")
        if list(x.shape[-len(self.shape) :]) != self.shape:
            raise UsageError(
                f"{type(layer).__name__} takes inputs that end in {self.shape}, but got shape {list(x.shape)}"
            )
        # In half precision, 1 + weight would lose what centring on zero is meant to keep.
        wide = self.zero_centered_gamma or x.dtype != weight.dtype
        dtype = torch.promote_types(x.dtype, torch.float32) if wide else x.dtype
        gain = weight.to(dtype) + 1 if self.zero_centered_gamma else weight.to(dtype)
        if bias is None:
            return nn.functional.rms_norm(x.to(dtype), self.shape, gain, self.eps).to(x.dtype)
        return nn.functional.layer_norm(x.to(dtype), self.shape, gain, bias.to(dtype), self.eps).to(x.dtype)


class _NormLayer(Layer):
    normalization: ClassVar[str]

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, unsupported)
        if dtype and params_dtype and dtype != params_dtype:
            raise UsageError("dtype and params_dtype name the same thing, and differ")
        dtype = dtype or params_dtype
        self._norm = Norm(self, "", normalized_shape, self.normalization, eps, zero_centered_gamma, dtype, device)

    def forward(self, input: Tensor) -> Tensor:
        return self._norm.apply(self, input)


class LayerNorm(_NormLayer):
    """`(x - mean) / sqrt(variance + eps) * gain + bias`. The gain is `weight`, or `1 + weight` if zero-centred."""

    normalization = "LayerNorm"


class RMSNorm(_NormLayer):
    """`x / sqrt(mean(x**2) + eps) * gain`. The gain is `weight`, or `1 + weight` if zero-centred."""

    normalization = "RMSNorm"


class L2Normalization(Layer):
    """`x / sqrt(sum(x**2) + eps)` over the last axis."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        return (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + self.eps)).to(input.dtype)


NORMS: dict[str, type[_NormLayer]] = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
