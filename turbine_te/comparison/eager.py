"""Calls a model so that the call leaves no trace in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from turbine_te.dynamo.caches import with_plain_caches
from turbine_te.dynamo.model_state import Attributes


@dataclass
class Outcome:
    outputs: dict[str, Any]  # by their paths, and then the tensor arguments that the call wrote to
    dtypes: set[torch.dtype]  # that it computed values in


def outcome_of(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The function gets copies of the arguments."""
    given = pytree.tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs))
    results = pytree.tree_flatten_with_path(with_plain_caches(function(*given[0], **given[1])))[0]
    outputs = {
        f"output{pytree.keystr(path)}": leaf.clone() if isinstance(leaf, Tensor) else leaf for path, leaf in results
    }
    for (path, now), before in zip(
        pytree.tree_flatten_with_path(given)[0], pytree.tree_leaves((args, kwargs)), strict=True
    ):
        if isinstance(now, Tensor) and not torch.equal(_bits(now), _bits(before)):
            outputs[f"argument{pytree.keystr(path[1:])}"] = now
    return outputs


def run_eagerly(model: Callable[..., Any], args: Any, kwargs: Any) -> Outcome:
    owner = getattr(model, "__self__", model)
    with _restoring(owner if isinstance(owner, nn.Module) else nn.Module()), _Watcher() as watcher, torch.no_grad():
        outputs = outcome_of(lambda *args, **kwargs: watcher.call(model, args, kwargs), args, kwargs)
    watcher.undo_writes()
    return Outcome(outputs, watcher.dtypes)


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    attributes = Attributes(model)
    try:
        yield
    finally:
        attributes.restore()


class _Watcher(TorchDispatchMode):
    """Notes the types that ops compute in, and what the memory that they write to held before."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self._is_on = False
        self._own: set[int] = set()  # the storages that the call made or got
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def call(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._is_on = True
        try:
            return model(*args, **kwargs)
        except BaseException:
            self._is_on = False
            self.undo_writes()
            raise
        finally:
            self._is_on = False

    def undo_writes(self) -> None:
        for storage, content in self._saved.values():
            storage.copy_(content)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(op._schema.arguments):
            # Norms write to their statistics without saying so.
            is_written = (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
            if is_written and self._is_on:
                for tensor in pytree.tree_leaves(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if tensor is not None and (key := (storage := tensor.untyped_storage())._cdata) not in self._own:
                        self._own.add(key)
                        self._saved[key] = storage, storage.clone()
        result = op(*args, **kwargs)
        tensors = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        if all(each.alias_info is None for each in op._schema.returns):
            self._own.update(each.untyped_storage()._cdata for each in tensors if each.layout == torch.strided)
            self.dtypes.update(each.dtype for each in tensors if self._is_on)
        return result


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)
