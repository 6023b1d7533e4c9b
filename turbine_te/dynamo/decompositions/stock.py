"""Torch's own rules: those down to Core ATen, and some beyond."""

from functools import cache

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from turbine_te.dynamo.rewrite import Rules

aten = torch.ops.aten
_BEYOND_CORE = (
    aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit,
    aten.addmv,
    aten.dist,
    aten.narrow_copy,
    aten.native_layer_norm,
    aten.permute_copy,
    aten.unbind_copy,
    *(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d, aten._upsample_nearest_exact1d),
    *(aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d),
    *(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d),
)


@cache
def rules() -> Rules:
    core = _core_aten_decompositions_post_autograd()
    pure = {op: rule for op, rule in core.items() if not op._schema.is_mutable}  # type: ignore[attr-defined]
    return {**pure, **get_decompositions(_BEYOND_CORE)}
