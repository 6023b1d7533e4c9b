"""Groups the products that read the same rows, so that one kernel can compute them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import sliced_columns
from turbine_te.backends.iree.kernel_calls.product import Product
from turbine_te.dynamo.nodes import argument_key, value_of
from turbine_te.dynamo.passes.fold_constants import is_static
from turbine_te.dynamo.passes.mark_narrow_weights import fits_bfloat16
from turbine_te.dynamo.program import STORED
from turbine_te.dynamo.sizes import same_shape

aten = torch.ops.aten
_VIEWS = (aten.permute.default, aten.reshape.default, aten.slice.Tensor, aten._to_copy.default)


@dataclass(frozen=True)
class Part:
    """Some columns of a product, and the node that has them."""

    product: Product
    columns: range
    node: Node

    @property
    def stored_as(self) -> torch.dtype:
        weight = self.product.weight
        return torch.bfloat16 if fits_bfloat16(weight.values) else weight.example.dtype


def grouped(products: dict[Node, Product]) -> Iterator[list[Part]]:
    """Each group's weights are moved ahead of its first product."""
    groups: dict[Hashable, list[Part]] = defaultdict(list)
    starts: dict[Hashable, Node] = {}
    for node, product in products.items():
        x, weight, parts = product.x, product.weight, _parts(node, product)
        chains = [_from_stored(each) for each in (weight.values, weight.scale, product.bias) if each]
        kind = (x.values, x.scale, argument_key(x.block), product.dtype, product.scale_depth, weight.scale is None)
        key = (*kind, weight.example.dtype, parts[0].stored_as) if all(chains) else node
        start = starts.setdefault(key, node)
        for view in (each for chain in chains for each in chain if each > start):
            start.prepend(view)
        groups[key] += parts
    yield from groups.values()


def _parts(node: Node, product: Product) -> list[Part]:
    """A layer whose result is only cut into pieces, as a joint one for query, key and value is, yields those."""
    last = node
    while len(last.users) == 1 and (user := next(iter(last.users))).target is aten.reshape.default:
        if not same_shape(value_of(user).shape[-1:], [product.columns]):
            break
        last = user
    pieces = {user: sliced_columns(user) or range(0) for user in sorted(last.users)}
    is_cut = pieces and all(each and each.step == 1 for each in pieces.values())
    if is_cut and sum(map(len, pieces.values())) <= product.columns:
        return [Part(product, columns, user) for user, columns in pieces.items()]
    return [Part(product, range(product.columns), node)]


def _from_stored(node: Any) -> list[Node]:
    """The stored tensor and the fixed views of it that lead to the node, if that is all that does."""
    chain = [node]
    while chain[0].target in _VIEWS and is_static(chain[0]):
        chain.insert(0, chain[0].args[0])
    return chain if STORED in chain[0].meta else []
