"""From the core of a graph to a loaded artifact, through `aot.export` and the cache."""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from turbine_te import aot
from turbine_te.errors import ArtifactError
from turbine_te.runtime import LoadedModel, arrays, load
from turbine_te.runtime.model import read_manifest
from turbine_te.runtime.parameters import write_archive
from turbine_te.torch_compile.cache import cached_path
from turbine_te.torch_compile.split import Core


def build(
    core: Core, args: Sequence[Any], held: Collection[int], *, target: str, threads: int, for_these_sizes: bool
) -> LoadedModel:
    """The result has the values of the `held` arguments, and takes the others.

    It may serve fewer sizes than the graph does. With `for_these_sizes` it is sure to be traced at those of `args`.
    """
    inputs = [_described(each, axes, for_these_sizes) for each, axes in zip(args, core.dynamic_axes, strict=True)]
    cached = cached_path(core.module, repr((inputs, core.dynamic_axes, sorted(held))), target)
    with tempfile.TemporaryDirectory() as name, torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        folder = Path(name)
        if cached and cached.exists():
            with suppress(ArtifactError):  # a damaged entry is made again
                return _load(cached, args, folder, threads)
        path = cached or folder / "graph.vmfb"
        _export(core, args, held).compile(path, target=target)
        return _load(path, args, folder, threads)


def _described(value: Any, dynamic_axes: Collection[int] | None, with_sizes: bool) -> Any:
    if dynamic_axes is None:
        return value if with_sizes or type(value) is not int else int
    return value.dtype, [size for axis, size in enumerate(value.shape) if with_sizes or axis not in dynamic_axes]


class _WithWeights(nn.Module):
    """Each weight is named by its position among the graph's inputs, and has no value."""

    def __init__(self, core: Core, args: Sequence[Any], held: Collection[int]) -> None:
        super().__init__()
        self.core, self.count = core.module, len(args)
        for place in sorted(held):
            self.register_buffer(
                f"input{place}", torch.empty(args[place].shape, dtype=args[place].dtype, device="meta")
            )

    def forward(self, *inputs: Any) -> Any:
        given, names = iter(inputs), (f"input{place}" for place in range(self.count))
        return self.core(*(getattr(self, name) if hasattr(self, name) else next(given) for name in names))


def _export(core: Core, args: Sequence[Any], held: Collection[int]) -> aot.ExportOutput:
    taken = [place for place in range(len(args)) if place not in held]
    shapes = tuple(_dynamic_shape(args[place], core.dynamic_axes[place]) for place in taken)
    return aot.export(
        _WithWeights(core, args, held),
        args=[args[place] for place in taken],
        dynamic_shapes=(shapes,) if any(shapes) else None,
        external_params=True,
    )


def _dynamic_shape(value: Any, axes: Collection[int] | None) -> Any:
    if not isinstance(value, Tensor):
        return Dim.AUTO if type(value) is int else None
    # TorchDynamo makes graphs of their own for sizes of 0 and 1.
    return {axis: Dim.AUTO(min=2) for axis in axes or () if value.shape[axis] >= 2}


def _load(path: Path, args: Sequence[Any], folder: Path, threads: int) -> LoadedModel:
    names = [tensor.names[0] for tensor in read_manifest(path).tensors]
    if not names:
        return load(path, threads=threads)
    # NumPy gets copies, since lending it a weight would count as a write.
    values = {name: arrays.from_torch(args[int(name.removeprefix("input"))].detach().clone()) for name in names}
    write_archive(params := folder / "weights.irpa", values)
    del values
    return load(path, params, threads)
