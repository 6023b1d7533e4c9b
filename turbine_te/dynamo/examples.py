"""Example inputs with their `dynamic_shapes`, from which inputs of other sizes are made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _combine_args, _tree_map_with_path
from torch.utils import _pytree as pytree

Place = tuple[int, int]  # an axis of a tensor, which is counted among the tensors in the order of the inputs


@dataclass
class Examples:
    module: torch.nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    dynamic_shapes: Any
    dims: dict[Place, Any]

    @staticmethod
    def of(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Examples:
        if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        examples = Examples(module, (args, kwargs), dynamic_shapes or None, {})

        def note(index: int, tensor: torch.Tensor, spec: Any) -> Any:
            for axis, dim in spec.items() if isinstance(spec, dict) else enumerate(spec or ()):
                if isinstance(dim, Dim) or getattr(getattr(dim, "type", None), "name", None) in ("AUTO", "DYNAMIC"):
                    if not -tensor.ndim <= axis < tensor.ndim:
                        raise ValueError(
                            f"dynamic_shapes names dimension {axis} of a tensor of shape {list(tensor.shape)}"
                        )
                    examples.dims[index, axis % tensor.ndim] = dim
            return spec

        examples._map_specs(examples._resized({}), note)
        return examples

    @property
    def shapes(self) -> list[torch.Size]:
        return [leaf.shape for leaf in pytree.tree_leaves(self.inputs) if isinstance(leaf, torch.Tensor)]

    def enlarged(self, *, automatic: bool) -> dict[Place, int]:
        """Sizes of at least 2 for the dynamic axes, since torch takes an example's 0 or 1 for a fixed size."""
        sizes, shapes = {}, self.shapes
        families: dict[str, list[Place]] = {}
        for (index, axis), dim in self.dims.items():
            if isinstance(dim, Dim):
                families.setdefault(getattr(dim, "root", dim).__name__, []).append((index, axis))
            elif shapes[index][axis] < 2 and (automatic or dim.type.name == "DYNAMIC"):
                sizes[index, axis] = 2
        for places in families.values():
            # A derived dimension is factor * root + offset.
            maps = {place: getattr(self.dims[place], "fn", int) for place in places}
            roots = {(shapes[index][axis] - fn(0)) / (fn(1) - fn(0)) for (index, axis), fn in maps.items()}
            root = roots.pop()
            if (
                not roots
                and root == int(root)
                and root >= getattr(self.dims[places[0]], "root", self.dims[places[0]]).min
            ):
                while root < 2 or any(fn(root) < 2 for fn in maps.values()):
                    root += 1
                sizes.update({place: fn(int(root)) for place, fn in maps.items()})
        return {(index, axis): size for (index, axis), size in sizes.items() if size != shapes[index][axis]}

    def variation(self, sizes: Mapping[Place, int], fixed: Mapping[Place, int]) -> tuple[Any, Any, Any]:
        """Arguments for `torch.export` with other sizes, of which the `fixed` ones are no longer dynamic."""
        inputs = self._resized({**sizes, **fixed})

        def without_fixed(index: int, tensor: torch.Tensor, spec: Any) -> Any:
            return {axis: dim for (at, axis), dim in self.dims.items() if at == index and (at, axis) not in fixed}

        return *inputs, self._map_specs(inputs, without_fixed)

    def _resized(self, sizes: Mapping[Place, int]) -> Any:
        """New tensors, so that one example given for two arguments does not tie them together."""
        leaves, spec = pytree.tree_flatten(self.inputs)
        positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        for index, position in enumerate(positions):
            shape = [sizes.get((index, axis), size) for axis, size in enumerate(leaves[position].shape)]
            leaves[position] = torch.empty(shape, dtype=leaves[position].dtype, device="cpu")
        return pytree.tree_unflatten(leaves, spec)

    def _map_specs(self, inputs: Any, change: Callable[[int, torch.Tensor, Any], Any]) -> Any:
        if self.dynamic_shapes is None:
            return None
        tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        combined: Any = _combine_args(self.module, *inputs)
        if isinstance(self.dynamic_shapes, tuple | list):
            combined = type(self.dynamic_shapes)(combined.values())

        def visit(_path: Any, leaf: Any, spec: Any) -> Any:
            return change(indices[id(leaf)], leaf, spec) if isinstance(leaf, torch.Tensor) else spec

        return _tree_map_with_path(visit, combined, self.dynamic_shapes, tree_name="inputs")
