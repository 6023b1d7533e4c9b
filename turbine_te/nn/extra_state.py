"""Reads the delayed scales in Transformer Engine's `_extra_state`, which is a pickle, without running its code."""

import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turbine_te.errors import ArtifactError
from turbine_te.recipe import DelayedScaling, Format

MAX_BYTES = 64 * 1024 * 1024  # a history of 1,024 steps takes 20 KiB for each product


@dataclass(frozen=True)
class SavedScales:
    recipe: DelayedScaling
    # For each product, by operand: our scale, which is the reciprocal of theirs, and the amax history.
    products: list[dict[str, tuple[Tensor, Tensor]]]


def read_extra_state(key: str, state: Any, products: int) -> SavedScales | None:
    """None if it holds no scales that apply to a layer with that many products."""
    try:
        fields = _unpickle(state)
        if fields is None or "scale_fwd" not in fields:
            return None
        recipe = _recipe(vars(fields["recipe"]) if "recipe" in fields else {}, len(fields["amax_history_fwd"]))
        if not products:
            return None  # attention keeps scales that only its FP8 mode uses, and the recipe has refused that mode
        forward, backward = _columns(fields, "fwd", 3 * products), _columns(fields, "bwd", 2 * products)
    except Exception as error:  # a damaged pickle fails in any number of ways
        raise ArtifactError(f"cannot read Transformer Engine's state in '{key}': {error}") from error
    operands = zip(forward[0::3], forward[1::3], backward[0::2], strict=True)
    return SavedScales(recipe, [dict(zip(("input", "weight", "grad"), each, strict=True)) for each in operands])


def _unpickle(state: Any) -> dict[str, Any] | None:
    if state is None or (isinstance(state, Tensor) and not state.numel()):
        return None
    is_archive = isinstance(state, io.BytesIO)  # as Transformer Engine 1 saved it
    if not is_archive and not (isinstance(state, Tensor) and state.dtype == torch.uint8):
        raise ValueError(f"expected a uint8 tensor, but got {getattr(state, 'dtype', type(state).__name__)}")
    if (state.getbuffer().nbytes if is_archive else state.numel()) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    content = state.getvalue() if is_archive else state.cpu().numpy().tobytes()
    fields = _load_tensors(content) if is_archive else _Unpickler(io.BytesIO(content)).load()
    return None if fields is None else dict(fields)


def _load_tensors(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _Unpickler(pickle._Unpickler):
    """Every name that a pickle may use leads to a harmless stand-in, made anew so that the pickle cannot alter it."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "transformer_engine":
            return type(name, (_Fields,), {})
        stand_ins = {
            # torch's own function of this name unpickles without restriction.
            "torch.storage._load_from_bytes": lambda content: _load_tensors(content),
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: _view(
                storage, offset, size, stride
            ),
            "collections.OrderedDict": lambda: OrderedDict(),
            "builtins.getattr": lambda _, member: member,  # some versions of Python name an enum's member this way
        }
        if f"{module}.{name}" not in stand_ins:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not loaded")
        return stand_ins[f"{module}.{name}"]


class _Fields:
    values: tuple[Any, ...]

    def __new__(cls, *values: Any) -> "_Fields":
        instance = super().__new__(cls)
        instance.values = values
        return instance


def _view(storage: Any, offset: int, size: Any, stride: Any) -> Tensor:
    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset)


def _recipe(fields: dict[str, Any], history_length: int) -> DelayedScaling:
    names = ("margin", "amax_compute_algo", "scaling_factor_compute_algo", "fp8_dpa", "fp8_mha")
    # The format is an enum, saved by its name or by its value: the largest number forward and backward.
    format = fields.get("fp8_format")
    value = format.values[0] if isinstance(format, _Fields) else format
    is_e4m3 = (value.values if isinstance(value, _Fields) else value) in ("E4M3", (448, 448))
    settings = {name: fields[name] for name in names if name in fields}
    return DelayedScaling(
        fp8_format=Format.E4M3 if is_e4m3 else Format.HYBRID, amax_history_len=history_length, **settings
    )


def _columns(fields: dict[str, Any], direction: str, count: int) -> list[tuple[Tensor, Tensor]]:
    scales, history = fields[f"scale_{direction}"], fields[f"amax_history_{direction}"]
    if scales.shape != (count,) or history.shape[1:] != (count,) or history.numel() > MAX_BYTES // 4:
        raise ValueError(
            f"expected {count} {direction} scales, but got shapes {list(scales.shape)} and {list(history.shape)}"
        )
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"its {direction} scales are not all positive and finite")
    history = history.float().nan_to_num(0, 0, 0)
    return [(1 / scales[column].float(), history[:, column]) for column in range(count)]
