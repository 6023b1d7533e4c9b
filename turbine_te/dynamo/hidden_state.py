"""Finds state that tracing would silently freeze: attributes that `forward` changes and a later call depends on."""

import copy
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils import _pytree as pytree

from turbine_te.dynamo.model_state import Attributes, lent, tensor_slots
from turbine_te.dynamo.sizes import same_shape
from turbine_te.errors import ExportError


@contextmanager
def watching(model: nn.Module) -> Iterator[set[str]]:
    """Around a trace of a lent model: yields a set that gains the names of the attributes that the call changes.

    It also turns each assignment to a buffer into a write, since torch follows only those of the outermost module.
    """
    watcher = _Watcher(model)
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attribute")  # whether that matters is decided here
        stack.enter_context(model.register_forward_pre_hook(watcher.start))
        stack.enter_context(model.register_forward_hook(watcher.finish))
        stack.enter_context(register_module_buffer_registration_hook(watcher.own_value))
        yield watcher.changed


class _Watcher:
    def __init__(self, model: nn.Module) -> None:
        self.changed: set[str] = set()
        self._model, self._modules = model, set(model.modules())
        self._tensors: list[tuple[str, dict[str, Any], str, torch.Tensor, torch.UntypedStorage]] = []
        # torch counts buffers that are None when it locates an assigned one, and so would write to another tensor.
        for key in [key for key, value in model._buffers.items() if value is None]:
            vars(model)[key] = model._buffers.pop(key)

    def start(self, *_: Any) -> None:
        self._attributes = Attributes(self._model)
        self._tensors = [
            (name, table, key, table[key], table[key].untyped_storage())
            for name, table, key in tensor_slots(self._model)
        ]

    def own_value(self, module: nn.Module, key: str, value: Any) -> Any:
        """A copy, so that buffers may swap their values or take an input's."""
        is_new = value is not None and value is not module._buffers.get(key)
        return value.clone() if is_new and self._tensors and module in self._modules else None

    def finish(self, *_: Any) -> None:
        self.changed.update(self._attributes.changed())
        for name, table, key, old, storage in self._tensors:
            if old.untyped_storage() is not storage:
                raise ExportError(
                    f"the model assigns to '{name}.data', which tracing cannot follow", remedy="use copy_"
                )
            if (new := table.get(key)) is not old:
                if new is None or new.dtype != old.dtype or not same_shape(new.shape, old.shape):
                    raise ExportError(
                        f"the model gives '{name}' another shape or type, and an artifact's state keeps both",
                        remedy="allocate it at its largest size, and write into that",
                    )
                table[key] = old.copy_(new)


def refuse_hidden_state(model: nn.Module, inputs: Any, changed: Collection[str], written: Collection[str]) -> None:
    """Most such attributes are caches or logs. Calling the model twice, with and without its changes, tells."""
    if not changed or not all(table[key].is_cpu for _, table, key in tensor_slots(model)):
        return

    def call() -> list[Any]:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), inputs)
        leaves = pytree.tree_leaves(model(*args, **kwargs))
        return [leaf.clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf) for leaf in leaves]

    def second_call(*, forget: bool) -> list[Any]:
        with lent(model), torch.no_grad():
            for name, table, key in tensor_slots(model):
                table[key] = copy.deepcopy(table[key]) if name in written else table[key]
            attributes = Attributes(model)
            call()
            if forget:
                attributes.restore(tensors=False)
            return call()

    try:
        torch.testing.assert_close(second_call(forget=False), second_call(forget=True), equal_nan=True)
    except Exception as error:
        raise ExportError(
            f"forward changes {', '.join(map(repr, sorted(changed)))}, and a second call depends on that: {error}",
            remedy="keep such state in a buffer that holds a tensor from the start",
        ) from error
