"""Reads a module's tensors, and lends the module to the tracer without letting it change."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError


def enter_tensors(model: nn.Module, tensors: TensorTable) -> None:
    """In the order of `state_dict`, so that a tied tensor's key is its first name there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (*module._parameters.items(), *module._buffers.items()):
            if value is None:
                continue
            persistent = name not in module._non_persistent_buffers_set
            if value.is_meta and not persistent:
                value = _recompute(model, prefix, name)
            tensors.add(f"{prefix}.{name}" if prefix else name, value, persistent=persistent)


@contextmanager
def lent(model: nn.Module) -> Iterator[None]:
    """Shows every tensor as a CPU tensor, and afterwards undoes whatever `forward` did to the modules' attributes."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    containers = [
        (value, copy.copy(value))
        for _, attributes in saved
        for value in attributes.values()
        if type(value) in (dict, OrderedDict, defaultdict, list, set)
    ]
    loose = [(name, tensor, tensor._version, tensor.detach().clone()) for name, tensor in _loose_tensors(model)]
    stand_ins: dict[int, Any] = {}
    fake_mode = FakeTensorMode()
    try:
        for module, _ in saved:
            for table in (module._parameters, module._buffers):
                for name, value in table.items():
                    if value is not None and not value.is_cpu:
                        table[name] = stand_ins.setdefault(id(value), _cpu_stand_in(value, fake_mode))
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        for container, content in containers:
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)
        # The tracer lets a write to such a tensor happen for real.
        written = [(name, tensor, content) for name, tensor, version, content in loose if tensor._version != version]
        for _, tensor, content in written:
            tensor.detach().copy_(content)
        if written:
            raise ExportError(
                f"the model writes to '{written[0][0]}', which is neither a parameter nor a buffer",
                remedy="make it state with register_buffer",
            )


def _loose_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that modules hold as plain attributes."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            for leaf in pytree.tree_leaves(value) if isinstance(value, torch.Tensor | list | tuple | dict) else ():
                if isinstance(leaf, torch.Tensor) and id(leaf) not in registered and not leaf.is_inference():
                    yield f"{prefix}.{name}".lstrip("."), leaf


def _cpu_stand_in(value: torch.Tensor, fake_mode: FakeTensorMode) -> torch.Tensor:
    with fake_mode:
        stand_in = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
        return nn.Parameter(stand_in, value.requires_grad) if isinstance(value, nn.Parameter) else stand_in


def _recompute(model: nn.Module, prefix: str, name: str) -> torch.Tensor:
    """The value of a meta buffer that no checkpoint holds, if the model can compute it; or else the meta buffer.

    Models from transformers compute such buffers in `_init_weights`. Two runs from different contents must agree,
    which shows that it wrote every element and drew no random number.
    """
    module = model.get_submodule(prefix)
    buffer = module.get_buffer(name)
    steps = prefix.split(".") if prefix else []
    owners = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    initialize = next((owner._init_weights for owner in owners if hasattr(owner, "base_model_prefix")), None)
    if initialize is None:
        return buffer
    values = []
    for fill in (0, 1):
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
            scratch = copy.deepcopy(module)
            for other in scratch._non_persistent_buffers_set & scratch._buffers.keys():
                if (old := scratch._buffers[other]) is not None:
                    scratch._buffers[other] = torch.full(old.shape, fill, dtype=old.dtype)
            torch.default_generator.manual_seed(fill)
            initialize(scratch)  # type: ignore[operator]
        values.append(scratch.get_buffer(name))
    return values[0] if not values[0].is_meta and torch.equal(*values) else buffer
