"""The key-value caches that transformers models return, which are objects that torch.export cannot take apart."""

from typing import Any

from torch.utils import _pytree as pytree


def with_plain_caches(output: Any) -> Any:
    """Each cache becomes a tuple with the keys and values of each layer, followed by those of its cross-attention."""
    has_cache = any(_layers(leaf) is not None for leaf in pytree.tree_leaves(output))
    return (
        pytree.tree_map(lambda leaf: leaf if (layers := _layers(leaf)) is None else layers, output)
        if has_cache
        else output
    )


def _layers(cache: Any) -> tuple[Any, ...] | None:
    if not any(kind.__module__ == "transformers.cache_utils" for kind in type(cache).__mro__):
        return None
    if hasattr(cache, "cross_attention_cache"):
        own, cross = _layers(cache.self_attention_cache), _layers(cache.cross_attention_cache)
        return None if own is None or cross is None else tuple(map(tuple.__add__, own, cross))
    if not all(hasattr(layer, "keys") and not hasattr(layer, "conv_states") for layer in cache.layers):
        return None
    return tuple((layer.keys, layer.values) for layer in cache.layers)
