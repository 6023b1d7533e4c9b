"""What is timed, and torch's way of doing the same work.

A call of a module has a fixed cost that would hide a single kernel, so those are timed many to a call, with each of a
few inputs meeting each of several others.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
WIDTH, HEADS, TOKENS = 4096, 32, 4096
STACKED = 8  # layers in one call


def _random(*shape: int, dtype: torch.dtype, device: str) -> Tensor:
    return (torch.randn(shape, device=device) * (64 if dtype == E4M3 else 1)).to(dtype)


@dataclass(frozen=True)
class Products:
    rows: int
    size: int  # of the square weights
    x_dtype: torch.dtype = E4M3
    weight_dtype: torch.dtype = E4M3
    block: int | None = None
    counts: tuple[int, int] = (8, 8)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.size**2

    def operands(self, device: str) -> tuple[Any, ...]:
        blocks, runs = (
            (self.size // self.block, self.size // (128 if self.block == 128 else 1)) if self.block else (1, self.size)
        )
        return (
            [_random(self.rows, self.size, dtype=self.x_dtype, device=device) for _ in range(self.counts[0])],
            [_random(self.size, self.size, dtype=self.weight_dtype, device=device) for _ in range(self.counts[1])],
            torch.rand(self.rows, blocks, device=device) if self.x_dtype == E4M3 else None,
            torch.rand(runs, blocks, device=device) if self.weight_dtype == E4M3 else None,
        )

    def peers(self, xs: list[Tensor], weights: list[Tensor], x_scale: Any, weight_scale: Any) -> dict[str, Any]:
        halves = [[each.bfloat16() for each in tensors] for tensors in (xs, weights)]
        peers = {"torch, bfloat16": lambda: each_pair(functional.linear, *halves)}
        if self.x_dtype == E4M3 and not self.block:
            one = torch.ones((), device="cuda")
            for name, scales in {"row": (x_scale, weight_scale.T), "tensor": (one, one)}.items():
                peers[f"torch._scaled_mm, {name} scales"] = lambda scales=scales: each_pair(
                    lambda x, weight: torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16), xs, weights
                )
        return peers


@dataclass(frozen=True)
class Attentions:
    depth: int
    causal: bool
    counts: tuple[int, int] = (4, 8)

    @property
    def flops(self) -> int:
        return 4 * TOKENS**2 * WIDTH // (2 if self.causal else 1)

    def operands(self, device: str) -> tuple[Any, ...]:
        shape = (1, WIDTH // self.depth, TOKENS, self.depth)
        return tuple([_random(*shape, dtype=torch.bfloat16, device=device) for _ in range(n)] for n in self.counts)

    def attend(self, queries: list[Tensor], keys: list[Tensor]) -> list[Tensor]:
        return each_pair(
            lambda q, k: functional.scaled_dot_product_attention(q, k, k, is_causal=self.causal), queries, keys
        )

    def peers(self, *operands: Any) -> dict[str, Any]:
        return {"torch, bfloat16": lambda: self.attend(*operands)}


def each_pair(
    work: Callable[[Tensor, Tensor], Tensor], left: Sequence[Tensor], right: Sequence[Tensor]
) -> list[Tensor]:
    """The last row of each result, so that the results need not be kept."""
    return [work(*pair).flatten(0, -2)[-1] for pair in itertools.product(left, right)]


KERNELS = {
    "FP8 product 4096": Products(4096, 4096),
    "FP8 product 8192": Products(8192, 8192, counts=(4, 4)),
    "FP8 product 4096, one to a call": Products(4096, 4096, counts=(1, 1)),
    "FP8 product 4096, blocks of 128": Products(4096, 4096, block=128),
    "FP8 product 4096, blocks of 32": Products(4096, 4096, block=32, counts=(4, 4)),
    "FP8 weights 4096": Products(4096, 4096, torch.bfloat16),
    "bfloat16 product 4096": Products(4096, 4096, torch.bfloat16, torch.bfloat16),
    "FP8 product, 256 rows by 4096": Products(256, 4096, counts=(8, 16)),
    "FP8 product, 1 row by 8192": Products(1, 8192, counts=(8, 16)),
    "causal attention, heads of 128": Attentions(128, causal=True),
    "attention, heads of 64": Attentions(64, causal=False),
}

# The parameters of a `TransformerLayer` with fused, uninterleaved projections.
PRODUCTS = {
    "self_attention.layernorm_qkv.": (3 * WIDTH, WIDTH),
    "self_attention.proj.": (WIDTH, WIDTH),
    "layernorm_mlp.fc1_": (4 * WIDTH, WIDTH),
    "layernorm_mlp.fc2_": (WIDTH, 4 * WIDTH),
}
_NORMS = ("self_attention.layernorm_qkv.layer_norm_", "layernorm_mlp.layer_norm_")


def layer_weights(device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {}
    for name, (rows, columns) in PRODUCTS.items():
        weights[f"{name}weight"] = torch.randn(rows, columns, device=device) * columns**-0.5
        weights[f"{name}bias"] = torch.randn(rows, device=device) * 0.1
    for name in _NORMS:
        weights[f"{name}weight"], weights[f"{name}bias"] = torch.rand(2, WIDTH, device=device) + 0.5
        weights[f"{name}bias"] = weights[f"{name}bias"] - 1
    return {name: each.to(dtype) for name, each in weights.items()}


def in_fp8(weights: Mapping[str, Tensor], products: Iterable[str]) -> dict[str, Tensor]:
    """As `turbine_te.quantize` stores them."""
    stored = dict(weights)
    for name in products:
        stored[f"{name}weight"], stored[f"{name}weight_scale"] = quantized_rows(weights[f"{name}weight"])
    return stored


def quantized_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and each row's scale."""
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).clamp(-448, 448).to(E4M3), scale


def plain_layer(x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """That layer in plain torch, on `[1, tokens, width]`."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}weight"], weights[f"{name}bias"]

    qkv, out, up, down = map(pair, PRODUCTS)
    projected = functional.linear(functional.layer_norm(x, [WIDTH], *pair(_NORMS[0])), *qkv)
    heads = projected.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), *out)
    hidden = functional.linear(functional.layer_norm(x, [WIDTH], *pair(_NORMS[1])), *up)
    return x + functional.linear(functional.gelu(hidden, approximate="tanh"), *down)
