"""The models and tensors that procedures reach. Tracing follows only those that the traced module holds."""

import torch
from torch import nn

from turbine_te.dynamo.model_state import enter_tensors, members
from turbine_te.dynamo.tensors import StoredTensor, TensorTable
from turbine_te.nn.fp8_layer import inspect_scales


class Closure:
    def __init__(self, tensors: TensorTable) -> None:
        self.tensors = tensors
        self.keys: set[str] = set()
        self._models: list[nn.Module] = []
        self._modules: set[nn.Module] = set()

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._modules

    def add_model(self, model: nn.Module) -> None:
        if model not in self:
            inspect_scales(model)
            self.keys.update(enter_tensors(model, self.tensors, type(model).__name__, traits=False).values())
            self._models.append(model)
            self._modules.update(model.modules())

    def add_tensor(self, tensor: torch.Tensor) -> None:
        name = f"tensor{len(self.tensors)}"
        self.keys.add(self.tensors.key_of(tensor) or self.tensors.add(name, StoredTensor((name,), tensor, False)))

    def attach(self, host: nn.Module) -> dict[str, str]:
        """Makes them all part of `host`, and returns the key of each tensor by its name there."""
        host.models = nn.ModuleList(self._models)
        keys = {name: key for name, value, _ in members(host) if (key := self.tensors.key_of(value))}
        for number, key in enumerate(sorted(self.keys - set(keys.values()))):
            value, keys[f"tensor{number}"] = self.tensors[key].value, key
            if isinstance(value, nn.Parameter):
                host.register_parameter(f"tensor{number}", value)
            else:
                host.register_buffer(f"tensor{number}", value)
        return keys
