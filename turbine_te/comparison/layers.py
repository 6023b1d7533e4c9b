"""Where a quantized model loses its accuracy."""

import glob
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm.auto import tqdm

from turbine_te.comparison.eager import module_of, run_eagerly
from turbine_te.comparison.measures import errors
from turbine_te.errors import UsageError
from turbine_te.nn.fp8_layer import Fp8Layer
from turbine_te.ops import blocks
from turbine_te.quantization.convert import is_quantizable

_OUTLIER_FACTOR = 3  # a layer with so many times the median effect stands out
_ROUNDING_ERROR = 0.1  # rounding both operands to E4M3 makes a product about 0.04 off; this much has another cause
_CLIPPED_FROM = 1.001  # times the largest code, which a value that sets its own scale may pass by a rounding

_Forwards = Mapping[nn.Module, Callable[..., Any]]


@dataclass(frozen=True)
class LayerLoss:
    """Of one quantized layer, given the inputs that it has in the reference."""

    name: str
    effect: float  # the error of the model's outputs, with only this layer quantized
    error: float  # of its own output
    saturation: float  # the share of its input values that are clipped
    underflow: float  # the share that become zero


@dataclass(frozen=True)
class LayerReport:
    layers: list[LayerLoss]  # the worst first
    outliers: list[str]  # the names of those that are worth leaving alone
    skip: list[str]  # for `quantize`: the outliers, and the layers that it has left alone already
    loss: float  # the error of the model's outputs
    mended_loss: float  # the same, without the outliers' quantization

    @property
    def advice(self) -> str:
        if not self.outliers:
            return f"No layer stands out: the loss of {self.loss:.2%} is spread over all {len(self.layers)}."
        if len(self.outliers) == len(self.layers):
            return f"Every layer loses more than rounding explains, {self.loss:.2%} in all: check the scales."
        return f"The loss falls from {self.loss:.2%} to {self.mended_loss:.2%} with skip={self.skip}"


def examine_layers(
    model: Callable[..., Any], reference: Callable[..., Any] | None, args: Any, kwargs: Any
) -> LayerReport:
    quantized, original = module_of(model), None if reference is None else module_of(reference)
    if reference is None or quantized is None or original is None:
        raise UsageError("by_layer=True needs the quantized nn.Module, and as reference= the one that it was made from")
    pairs, left_alone = _pair_layers(quantized, original)
    exact = run_eagerly(reference, args, kwargs).outputs

    def loss_with(forwards: _Forwards) -> float:
        with _replaced(forwards):
            return _loss(run_eagerly(model, args, kwargs).outputs, exact)

    def originals(names: Iterable[str]) -> dict[nn.Module, Callable[..., Any]]:
        return {pairs[name][0]: pairs[name][1].forward for name in names}

    layers = []
    for name, (layer, twin) in tqdm(pairs.items(), desc="Examining", unit="layer", leave=False, disable=None):
        probe = _Probe(layer.forward, twin.forward)
        effect = loss_with({**originals(pairs), layer: probe.forward})
        if probe.errors:  # otherwise the model never calls it
            shares = (count / (probe.values or 1) for count in (probe.clipped, probe.flushed))
            layers.append(LayerLoss(name, effect, max(probe.errors), *shares))
    if not layers:
        raise UsageError("by_layer=True needs a model that calls a quantized layer")
    layers.sort(key=lambda each: -each.effect)
    usual = statistics.median_low([each.effect for each in layers if each.effect] or [0])
    outliers = [each.name for each in layers if each.effect > _OUTLIER_FACTOR * usual or each.error > _ROUNDING_ERROR]
    skip = [glob.escape(name) for name in (*outliers, *left_alone)]
    loss = loss_with({})
    return LayerReport(layers, outliers, skip, loss, loss_with(originals(outliers)) if outliers else loss)


def _pair_layers(model: nn.Module, reference: nn.Module) -> tuple[dict[str, tuple[nn.Module, nn.Module]], list[str]]:
    """Each quantized layer with its original, by name; and the names of those that could have been quantized."""
    pairs, left_alone, own = {}, [], dict(model.named_modules(remove_duplicate=False))
    for name, twin in reference.named_modules():
        if not is_quantizable(twin):
            continue
        if name not in own:
            raise UsageError(f"the reference has a layer '{name}', and the model has none of that name")
        products = (product for part in own[name].modules() if isinstance(part, Fp8Layer) for product in part.products)
        if any(product.recipe for product in products):
            pairs[name] = own[name], twin
        else:
            left_alone.append(name)
    return pairs, left_alone


@contextmanager
def _replaced(forwards: _Forwards) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


def _loss(actual: Any, expected: Any) -> float:
    """The largest error among the floating-point results, if there are any."""
    pairs = list(zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True))
    floats = [pair for pair in pairs if isinstance(pair[1], Tensor) and pair[1].is_floating_point()]
    found = (errors(*pair)[0] for pair in floats or pairs)
    return max((math.inf if math.isnan(each) else each for each in found), default=0.0)


class _Probe(TorchDispatchMode):
    """Calls a quantized layer beside its original, and counts the values that its scales cannot hold."""

    def __init__(self, quantized: Callable[..., Any], original: Callable[..., Any]) -> None:
        super().__init__()
        self._quantized, self._original = quantized, original
        self.errors: list[float] = []  # of each call
        self.values = self.clipped = self.flushed = 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            result = self._quantized(*args, **kwargs)
        self.errors.append(_loss(result, self._original(*args, **kwargs)))
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.turbine_te.quantize.default:
            x, scale, block = args[0], args[1], args[2] if len(args) > 2 else None
            scaled = x.float() / blocks.spread(scale, x.shape, block)
            self.values += x.numel()
            self.clipped += int((scaled.abs() > torch.finfo(result.dtype).max * _CLIPPED_FROM).sum())
            self.flushed += int(((result.float() == 0) & (x != 0)).sum())
        return result
