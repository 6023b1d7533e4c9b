"""Runs a transformers model with its attention handed to us, through its own registry of attention functions."""

import copy
import inspect
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from turbine_te.errors import ExportError, UsageError

_NAME = "turbine_te_cache"
# What attention functions are passed for other implementations' sake, and which does not change the result.
_IGNORED = {
    "dropout",
    "position_ids",
    "use_cache",
    "cache_position",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "is_causal",
}


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are `[1, tokens, heads, depth]`."""

    layer: int
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int  # 0 for none
    soft_cap: float


class _Current(threading.local):
    def __init__(self) -> None:
        self.attend: Callable[..., Tensor] | None = None


_current = _Current()


def adapted(model: Any) -> nn.Module:
    """A copy that shares the model's tensors, since choosing its attention changes a model and its configuration."""
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise UsageError(
            f"expected a transformers causal language model, but got a {type(model).__name__}",
            remedy="load it with AutoModelForCausalLM",
        )
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise ExportError(f"{type(model).__name__} has layers of the kind {min(others)}, which the cache cannot serve")
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}).eval()
    twin.set_attn_implementation(_NAME)
    return twin  # type: ignore[no-any-return]


def last_logits(model: Any, ids: Tensor, positions: Tensor, attend: Callable[[AttentionCall], Tensor]) -> Tensor:
    """`attend` computes each layer's attention, in the order of the layers."""
    config, layers = model.config.get_text_config(), itertools.count()

    def attention(
        query: Tensor, key: Tensor, value: Tensor, scaling: Any = None, softcap: Any = None, **rest: Any
    ) -> Tensor:
        layer = next(layers)
        window = rest.pop("sliding_window") if "sliding_window" in rest else _window(config, layer)
        if unknown := [name for name, each in rest.items() if isinstance(each, Tensor) and name not in _IGNORED]:
            raise ExportError(
                f"the attention of {type(model).__name__} takes '{unknown[0]}', which the cache cannot serve"
            )
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        tensors = (each.transpose(1, 2) for each in (query, key, value))
        return attend(AttentionCall(layer, *tensors, float(scale), window or 0, float(softcap or 0)))  # type: ignore[call-arg,arg-type]

    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    outer, _current.attend = _current.attend, attention
    try:
        logits: Tensor = model(input_ids=ids, position_ids=positions[None], use_cache=False, **options).logits[:, -1]
    finally:
        _current.attend = outer
    if (attended := next(layers)) != config.num_hidden_layers:
        raise ExportError(
            f"{type(model).__name__} has {config.num_hidden_layers} layers, "
            f"but {attended} of them attend through transformers' AttentionInterface"
        )
    return logits


def _window(config: Any, layer: int) -> int | None:
    """For a model that tells only its mask."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None


def _attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> Any:
    assert _current.attend
    return _current.attend(query, key, value, attention_mask=attention_mask, **options), None


AttentionInterface.register(_NAME, _attention)
