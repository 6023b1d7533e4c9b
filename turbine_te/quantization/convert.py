"""`quantize`: a copy of a model whose linear layers compute in FP8."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from turbine_te.errors import UsageError
from turbine_te.nn import Linear, autocast
from turbine_te.nn.fp8_layer import Fp8Layer
from turbine_te.quantization.attention import QuantizedMultiheadAttention
from turbine_te.quantization.linear import QuantizedLinear, linear_weight
from turbine_te.quantization.names import matches
from turbine_te.recipe import DelayedScaling, Recipe, check_recipe

_Model = TypeVar("_Model", bound=nn.Module)


def quantize(
    model: _Model,
    recipe: Recipe | None = None,
    *,
    calibrate: Iterable[Any] | None = None,
    skip: Sequence[str] | str | None = None,
) -> _Model:
    """Returns a copy of `model` whose linear layers hold FP8 weights and compute in FP8. `model` is left as it was.

    Args:
        model: Any module.
        recipe: By default `DelayedScaling` for a layer that has delayed scales or is calibrated, and otherwise
            `Float8RowwiseScaling`.
        calibrate: Typical inputs, from which delayed scales are set. Each is a tensor, a tuple of arguments or a
            mapping of keywords.
        skip: Patterns for the names of modules to leave alone, such as `"*.down_proj"`. By default a language
            model's output head is left alone, since quantizing it doubles the loss of accuracy.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"quantize takes an nn.Module, but got a {type(model).__name__}")
    check_recipe(recipe)
    if calibrate is not None:
        recipe = recipe or DelayedScaling()
        if not isinstance(recipe, DelayedScaling):
            raise UsageError(f"{type(recipe).__name__} has no scale to calibrate; only DelayedScaling has")
    chosen = _choose(model, skip)
    result, copies = _copy_with_stand_ins(model, chosen)
    layers = [part for each in copies for part in each.modules() if isinstance(part, Fp8Layer)]
    if calibrate is not None:
        _calibrate(result, layers, cast(DelayedScaling, recipe), calibrate)

    tied: dict[Any, tuple[Fp8Layer, Tensor]] = {}  # the weight is kept so that no other takes its address
    for layer in layers:
        if type(layer) is Linear and "weight" in layer._parameters:
            layer.value_dtype, layer.__class__ = cast(Any, layer.weight.dtype), QuantizedLinear
        weight = layer._parameters.get("weight")
        for product in layer.products:
            layer.quantize_weights(product, recipe)
        if weight is not None and not weight.is_meta:
            _tie(layer, tied.setdefault((weight.data_ptr(), weight.shape, weight.stride()), (layer, weight))[0])
    return result


def is_quantizable(layer: nn.Module) -> bool:
    if isinstance(layer, Fp8Layer):
        return all(name in layer._parameters for product in layer.products for name in product.weights)
    is_attention = type(layer).forward is nn.MultiheadAttention.forward and "forward" not in vars(layer)
    return is_attention or linear_weight(layer) is not None


def _choose(model: nn.Module, skip: Sequence[str] | str | None) -> list[nn.Module]:
    named = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if is_quantizable(layer)}
    skipped: set[nn.Module] = set()
    if skip is None:
        owners: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
        skipped.update(owner.get_output_embeddings() for owner in owners)
        skipped.update(layer for name, layer in named.items() if name.rpartition(".")[2] == "lm_head")
    for pattern in [skip] if isinstance(skip, str) else skip or ():
        found = [layer for name, layer in named.items() if matches(pattern, name)]
        if not found:
            raise UsageError(
                f"skip pattern {pattern!r} matches no layer that could be quantized",
                remedy=f"give a whole name, such as {', '.join(map(repr, list(named)[:3]))}; * stands for any text",
            )
        skipped.update(found)
    chosen = [layer for layer in dict.fromkeys(named.values()) if layer not in skipped]
    if not chosen:
        raise UsageError(f"{type(model).__name__} has no linear layer left to quantize")
    return chosen


def _copy_with_stand_ins(model: _Model, chosen: Sequence[nn.Module]) -> tuple[_Model, list[nn.Module]]:
    # Seeding the memo puts each new layer wherever the old one was referred to, and copies none of its weights.
    memo: dict[int, Any] = {}
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, Tensor) and not value.is_leaf:  # weight norm keeps one, and deepcopy refuses it
            memo[id(value)] = value.detach().clone()
    for layer in chosen:
        if isinstance(layer, nn.MultiheadAttention):
            memo[id(layer)] = QuantizedMultiheadAttention(layer)
        elif (weight := linear_weight(layer)) is not None:
            memo[id(layer)] = QuantizedLinear.around(weight, cast(Any, layer.bias))
    replaced = [layer for layer in chosen if id(layer) in memo]
    result = copy.deepcopy(model, memo)
    for layer in replaced:
        _take_over(layer, memo[id(layer)], memo)
    for module in result.modules():
        # Their fused eager paths would go around the new layers.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return result, [memo[id(layer)] for layer in chosen]


def _take_over(layer: nn.Module, new: nn.Module, memo: dict[int, Any]) -> None:
    """Gives a stand-in the hooks and extras that a deep copy of the layer would have."""
    for key, hook in layer._forward_pre_hooks.items():
        # Pruning and weight norm only compute the weight, which is now fixed.
        if not type(hook).__module__.startswith("torch.nn.utils"):
            new.register_forward_pre_hook(
                copy.deepcopy(hook, memo), with_kwargs=key in layer._forward_pre_hooks_with_kwargs
            )
    for key, hook in layer._forward_hooks.items():
        new.register_forward_hook(copy.deepcopy(hook, memo), with_kwargs=key in layer._forward_hooks_with_kwargs)
    if isinstance(new, QuantizedLinear):
        new.is_transposed = not isinstance(layer, nn.Linear)
        new._non_persistent_buffers_set |= layer._non_persistent_buffers_set
        for own, theirs in (
            (vars(new), vars(layer)),
            (new._buffers, layer._buffers),
            (new._parameters, layer._parameters),
        ):
            extras: dict[str, Any] = {
                name: value
                for name, value in theirs.items()
                if not hasattr(new, name) and not name.startswith("weight")
            }
            own.update(copy.deepcopy(extras, memo))
    new.train(layer.training)


def _calibrate(model: nn.Module, layers: Sequence[Fp8Layer], recipe: DelayedScaling, inputs: Iterable[Any]) -> None:
    if isinstance(inputs, Tensor | Mapping | str):
        raise UsageError("calibrate takes an iterable of inputs", remedy="for a single batch, write calibrate=[batch]")
    for layer in layers:
        for product in layer.products:
            layer.forget_scales(product)
    modes, count = {module: module.training for module in model.modules()}, 0
    model.eval()
    with torch.no_grad(), autocast(enabled=False, calibrating=True, recipe=recipe):
        for item in tqdm(inputs, desc="Calibrating", unit="batch"):
            model(**item) if isinstance(item, Mapping) else model(*(item if isinstance(item, tuple | list) else [item]))
            count += 1
    for module, mode in modes.items():
        module.training = mode
    if not count:
        raise UsageError("calibrate holds no input")


def _tie(layer: Fp8Layer, first: Fp8Layer) -> None:
    """Layers that shared a weight share its codes, unless their scales were trained apart."""
    if layer is not first and torch.equal(cast(Tensor, layer.weight_scale), cast(Tensor, first.weight_scale)):
        layer._buffers.update({name: first._buffers[name] for name in ("weight", "weight_scale")})
