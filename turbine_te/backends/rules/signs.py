"""Functions that depend on the sign of zero."""

import math

import torch
from torch import Tensor


def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    angle = torch.where(rise == run, torch.where(rise == 0, 0.0, math.pi / 4), (rise / run).atan())
    angle = torch.where(is_negative(x), math.pi - angle, angle)
    return torch.where(is_negative(y), -angle, angle)


def is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # the second test finds -0.0
