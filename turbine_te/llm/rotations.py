"""Rotary positions: how far they reach, and how a cached key is turned to another position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from turbine_te.errors import UsageError
from turbine_te.ops.cache import turned

_FIT = 0.3  # a wrong rotation is off by about 1, and rounding in FP8 by under 0.1


@dataclass(frozen=True, eq=False)
class Rotation:
    frequencies: Tensor  # of the leading pairs of channels; none for a layer without positions
    interleaved: bool  # a pair is two neighbours, rather than one channel from each half

    def angles(self, steps: Any) -> Tensor | None:
        return self.frequencies.float() * steps if len(self.frequencies) else None


def fix_frequencies(model: Any, max_length: int) -> None:
    """Some kinds of rotary positions change with the length, which would outdate every cached key."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind == "longrope":
                parameters = module.config.rope_parameters
                limit = (parameters[layer_type] if layer_type else parameters)["original_max_position_embeddings"]
            elif "dynamic" in str(kind):
                limit = module.original_max_seq_len
            else:
                continue
            if max_length > limit:
                raise UsageError(
                    f"the model's '{kind}' positions change beyond {limit} tokens, which a cache cannot reproduce",
                    remedy=f"pass max_length={limit} or less",
                )
            prefix = f"{layer_type}_" if layer_type else ""
            setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
            module.rope_type = {**module.rope_type, layer_type: "default"} if layer_type else "default"


def frequency_tables(model: nn.Module) -> list[Tensor]:
    return [each for name, each in model.named_buffers() if name.endswith("inv_freq") and each.ndim == 1]


def find_rotations(
    model: nn.Module, early: Sequence[Tensor], late: Sequence[Tensor], steps: int
) -> list[Rotation] | None:
    """Each layer's rotation, from its keys for one text at two offsets. That needs no knowledge of the model's code."""
    candidates = [Rotation(torch.empty(0), interleaved=False)]
    candidates += [Rotation(table, interleaved) for table in frequency_tables(model) for interleaved in (False, True)]
    found = []
    for before, after in zip(early, late, strict=True):
        errors = {
            each: (turned(before, each.angles(steps), each.interleaved) - after).float().norm().item()
            for each in candidates
            if 2 * len(each.frequencies) <= before.shape[-1]
        }
        found.append(best := min(errors, key=errors.__getitem__))
        if not errors[best] <= _FIT * after.float().norm().item():
            return None
    return found if any(len(each.frequencies) for each in found) else None
