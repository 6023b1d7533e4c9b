"""The base of layers that hold matrix products: their weights, their scales, and the choice of precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from turbine_te.errors import ExportError, UsageError
from turbine_te.nn.context import ambient, scale_holders
from turbine_te.nn.extra_state import read_extra_state
from turbine_te.nn.layer import Device, Initializer, Layer
from turbine_te.nn.product import E4M3, DelayedState, Plan, fp8_product, quantized
from turbine_te.ops.quantize import scale_for
from turbine_te.recipe import DelayedScaling, Float8RowwiseScaling, Recipe

_OPERANDS = ("input", "weight", "grad")
_DEFAULT_RECIPE, _DEFAULT_DELAYED = Float8RowwiseScaling(), DelayedScaling()
_INIT_STD = 0.023


@dataclass
class Product:
    """Where one product's tensors are in its layer. Its weight may be split by rows among several parameters."""

    prefix: str  # of its scale buffers
    weights: tuple[str, ...]
    biases: tuple[str, ...]
    recipe: Recipe | None = None  # set once the weights are FP8 codes
    delayed: DelayedScaling = _DEFAULT_DELAYED  # the settings that its delayed scales were last used with
    # A tracer cannot read the buffers, so what they held at the last look is kept here.
    has_scales: bool = False
    unset: tuple[str, ...] = ()
    last_used: dict[str, Tensor] = field(default_factory=dict)  # by operand, for activation checkpointing


