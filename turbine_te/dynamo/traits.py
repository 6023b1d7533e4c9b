"""What a user may note on a tensor for export to read."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_ATTRIBUTE = "_turbine_te_external"


@dataclass
class ExternalTensorTrait:
    """Keeps a tensor out of the module, which then reads it from a parameter file. An empty scope means `model`."""

    external_scope: str
    external_name: str

    def set(self, tensor: torch.Tensor) -> None:
        setattr(tensor, _ATTRIBUTE, self)

    @staticmethod
    def get(tensor: torch.Tensor) -> ExternalTensorTrait | None:
        return getattr(tensor, _ATTRIBUTE, None)
