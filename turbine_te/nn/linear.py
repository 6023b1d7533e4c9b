"""Linear layers.

`is_first_microbatch` only tells Transformer Engine that it may reuse a quantized weight; the result is the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te.errors import UsageError
from turbine_te.nn.arguments import check_sizes, refuse_unsupported
from turbine_te.nn.fp8_layer import Fp8Layer
from turbine_te.nn.layer import Device, Initializer
from turbine_te.nn.norms import Norm

Split = Sequence[str] | Mapping[str, int] | None


class Linear(Fp8Layer):
    """`x @ weight.T + bias`, or with `return_bias` the product and the bias apart.

    `parameters_split` divides the rows among parameters `<name>_weight` and `<name>_bias`: equally for a sequence of
    names, or by a mapping from names to row counts.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        *,
        init_method: Initializer = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parameters_split: Split = None,
        device: Device = None,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported(type(self).__name__, {"sequence_parallel": sequence_parallel, **unsupported})
        check_sizes(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features, self.return_bias = in_features, out_features, return_bias
        rows = _rows(parameters_split, out_features)
        self.add_product("", rows, in_features, bias=bias, init_method=init_method, dtype=params_dtype, device=device)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **unsupported: Any) -> Any:
        refuse_unsupported("Linear.forward", unsupported)
        return together(*self._project(inp))

    def extra_repr(self) -> str:
        (product,) = self.products
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={bool(product.biases)}"
        return sizes + (f", recipe={type(product.recipe).__name__}" if product.recipe else "")

    def _project(self, x: Tensor) -> list[Tensor | None]:
        result = self.multiply(self.products[0], x, with_bias=not self.return_bias)
        return [result, self.bias_of(self.products[0])] if self.return_bias else [result]


class LayerNormLinear(Linear):
    """A norm and then a linear map. Returns the result, then the bias and the normalized input if asked for."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, params_dtype=params_dtype, device=device, **options)
        self.return_layernorm_output = return_layernorm_output
        self._norm = Norm(
            self, "layer_norm_", in_features, normalization, eps, zero_centered_gamma, params_dtype, device
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **unsupported: Any) -> Any:
        refuse_unsupported("LayerNormLinear.forward", unsupported)
        normalized = self._norm.apply(self, inp)
        return together(*self._project(normalized), *([normalized] if self.return_layernorm_output else []))


class GroupedLinear(Fp8Layer):
    """Consecutive groups of rows, of the sizes in `m_splits`, each meet a weight and scales of their own."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        init_method: Initializer = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        **unsupported: Any,
    ) -> None:
        super().__init__()
        refuse_unsupported("GroupedLinear", unsupported)
        check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.return_bias = return_bias
        options: dict[str, Any] = {"bias": bias, "init_method": init_method, "dtype": params_dtype, "device": device}
        for group in range(num_gemms):
            self.add_product(f"gemm{group}_", {f"weight{group}": out_features}, in_features, **options)

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor, is_first_microbatch: bool | None = None) -> Any:
        rows = inp.reshape(-1, inp.shape[-1])
        if len(m_splits) != self.num_gemms:
            raise UsageError(f"m_splits must have {self.num_gemms} entries, but has {len(m_splits)}")
        sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        groups = zip(self.products, rows.split(sizes), strict=True)
        result = torch.cat([self.multiply(product, x, with_bias=not self.return_bias) for product, x in groups])
        result = result.reshape(*inp.shape[:-1], self.out_features)
        return (result, [self.bias_of(product) for product in self.products]) if self.return_bias else result


def together(*results: Tensor | None) -> Any:
    return results[0] if len(results) == 1 else results


def _rows(split: Split, total: int) -> dict[str, int]:
    if split is None:
        return {"weight": total}
    sizes = dict(split) if isinstance(split, Mapping) else {name: total // len(split) for name in split}
    if isinstance(split, str) or sum(sizes.values()) != total or min(sizes.values()) < 1:
        raise UsageError(f"parameters_split={split!r} does not divide {total} rows")
    return {f"{name.rstrip('_')}_weight": size for name, size in sizes.items()}