class Fp8Layer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.products: list[Product] = []
        scale_holders.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        scale_holders.add(self)

    def add_product(
        self,
        prefix: str,
        rows: Mapping[str, int],
        in_features: int,
        *,
        bias: bool,
        init_method: Initializer,
        dtype: torch.dtype | None,
        device: Device,
    ) -> None:
        """`rows` gives each weight's name and height. Its bias has the same name, with `bias` for `weight`."""
        whole = torch.empty(sum(rows.values()), in_features, dtype=dtype, device=device)
        with torch.no_grad():
            (init_method or (lambda weight: nn.init.normal_(weight, std=_INIT_STD)))(whole)
        biases = ["bias".join(name.rsplit("weight", 1)) for name in rows]
        for name, part in zip(rows, whole.split(list(rows.values())), strict=True):
            self._parameters[name] = nn.Parameter(part.clone() if len(rows) > 1 else whole)
        for name, height in zip(biases, rows.values(), strict=True):
            self.register_parameter(name, nn.Parameter(whole.new_zeros(height)) if bias else None)
        self.products.append(product := Product(prefix, tuple(rows), tuple(biases) if bias else ()))
        for name, value in _unset_scales(product, whole.device).items():
            self.register_buffer(name, value)
        self.inspect_scales()

    def multiply(self, product: Product, x: Tensor, *, with_bias: bool = True) -> Tensor:
        weight, bias = self._joined(product.weights), self.bias_of(product) if with_bias else None
        assert weight is not None
        if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
            raise UsageError(f"{type(self).__name__} takes {weight.shape[1]} features, but got shape {list(x.shape)}")
        under_autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
        if not x.is_floating_point():
            raise UsageError(f"{type(self).__name__} takes floating-point inputs, but got {x.dtype}")
        if x.dtype != weight.dtype and product.recipe is None and not under_autocast:
            raise UsageError(f"the input is {x.dtype}, but the parameters of {type(self).__name__} are {weight.dtype}")

        recipe = self._recipe(product)
        if ambient.calibrating:
            self._calibrate(product, x, weight, recipe)
            if product.recipe is None:
                recipe = None
        if recipe is None:
            return nn.functional.linear(x, weight, bias)
        dtype = torch.get_autocast_dtype(x.device.type) if under_autocast else x.dtype
        return fp8_product(x, weight, bias, self._plan(product, recipe, x, weight, dtype))

    def bias_of(self, product: Product) -> Tensor | None:
        return self._joined(product.biases)

    def quantize_weights(self, product: Product, recipe: Recipe | None) -> None:
        """Switches FP8 on for good: the weights become codes, and scales that the recipe has no use for go."""
        self.inspect_scales()
        recipe = recipe or (product.delayed if product.has_scales else _DEFAULT_RECIPE)
        weight, scale = cast(Tensor, self._joined(product.weights)).detach(), None
        if isinstance(recipe, DelayedScaling):
            state = self._state(product, "weight", recipe)
            if "weight" in product.unset or weight.is_meta:
                state.calibrate(weight, recipe)
            scale = state.scale
            self._state(product, "input", recipe)
        codes, scale, _ = quantized(weight, recipe.weights, scale)
        self.hold_codes(product, recipe, codes, cast(Tensor, scale))

    def hold_codes(
        self, product: Product, recipe: Recipe, codes: Tensor, scale: Tensor, input_scale: Tensor | None = None
    ) -> None:
        heights = [len(cast(Tensor, self._parameters.pop(name))) for name in product.weights]
        for name in _unset_scales(product, "meta"):
            if not (isinstance(recipe, DelayedScaling) and name.startswith(f"{product.prefix}input_")):
                del self._buffers[name]
        for name, part in zip(product.weights, codes.split(heights), strict=True):
            self._buffers[name] = part.clone() if len(heights) > 1 else codes
        self._buffers[f"{product.prefix}weight_scale"] = scale
        if input_scale is not None:
            self._buffers[f"{product.prefix}input_scale"] = input_scale
        product.recipe = recipe
        self.inspect_scales()

    def forget_scales(self, product: Product) -> None:
        self._buffers.update(_unset_scales(product, cast(Tensor, self._parameters[product.weights[0]]).device))
        self.inspect_scales()

    def inspect_scales(self) -> None:
        """Notes which delayed scales were never set: those that are still 1, with nothing in their history."""
        for product in self.products:
            operands = [each for each in _OPERANDS[:2] if f"{product.prefix}{each}_amax_history" in self._buffers]
            states = {each: self._state(product, each) for each in operands}
            if any(type(state.scale) is not Tensor for state in states.values()):
                continue  # a tracer's stand-ins
            known = {each: state for each, state in states.items() if not state.scale.is_meta}
            product.unset = tuple(each for each, state in known.items() if state.scale == 1 and not state.history.any())
            product.has_scales = len(product.unset) < len(known) if known else product.has_scales

    def train(self, mode: bool = True) -> Self:
        self.inspect_scales()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Memory that takes the place of a meta tensor holds anything, which must not pass for trained scales."""
        were_meta = {name for name, buffer in self._buffers.items() if buffer is not None and buffer.is_meta}
        super()._apply(fn, recurse)
        for product in self.products:
            for name in were_meta & _unset_scales(product, "meta").keys():
                self._buffers[name] = torch.full_like(cast(Tensor, self._buffers[name]), name.endswith("_scale"))
        self.inspect_scales()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) and any(
            name in each.weights and each.recipe for each in vars(self).get("products", ())
        ):
            raise UsageError(f"'{name}' holds FP8 codes, and cannot be tied to or replaced by a parameter")
        super().__setattr__(name, value)

    def _recipe(self, product: Product) -> Recipe | None:
        if product.recipe is not None:
            return product.recipe
        if not (ambient.enabled or ambient.calibrating):
            return None
        if ambient.recipe is not None:
            return ambient.recipe
        if not torch.compiler.is_compiling():
            self.inspect_scales()
        return product.delayed if product.has_scales or ambient.calibrating else _DEFAULT_RECIPE

    def _plan(self, product: Product, recipe: Recipe, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Plan:
        is_fixed = product.recipe is not None
        weight_scale = self._buffer(product, "weight_scale") if is_fixed else None
        if not isinstance(recipe, DelayedScaling):
            is_static = recipe.activations is not None and recipe.activations.source == "static"
            return Plan(
                recipe, dtype, self._buffer(product, "input_scale") if is_static else None, weight_scale, None, False
            )

        update = (self.training or recipe.update_in_eval) and not ambient.calibrating
        if update:
            _note_use(product, recipe)
        elif product.unset and torch.compiler.is_exporting():
            raise ExportError(
                f"the delayed {' and '.join(product.unset)} scales of a {type(self).__name__} were never set, "
                "and an export in eval mode would freeze them",
                remedy="calibrate: run typical inputs under turbine_te.autocast(calibrating=True), or pass calibrate= "
                "to turbine_te.quantize. After setting scales by hand, call .eval()",
            )
        input_scale = self._delayed_scale(product, "input", x, recipe, update=update)
        if is_fixed:
            return Plan(recipe, dtype, input_scale, weight_scale, None, update)
        weight_scale = self._delayed_scale(product, "weight", weight, recipe, update=update)
        return Plan(recipe, dtype, input_scale, weight_scale, self._state(product, "grad", recipe), update)

    def _delayed_scale(
        self, product: Product, operand: str, values: Tensor, recipe: DelayedScaling, *, update: bool
    ) -> Tensor:
        state = self._state(product, operand, recipe)
        if not update or torch.compiler.is_compiling():
            return state.use(values, recipe, update=update)
        # A forward pass inside a backward one is a recomputation, which must repeat the step and not take another.
        if torch._C._current_graph_task_id() == -1 or operand not in product.last_used:
            product.last_used[operand] = state.use(values, recipe, update=True)
        return product.last_used[operand]

    def _calibrate(self, product: Product, x: Tensor, weight: Tensor, recipe: Recipe | None) -> None:
        if isinstance(recipe, DelayedScaling):  # the others have nothing to record
            self._state(product, "input", recipe).calibrate(x, recipe)
            if product.recipe is None:
                self._state(product, "weight", recipe).calibrate(weight, recipe)
            _note_use(product, recipe)

    def _state(self, product: Product, operand: str, recipe: DelayedScaling | None = None) -> DelayedState:
        history = self._buffer(product, f"{operand}_amax_history")
        if recipe is not None and recipe.amax_history_len > len(history):
            if torch.compiler.is_compiling():
                raise UsageError(
                    f"a history longer than {len(history)} needs one eager call before the layer is traced"
                )
            history = nn.functional.pad(history, (recipe.amax_history_len - len(history), 0))
            self._buffers[f"{product.prefix}{operand}_amax_history"] = history
        return DelayedState(self._buffer(product, f"{operand}_scale"), history)

    def _buffer(self, product: Product, name: str) -> Tensor:
        return cast(Tensor, self._buffers[product.prefix + name])

    def _joined(self, names: tuple[str, ...]) -> Tensor | None:
        parts = [cast(Tensor, self._buffers[name]) if name in self._buffers else getattr(self, name) for name in names]
        return None if not parts else parts[0] if len(parts) == 1 else torch.cat(parts)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """torch would cast values to codes, or codes to values, without their scale."""
        for product in self.products:
            for key in (prefix + name for name in product.weights):
                if key in state and (state[key].dtype == E4M3) != (product.recipe is not None):
                    order = "load it first, and then call quantize" if product.recipe else "call quantize first"
                    args[-1].append(f"'{key}' is {state[key].dtype}, and this layer's is not: {order}")
                    return
        super()._load_from_state_dict(state, prefix, *args)
        self.inspect_scales()

    def _take_extra_state(self, state: dict[str, Any], prefix: str, extra_state: Any) -> None:
        saved = read_extra_state(f"{prefix}_extra_state", extra_state, len(self.products))
        for index, product in enumerate(self.products):
            weight = state.get(prefix + product.weights[0])
            if product.recipe is None and (weight is not None or saved):
                # Weights that come without scales must not keep those of the weights that they replace.
                entries = _unset_scales(product, "cpu" if weight is None else weight.device)
                if saved:
                    product.delayed = saved.recipe
                    entries.update(_saved_scales(product, saved.products[index], saved.recipe))
                if not any(prefix + name in state for name in entries):
                    state.update({prefix + name: value for name, value in entries.items()})
            for name in (f"{product.prefix}{operand}_amax_history" for operand in _OPERANDS):
                own, given = self._buffers.get(name), state.get(prefix + name)
                if own is not None and given is not None and given.ndim == 1 and given.shape != own.shape:
                    self._buffers[name] = own.new_zeros(given.shape)


def inspect_scales(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Fp8Layer):
            layer.inspect_scales()


def _note_use(product: Product, recipe: DelayedScaling) -> None:
    if not torch.compiler.is_exporting():
        product.delayed, product.has_scales, product.unset = recipe, True, ()


def _unset_scales(product: Product, device: Device) -> dict[str, Tensor]:
    """They exist from the start, because a tracer cannot add buffers."""
    entries = {}
    for operand in _OPERANDS:
        entries[f"{product.prefix}{operand}_scale"] = torch.ones((), dtype=torch.float32, device=device)
        history = torch.zeros(_DEFAULT_DELAYED.amax_history_len, dtype=torch.float32, device=device)
        entries[f"{product.prefix}{operand}_amax_history"] = history
    return entries


def _saved_scales(
    product: Product, saved: Mapping[str, tuple[Tensor, Tensor]], recipe: DelayedScaling
) -> dict[str, Tensor]:
    entries = {}
    for operand, (scale, history) in saved.items():
        # Transformer Engine's calibration records an amax in the first slot, and leaves the scale at 1.
        if scale == 1 and history[0] > 0:
            scale = scale_for(history.max(), recipe.gradient_dtype if operand == "grad" else E4M3) * 2.0**recipe.margin
        padding = max(0, _DEFAULT_DELAYED.amax_history_len - len(history))
        entries[f"{product.prefix}{operand}_scale"] = scale
        entries[f"{product.prefix}{operand}_amax_history"] = nn.functional.pad(history, (padding, 0)).contiguous()
    return entries
