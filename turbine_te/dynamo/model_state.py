"""Reads a module's tensors, and lends the module to the tracer without letting it change."""

import copy
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.proxy import _register_stack_trace_anchor
from torch.utils import _pytree as pytree

from turbine_te.dynamo.tensors import Member, TensorTable
from turbine_te.errors import ExportError


def members(model: nn.Module) -> Iterator[Member]:
    """In the order of `state_dict`, with a tied tensor under each of its names."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (*module._parameters.items(), *module._buffers.items()):
            if nn.parameter.is_lazy(value):
                raise ExportError(f"'{prefix}.{name}' has no shape yet", remedy="call the model once before the export")
            if value is not None:
                yield Member(f"{prefix}.{name}".lstrip("."), value, name not in module._non_persistent_buffers_set)


def enter_tensors(model: nn.Module, tensors: TensorTable, qualifier: str, *, traits: bool = True) -> dict[str, str]:
    """Returns the key of each parameter and buffer, by its name in the model."""
    keys = tensors.add_model(members(model), qualifier, traits=traits)
    for name, key in keys.items():
        if tensors[key].value.is_meta and not tensors[key].persistent and not tensors.is_external(key):
            prefix, _, buffer = name.rpartition(".")
            tensors.change(key, value=_recompute(model, prefix, buffer))
    return keys


def show_in_errors(function: Callable[..., Any]) -> None:
    """torch notes the source lines of functions named `forward` only, and of those that it is told of."""
    _register_stack_trace_anchor(function)


def with_forward(name: str, function: Callable[..., Any], signature: inspect.Signature) -> nn.Module:
    """A module of a class with that name, whose `forward` calls `function` with the module first."""

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    own = inspect.Parameter("_".join(["self", *signature.parameters, ""]), inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])
    return cast(nn.Module, type(name, (nn.Module,), {"forward": forward})())


def tensor_slots(model: nn.Module) -> list[tuple[str, dict[str, Any], str]]:
    """Each parameter's and buffer's name, with the table and the key that hold it."""
    return [
        (f"{prefix}.{key}".lstrip("."), table, key)
        for prefix, module in model.named_modules()
        for table in (module._parameters, module._buffers)
        for key, value in table.items()
        if value is not None
    ]


class Attributes:
    """What the modules' attributes are now, and what the lists, dicts and sets among them hold."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = tensor_slots(model)
        self._saved = [
            (f"{prefix}.{name}".strip("."), container, copy.copy(container))
            for prefix, module in model.named_modules()
            for name, container in [("", vars(module)), *vars(module).items()]
            if type(container) in (dict, OrderedDict, defaultdict, deque, list, set)
        ]

    def changed(self) -> Iterator[str]:
        """Leaves out parameters and buffers that were assigned anew, which tracing follows."""
        followed = {(id(table), key) for _, table, key in self._slots}
        for name, now, then in self._saved:
            if not isinstance(now, dict):
                yield from [name] if list(map(id, now)) != list(map(id, then)) else ()
                continue
            for key in now.keys() | then.keys():
                if now.get(key) is not then.get(key) and (id(now), key) not in followed:
                    yield f"{name.removesuffix('_buffers').rstrip('.')}.{key}".lstrip(".")

    def restore(self, *, tensors: bool = True) -> None:
        kept = [] if tensors else [(table, key, table[key]) for _, table, key in self._slots]
        for _, now, then in self._saved:
            now.clear()
            now.update(then) if isinstance(now, dict | set) else now.extend(then)
        for table, key, value in kept:
            table[key] = value


@contextmanager
def lent(model: nn.Module) -> Iterator[None]:
    """Shows every tensor as a CPU tensor, and afterwards undoes whatever `forward` did to the modules' attributes."""
    attributes = Attributes(model)
    loose = [(name, tensor, tensor._version, tensor.detach().clone()) for name, tensor in _loose_tensors(model)]
    learning = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    stand_ins: dict[int, Any] = {}
    fake_mode = FakeTensorMode()
    try:
        for _, table, key in tensor_slots(model):
            if not table[key].is_cpu:
                table[key] = stand_ins.setdefault(id(table[key]), _cpu_stand_in(table[key], fake_mode))
        yield
    finally:
        attributes.restore()
        for parameter, learns in learning:
            if parameter.requires_grad != learns:
                parameter.requires_grad_(learns)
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
    buffer: torch.Tensor = getattr(module, name)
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
