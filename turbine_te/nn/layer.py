"""What all layers share: Transformer Engine's checkpoints load, and casts spare the buffers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from turbine_te.nn.extra_state import read_extra_state

Device = torch.device | str | None
Initializer = Callable[[Tensor], Any] | None


class Layer(nn.Module):
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._take_extra_state(state, prefix, state.pop(f"{prefix}_extra_state", None))
        super()._load_from_state_dict(state, prefix, *args)

    def _take_extra_state(self, state: dict[str, Any], prefix: str, extra_state: Any) -> None:
        """Turns it into ordinary entries of `state`."""
        read_extra_state(f"{prefix}_extra_state", extra_state, products=0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes, scales and frequencies follow the model to another device, but never to another type."""

        def keep_type(tensor: Tensor) -> Tensor:
            is_own = any(tensor is buffer for buffer in self._buffers.values())
            if is_own and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(keep_type, recurse)
        return self
