"""Calls a model so that the call leaves no trace in it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from turbine_te.dynamo.caches import with_plain_caches
from turbine_te.dynamo.model_state import Attributes
from turbine_te.dynamo.tensors import same_bits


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
        if isinstance(now, Tensor) and not same_bits(now, before):
            outputs[f"argument{pytree.keystr(path[1:])}"] = now
    return outputs


def module_of(model: Callable[..., Any]) -> nn.Module | None:
    """The module that it is, or is a method of."""
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else None


def run_eagerly(model: Callable[..., Any], args: Any, kwargs: Any) -> Outcome:
    attributes, watcher = Attributes(module_of(model) or nn.Module()), _Watcher()

    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher.spare((args, kwargs))
        with watcher:
            return model(*args, **kwargs)

    try:
        with torch.no_grad():
            return Outcome(outcome_of(watched, args, kwargs), watcher.dtypes)
    finally:
        watcher.undo_writes()
        attributes.restore()


class _Watcher(TorchDispatchMode):
    """Notes the types that ops compute in, and what the memory that they write to held before."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self._own: set[int] = set()  # the storages that the call made or got
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def spare(self, values: Any) -> None:
        """Writes to these need no undoing."""
        self._own.update(each.untyped_storage()._cdata for each in _tensors(values) if each.layout == torch.strided)

    def undo_writes(self) -> None:
        for storage, content in self._saved.values():
            storage.copy_(content)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):  # control flow, whose bodies write to nothing
            result = op(*args, **kwargs)
            self.dtypes.update(each.dtype for each in _tensors(result))
            return result
        for place, argument in enumerate(op._schema.arguments):
            # Norms write to their statistics without saying so.
            if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                for tensor in _tensors(args[place] if place < len(args) else kwargs.get(argument.name)):
                    if (key := (storage := tensor.untyped_storage())._cdata) not in self._own:
                        self._own.add(key)
                        self._saved[key] = storage, storage.clone()
        result = op(*args, **kwargs)
        if all(each.alias_info is None for each in op._schema.returns):
            self.spare(result)
            self.dtypes.update(each.dtype for each in _tensors(result))
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, Tensor)]
