"""Reads the delayed scales in Transformer Engine's `_extra_state`, which is a pickle, without running its code."""

import io
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turbine_te.errors import ArtifactError
from turbine_te.nn.pickles import MAX_BYTES, Called, as_tensor, read_archive, read_pickle
from turbine_te.recipe import DelayedScaling, Format


@dataclass(frozen=True)
class SavedScales:
    recipe: DelayedScaling
    # For each product, by operand: our scale, which is the reciprocal of theirs, and the amax history.
    products: list[dict[str, tuple[Tensor, Tensor]]]


def read_extra_state(key: str, state: Any, products: int) -> SavedScales | None:
    """None if it holds no scales that apply to a layer with that many products."""
    try:
        fields = _read(state)
        if fields is None or "scale_fwd" not in fields:
            return None
        recipe = _recipe(
            vars(fields["recipe"]) if "recipe" in fields else {}, len(as_tensor(fields["amax_history_fwd"]))
        )
        if not products:
            return None  # attention keeps scales that only its FP8 mode uses, and the recipe has refused that mode
        forward, backward = _columns(fields, "fwd", 3 * products), _columns(fields, "bwd", 2 * products)
    except Exception as error:  # a damaged pickle fails in any number of ways
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ArtifactError(f"cannot read Transformer Engine's state in '{key}': {problem[:500]}") from error
    operands = zip(forward[0::3], forward[1::3], backward[0::2], strict=True)
    return SavedScales(recipe, [dict(zip(("input", "weight", "grad"), each, strict=True)) for each in operands])


def _read(state: Any) -> dict[str, Any] | None:
    if state is None or (isinstance(state, Tensor) and not state.numel()):
        return None
    is_archive = isinstance(state, io.BytesIO)  # as Transformer Engine 1 saved it
    if not is_archive and not (isinstance(state, Tensor) and state.dtype == torch.uint8):
        raise ValueError(f"expected a uint8 tensor, but got {getattr(state, 'dtype', type(state).__name__)}")
    if (state.getbuffer().nbytes if is_archive else state.numel()) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    fields = read_archive(state.getvalue()) if is_archive else read_pickle(io.BytesIO(state.cpu().numpy().tobytes()))
    if not isinstance(fields, dict | None):
        raise ValueError(f"expected a dict, but got a {type(fields).__name__}")
    return fields


def _recipe(fields: dict[str, Any], history_length: int) -> DelayedScaling:
    names = ("margin", "amax_compute_algo", "scaling_factor_compute_algo", "fp8_dpa", "fp8_mha")
    # The format is an enum, saved by its name or by its value: the largest number forward and backward.
    format = fields.get("fp8_format")
    value = format.values[0] if isinstance(format, Called) else format
    is_e4m3 = (value.values if isinstance(value, Called) else value) in ("E4M3", (448, 448))
    settings = {name: fields[name] for name in names if name in fields}
    for name, setting in settings.items():
        if not isinstance(setting, int | float | str | None):
            raise ValueError(f"its recipe's {name} is a {type(setting).__name__}, which is not supported")
    return DelayedScaling(
        fp8_format=Format.E4M3 if is_e4m3 else Format.HYBRID, amax_history_len=history_length, **settings
    )


def _columns(fields: dict[str, Any], direction: str, count: int) -> list[tuple[Tensor, Tensor]]:
    scales, history = as_tensor(fields[f"scale_{direction}"]), as_tensor(fields[f"amax_history_{direction}"])
    if scales.shape != (count,) or history.shape[1:] != (count,):
        raise ValueError(
            f"expected {count} {direction} scales, but got shapes {list(scales.shape)} and {list(history.shape)}"
        )
    scales = 1 / scales.float()
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"its {direction} scales are not all positive and finite")
    history = history.float().nan_to_num(0, 0, 0)
    return [(scales[column], history[:, column]) for column in range(count)]
