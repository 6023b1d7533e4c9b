"""An op's arguments, as its schema has them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from turbine_te.recipe import FP8_DTYPES

_FLOATS = (*FP8_DTYPES, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
# By the numbers with which a schema spells a default.
_DTYPES = {
    torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta")): dtype
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *_FLOATS)
}


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments, defaults included."""
    named = {}
    for place, argument in enumerate(op._schema.arguments):
        value = args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        named[argument.name] = (
            _DTYPES[value] if type(value) is int and "ScalarType" in str(argument.real_type) else value
        )
    return named


def by_position(op: OpOverload, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The `args` and `kwargs` for a function whose parameters need not have the schema's names."""
    keywords = [argument.name for argument in op._schema.arguments if argument.kwarg_only]
    return [each for name, each in named.items() if name not in keywords], {name: named[name] for name in keywords}
