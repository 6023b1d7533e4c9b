"""The rules that reduce what torch.export captures to the few ops that back ends handle. One file a family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from turbine_te.dynamo.decompositions import (
    constants,
    convolutions,
    counting,
    elementwise,
    factorizations,
    gradients,
    indexing,
    masks,
    matrices,
    pooling,
    products,
    reductions,
    resampling,
    scans,
    scatters,
    slices,
    sorting,
    special,
    stock,
    views,
)

aten = torch.ops.aten

# Back ends have kernels or native spellings for these, and take them apart only where they have none.
KEPT_WHOLE = (
    aten.linear.default,
    aten.scaled_dot_product_attention.default,
    aten.layer_norm.default,
    aten.rms_norm.default,
    aten.silu.default,
    aten.max_pool1d.default,
    aten.max_pool2d.default,
    aten.max_pool3d.default,
    aten.grid_sampler_2d.default,
)
_NEVER_DECOMPOSED = (aten.item.default, aten._assert_async.msg)
_FAMILIES = (
    *(constants, convolutions, counting, elementwise, factorizations, gradients, indexing, masks, matrices),
    *(pooling, products, reductions, resampling, scans, scatters, slices, sorting, special, views),
)


class Decompositions(Mapping[Any, Callable[..., Any]]):
    """The given rules, then ours, then torch's. Where a rule returns NotImplemented, the next one is tried."""

    def __init__(self, *rules: Mapping[Any, Callable[..., Any]], keep: Sequence[Any] = ()) -> None:
        self._tables = (*rules, *(family.RULES for family in _FAMILIES))
        self._keep = {*keep, *_NEVER_DECOMPOSED}
        self._rules: dict[Any, Callable[..., Any]] = {}

    def __getitem__(self, op: Any) -> Callable[..., Any]:
        if not isinstance(op, OpOverload) or op in self._keep:
            raise KeyError(op)
        if op not in self._rules:
            # Another package's op exists only once that package is imported, so its rule goes by its name.
            found = [table[key] for table in self._tables for key in (op, op.name()) if key in table]
            if op in stock.rules():
                found.append(stock.rules()[op])
            elif op._can_decompose() and not op._schema.is_mutable:
                found.append(op.decompose)
            if not found:
                raise KeyError(op)
            self._rules[op] = _first_that_applies(found) if len(found) > 1 else found[0]
        return self._rules[op]

    def __iter__(self) -> Iterator[Any]:
        return iter({op: None for table in (*self._tables, stock.rules()) for op in table if op in self})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _first_that_applies(rules: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        results = (rule(*args, **kwargs) for rule in rules)
        return next((result for result in results if result is not NotImplemented), NotImplemented)

    return apply
