"""One matrix product in FP8, forward and backward."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from turbine_te import ops
from turbine_te.recipe import DelayedScaling, Recipe, Scaling

E4M3 = torch.float8_e4m3fn


class Operand(NamedTuple):
    values: Tensor
    scale: Tensor | None = None
    block: tuple[int, ...] | None = None


def quantized(
    values: Tensor, scaling: Scaling | None, scale: Tensor | None = None, dtype: torch.dtype = E4M3
) -> Operand:
    """`scale` is given unless the scaling is dynamic. Values that are already codes stay as they are."""
    if scaling is None:
        return Operand(values)
    if scale is None:
        block = scaling.block or (0,) * values.ndim
        scale = ops.dynamic_scale(values, block, dtype, scaling.power_of_two, scaling.amax_bound)
    codes = values if values.dtype == E4M3 else ops.quantize(values, scale, scaling.block, dtype)
    return Operand(codes, scale, scaling.block)


@dataclass(frozen=True)
class DelayedState:
    """The buffers behind one operand's delayed scale."""

    scale: Tensor
    history: Tensor

    def use(self, values: Tensor, recipe: DelayedScaling, *, update: bool, dtype: torch.dtype = E4M3) -> Tensor:
        if not update:
            return self.scale
        length = recipe.amax_history_len
        history = self.history if length == len(self.history) else self.history[-length:]
        most_recent = recipe.amax_compute_algo == "most_recent"
        return ops.update_delayed_scale(values.detach(), history, self.scale, recipe.margin, most_recent, dtype)

    def calibrate(self, values: Tensor, recipe: DelayedScaling) -> None:
        """Widens the scale to cover these values as well as all before, however many there were."""
        seen = torch.cat([values.detach().float().reshape(-1), self.history])
        ops.update_delayed_scale(seen, self.history, self.scale, recipe.margin)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    dtype: torch.dtype  # of the result
    input_scale: Tensor | None
    weight_scale: Tensor | None
    gradient: DelayedState | None
    update: bool


def fp8_product(x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    activations = plan.recipe.activations
    if activations and activations.block and len(activations.block) == 2 and x.ndim != 2:  # tiles span all the rows
        return fp8_product(x.reshape(-1, x.shape[-1]), weight, bias, plan).reshape(*x.shape[:-1], len(weight))
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Product.apply(x, weight, bias, plan)  # type: ignore[no-any-return]
    return _forward(x, weight, bias, plan)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    left = quantized(x, plan.recipe.activations, plan.input_scale)
    return _multiply(left, quantized(weight, plan.recipe.weights, plan.weight_scale), plan.dtype, bias)


def _multiply(left: Operand, right: Operand, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    return ops.scaled_matmul(left.values, right.values, left.scale, right.scale, bias, left.block, right.block, dtype)


class _Product(torch.autograd.Function):
    """It spans both quantization and product, since autograd would cast a gradient to FP8 between the two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.plan = plan  # saved tensors may not change before the backward pass, and scales do if a layer is used twice
        ctx.bias_dtype = None if bias is None else bias.dtype
        return _forward(x, weight, bias, plan)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        plan: Plan = ctx.plan
        recipe, rows = plan.recipe, gradient.reshape(-1, gradient.shape[-1])
        for_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if ctx.needs_input_grad[2] else None
        for_x: Tensor | None = None
        for_weight: Tensor | None = None
        if weight.dtype == E4M3 or recipe.activations is None:
            # Fixed codes cannot be quantized again along the other axis, so the gradient meets their values.
            codes, scale, block = quantized(weight, recipe.weights, plan.weight_scale)
            values = ops.dequantize(codes, cast(Tensor, scale), block)
            for_x = _multiply(Operand(rows), Operand(values.T), x.dtype).reshape(x.shape)
            inputs = Operand(x.reshape(-1, x.shape[-1]).T)
            for_weight = _multiply(Operand(rows.T), inputs, weight.dtype) if ctx.needs_input_grad[1] else None
            return for_x, for_weight, for_bias, None

        # Blocks lie along the sum, which here runs over other axes, so each operand is quantized anew.
        scale = None
        if plan.gradient is not None and isinstance(recipe, DelayedScaling):
            scale = plan.gradient.use(rows, recipe, update=plan.update, dtype=recipe.gradient_dtype)
        if ctx.needs_input_grad[0]:
            left = quantized(rows, recipe.activations, scale, recipe.gradient_dtype)
            for_x = _multiply(left, quantized(weight.T, recipe.weights, plan.weight_scale), x.dtype).reshape(x.shape)
        if ctx.needs_input_grad[1]:
            left = quantized(rows.T, recipe.activations, scale, recipe.gradient_dtype)
            inputs = quantized(x.reshape(-1, x.shape[-1]).T, recipe.activations, plan.input_scale)
            for_weight = _multiply(left, inputs, weight.dtype)
        return for_x, for_weight, for_bias, None
