"""The Llama that is timed, in plain torch, since the machine that runs it need not have transformers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cuda.workloads import quantized_rows

EPSILON, ROPE_BASE = 1e-5, 500_000.0
_EMBEDDING = "model.embed_tokens.weight"  # also the output head


@dataclass(frozen=True)
class Llama:
    """By default the shape of Llama 3.2 1B, which has 1.24 billion parameters."""

    vocabulary: int = 128_256
    width: int = 2048
    hidden: int = 8192
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    contexts: tuple[int, ...] = (128, 2048)  # the prompts' lengths
    tokens: int = 64  # decoded after each

    @property
    def depth(self) -> int:
        return self.width // self.heads

    @property
    def products(self) -> dict[str, tuple[int, int]]:
        """The prefix of each one's parameters in transformers, and its weight's shape."""
        width, hidden, keys = self.width, self.hidden, self.key_heads * self.depth
        shapes = {"self_attn.q": (width, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
        shapes |= {"self_attn.o": (width, width), "mlp.gate": (hidden, width), "mlp.up": (hidden, width)}
        shapes |= {"mlp.down": (width, hidden)}
        return {f"model.layers.{n}.{name}_proj.": shape for n in range(self.layers) for name, shape in shapes.items()}

    def weights(self, device: str) -> dict[str, Tensor]:
        shapes = {f"{name}weight": shape for name, shape in self.products.items()}
        shapes[_EMBEDDING] = (self.vocabulary, self.width)
        weights = {name: torch.randn(shape, device=device) * shape[1] ** -0.5 for name, shape in shapes.items()}
        norms = [f"layers.{n}.{name}_layernorm" for n in range(self.layers) for name in ("input", "post_attention")]
        weights |= {f"model.{name}.weight": torch.rand(self.width, device=device) + 0.5 for name in (*norms, "norm")}
        return {name: each.bfloat16() for name, each in weights.items()}


class PlainLlama:
    """Has the entry points of `llm.export`. As in fast engines, a layer's queries, keys and values are one product."""

    def __init__(self, shape: Llama, weights: Mapping[str, Tensor], capacity: int, *, compiled: bool) -> None:
        self._shape, self._table, self._norm = shape, weights[_EMBEDDING], weights["model.norm.weight"]
        self._layers = [self._layer(weights, f"model.layers.{number}.", capacity) for number in range(shape.layers)]
        self._positions = torch.arange(capacity, device=self._table.device)
        frequencies = ROPE_BASE ** -(torch.arange(0, shape.depth, 2, device=self._table.device) / shape.depth)
        angles = (self._positions[:, None] * frequencies).repeat(1, 2)
        self._cos, self._sin = angles.cos().to(self._table.dtype), angles.sin().to(self._table.dtype)
        self._length, self._step = 0, None
        if compiled:
            # CUDA graphs would copy every other input on each call, and refuse to write to one.
            held = [each for layer in self._layers for each in layer.values()]
            for tensor in (*held, self._table, self._norm, self._positions, self._cos, self._sin):
                torch._dynamo.mark_static_address(tensor)
            self._step = torch.compile(self._forward, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def reset(self) -> None:
        self._length = 0

    def prefill(self, ids: Tensor) -> Tensor:
        return self._forward(ids, self._advance(ids), self._length, masked=ids.shape[1] > 1)

    def decode(self, ids: Tensor) -> Tensor:
        """A graph has fixed shapes, so it attends to the whole cache under a mask."""
        if self._step is None:
            return self.prefill(ids)
        return self._step(ids, self._advance(ids).clone(), len(self._positions), masked=True)

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight)

    def _advance(self, ids: Tensor) -> Tensor:
        self._length += ids.shape[1]
        return self._positions[self._length - ids.shape[1] : self._length]

    def _layer(self, weights: Mapping[str, Tensor], prefix: str, capacity: int) -> dict[str, Tensor]:
        def joined(*names: str) -> Tensor:
            return torch.cat([weights[f"{prefix}{name}.weight"] for name in names])

        slots = (1, self._shape.key_heads, capacity, self._shape.depth)
        return {
            "first norm": joined("input_layernorm"),
            "qkv": joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "out": joined("self_attn.o_proj"),
            "second norm": joined("post_attention_layernorm"),
            "gate and up": joined("mlp.gate_proj", "mlp.up_proj"),
            "down": joined("mlp.down_proj"),
            "keys": self._table.new_zeros(slots),
            "values": self._table.new_zeros(slots),
        }

    def _forward(self, ids: Tensor, positions: Tensor, length: int, *, masked: bool) -> Tensor:
        shape, x = self._shape, functional.embedding(ids, self._table)
        cos, sin = self._cos[positions], self._sin[positions]
        seen = positions[:, None] >= self._positions[:length] if masked else None

        def normalized(x: Tensor, weight: Tensor) -> Tensor:
            return functional.rms_norm(x, [shape.width], weight, EPSILON)

        def turned(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        for layer in self._layers:
            heads = self._linear(normalized(x, layer["first norm"]), layer["qkv"]).unflatten(-1, (-1, shape.depth))
            q, k, v = heads.transpose(1, 2).split([shape.heads, shape.key_heads, shape.key_heads], 1)
            layer["keys"].index_copy_(2, positions, turned(k))
            layer["values"].index_copy_(2, positions, v)
            attended = _attend(turned(q), layer["keys"][:, :, :length], layer["values"][:, :, :length], seen)
            x = x + self._linear(attended.transpose(1, 2).flatten(2), layer["out"])
            gate, up = self._linear(normalized(x, layer["second norm"]), layer["gate and up"]).chunk(2, -1)
            x = x + self._linear(functional.silu(gate) * up, layer["down"])
        return functional.linear(normalized(x[:, -1], self._norm), self._table)


class RoundedLlama(PlainLlama):
    """Rounds the operands of its layers' products as `turbine_te.quantize` does, to show what FP8 has to lose."""

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        rounded = [codes.float() * scale for codes, scale in map(quantized_rows, (x, weight))]
        return functional.linear(*rounded).to(x.dtype)


def _attend(query: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None) -> Tensor:
    """Given a mask, torch's fused kernels do not split the keys, and one token would leave most of the GPU idle."""
    if seen is None:
        return functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
    stacked = query.reshape(1, keys.shape[1], -1, query.shape[-1])
    scores = (stacked @ keys.mT).float() * query.shape[-1] ** -0.5
    weights = torch.where(seen.repeat(query.shape[1] // keys.shape[1], 1), scores, -torch.inf).softmax(-1)
    return (weights.to(values.dtype) @ values).reshape(query.shape)
