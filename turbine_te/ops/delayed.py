"""Delayed scaling: a scale that follows the magnitudes seen on earlier steps."""

import torch
from torch import Tensor

from turbine_te.errors import ExportError, UsageError
from turbine_te.ops import blocks
from turbine_te.ops.quantize import E4M3, check_format, scale_for
from turbine_te.ops.registry import mutating_op


def _advance(
    x: Tensor,
    amax_history: Tensor,
    scale: Tensor,
    margin: int = 0,
    most_recent: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if torch.onnx.is_in_onnx_export():
        raise ExportError(
            "the model updates its delayed scales, and torch.onnx.export would silently drop that state",
            remedy="use turbine_te.aot.export(...).save_onnx(...), or freeze the scales with .eval()",
        )
    dtype = dtype or E4M3  # torch's functionalization would pass any other default on as a number
    check_format(dtype)
    if amax_history.ndim != 1 or not amax_history.numel() or scale.numel() != 1:
        raise UsageError(
            "amax_history must be a vector and scale a single value, "
            f"but their shapes are {list(amax_history.shape)} and {list(scale.shape)}"
        )
    if (amax_history.dtype, scale.dtype) != (torch.float32, torch.float32):
        raise UsageError(f"amax_history and scale must be float32, but are {amax_history.dtype} and {scale.dtype}")
    amax = blocks.finite_amax(x, (0,) * x.ndim).reshape(1)
    window = torch.cat([amax_history[1:], amax]) if len(amax_history) > 1 else amax
    peak = (amax if most_recent else window).amax()
    proposed = (scale_for(peak, dtype) * 2.0**margin).clamp(max=torch.finfo(torch.float32).max)
    # The first slot stands for the step in progress, so it is left empty.
    history = torch.where(torch.arange(len(window), device=window.device) == 0, 0.0, window)
    return scale.clone(), history, torch.where(peak > 0, proposed, scale)


@mutating_op(_advance, mutates=("amax_history", "scale"))
def update_delayed_scale(
    x: Tensor,
    amax_history: Tensor,
    scale: Tensor,
    margin: int = 0,
    most_recent: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns the scale to quantize `x` with, then records `x` and updates `scale` for the next step.

    The history shifts by one, newest last. The new scale is `amax / format maximum * 2**margin`, where amax is the
    largest finite magnitude in the history and `x`, or in `x` alone if `most_recent`. An amax of zero keeps the scale.
    The format is E4M3 unless `dtype` names another.
    """
    current, new_history, new_scale = _advance(x, amax_history, scale, margin, most_recent, dtype)
    amax_history.copy_(new_history)
    scale.copy_(new_scale)
    return current
