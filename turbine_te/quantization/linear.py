"""What stands in for an ordinary linear layer."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from turbine_te import ops
from turbine_te.nn import Linear


class QuantizedLinear(Linear):
    """Its `state_dict` holds the codes as `weight`, beside `weight_scale`."""

    value_dtype: torch.dtype
    is_transposed = False  # it stands in for a layer whose weight is `[in, out]`

    @classmethod
    def around(cls, weight: Tensor, bias: Tensor | None) -> Self:
        """A layer that is yet to be quantized. Until then it borrows `weight`, which it never writes to."""
        layer = cls(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
        layer._parameters["weight"] = nn.Parameter(weight.detach(), requires_grad=False)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer.value_dtype = weight.dtype
        layer.forget_scales(layer.products[0])
        return layer

    @property
    def codes(self) -> Tensor:
        return cast(Tensor, self._buffers["weight"])

    @property
    def weight(self) -> Tensor:
        """The values that the codes stand for. Models read a layer's weight, or cast their activations to its type."""
        recipe = self.products[0].recipe
        if recipe is None:
            return cast(Tensor, self._parameters["weight"])
        values = ops.dequantize(self.codes, cast(Tensor, self.weight_scale), recipe.weights.block, self.value_dtype)
        return values.T if self.is_transposed else values

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]  # named as in nn.Linear
        return super().forward(input, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.value_dtype = fn(cast(Tensor, self.weight_scale).new_empty(0, dtype=self.value_dtype)).dtype
        return super()._apply(fn, recurse)


def linear_weight(layer: nn.Module) -> Tensor | None:
    """The `[out, in]` weight of a torch or transformers layer that does nothing but a linear map."""
    kind = type(layer)
    if "forward" in vars(layer):
        return None
    if kind.__name__ in ("Conv1D", "FalconLinear") and kind.__module__.startswith("transformers."):
        return cast(Tensor, layer.weight if isinstance(layer, nn.Linear) else layer.weight.T)
    # nn.MultiheadAttention reads its output layer's weight and never calls the layer.
    if kind.forward is nn.Linear.forward and kind is not NonDynamicallyQuantizableLinear:
        return cast(Tensor, layer.weight)
    return None
