"""The feed-forward block."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turbine_te.errors import UsageError
from turbine_te.nn.arguments import check_choice, check_sizes, refuse_unsupported
from turbine_te.nn.fp8_layer import Fp8Layer
from turbine_te.nn.layer import Device, Initializer
from turbine_te.nn.linear import together
from turbine_te.nn.norms import Norm

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS = (*_FUNCTIONS, *_GATES, "glu", "clamped_swiglu")
_CLAMPED_DEFAULTS = {"limit": 7.0, "alpha": 1.702, "glu_linear_offset": 1.0}


class LayerNormMLP(Fp8Layer):
    """A norm, a linear map, an activation and another linear map, with no residual.

    A gated activation takes the first half of its input as the gate. Returns the result, then the last bias and the
    normalized input if asked for.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        return_bias: bool = False,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        init_method: Initializer = None,
        output_layer_init_method: Initializer = None,
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported("LayerNormMLP", unsupported)
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        check_choice("activation", activation, ACTIVATIONS)
        defaults = _CLAMPED_DEFAULTS if activation == "clamped_swiglu" else {}
        if unknown := set(activation_params or ()) - set(defaults):
            raise UsageError(f"the activation {activation!r} has no parameter {min(unknown)!r}")
        self.activation, self.activation_params = activation, {**defaults, **(activation_params or {})}
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output

        self._norm = Norm(
            self, "layer_norm_", hidden_size, normalization, eps, zero_centered_gamma, params_dtype, device
        )
        options: dict[str, Any] = {"bias": bias, "dtype": params_dtype, "device": device}
        width = ffn_hidden_size * (1 if activation in _FUNCTIONS else 2)
        self.add_product("fc1_", {"fc1_weight": width}, hidden_size, init_method=init_method, **options)
        self.add_product(
            "fc2_", {"fc2_weight": hidden_size}, ffn_hidden_size, init_method=output_layer_init_method, **options
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        first, second = self.products
        normalized = self._norm.apply(self, inp)
        result = self.multiply(second, self._activate(self.multiply(first, normalized)), with_bias=not self.return_bias)
        bias = [self.bias_of(second)] if self.return_bias else []
        return together(result, *bias, *([normalized] if self.return_layernorm_output else []))

    def _activate(self, x: Tensor) -> Tensor:
        if self.activation in _FUNCTIONS:
            return _FUNCTIONS[self.activation](x)
        gate, linear = x.chunk(2, -1)
        if self.activation == "clamped_swiglu":
            limit, alpha, offset = (self.activation_params[name] for name in _CLAMPED_DEFAULTS)
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(alpha * gate) * (linear.clamp(-limit, limit) + offset)
        return (torch.sigmoid(gate) if self.activation == "glu" else _FUNCTIONS[_GATES[self.activation]](gate)) * linear
