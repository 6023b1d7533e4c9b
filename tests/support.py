"""Helpers and independent references that the tests share."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from turbine_te import recipe
from turbine_te.backends.iree.targets import resolve_target
from turbine_te.runtime import machine

NUMPY_FORMATS = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.float8_e5m2: ml_dtypes.float8_e5m2}


def _target(name):
    target, here = resolve_target(name), machine.cpu_features()
    runs = target.architecture == machine.architecture() and all(here.get(each, True) for each in target.features)
    return pytest.param(name, marks=pytest.mark.skipif(not runs, reason=f"this CPU cannot run {name}"))


# One target for each form of the kernels. Cooper Lake has bfloat16 products but no byte tables.
TARGETS = [_target(name) for name in ("x86-64-v4-bf16", "cooperlake", "x86-64-v4", "x86-64-v3", "x86-64-v2", "aarch64")]


class Call(nn.Module):
    """A module made of a function, which gets the module first if there are parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.has_parts = function, bool(parts)
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.has_parts else self.function(*inputs)


def mlp(width=8, hidden=16, out=4):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, out)).eval()


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same(run, model, *args, **kwargs):
    """Calls both on their own copies of the inputs, and compares the results and what became of the inputs."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    actual, expected = run(*ours[0], **ours[1]), model(*theirs[0], **theirs[1])
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for got, wanted in zip(pytree.tree_leaves((actual, ours)), pytree.tree_leaves((expected, theirs)), strict=True):
        if isinstance(wanted, torch.Tensor | float):
            torch.testing.assert_close(got, wanted, equal_nan=True)
        else:
            assert (type(got), got) == (type(wanted), wanted)


def reference_scale(x, dtype=torch.float8_e4m3fn):
    """One scale per row, in NumPy."""
    amax = np.where(np.isfinite(x), np.abs(x), 0).max(-1, keepdims=True).astype(np.float32)
    return np.maximum(amax / np.float32(ml_dtypes.finfo(NUMPY_FORMATS[dtype]).max), np.float32(2.0**-109))


def reference_codes(x, scale, dtype=torch.float8_e4m3fn):
    limit = np.float32(ml_dtypes.finfo(NUMPY_FORMATS[dtype]).max)
    with np.errstate(all="ignore"):
        return np.clip(x.astype(np.float32) / scale, -limit, limit).astype(NUMPY_FORMATS[dtype])


def assert_same_bits(actual, expected):
    """Equal as float32 bit for bit, so that zeros keep their sign; any NaN matches any other."""
    actual, expected = (
        np.asarray(each.float() if isinstance(each, torch.Tensor) else each, np.float32) for each in (actual, expected)
    )
    np.testing.assert_array_equal(*(np.where(np.isnan(each), -1, each.view(np.int32)) for each in (actual, expected)))


def awkward_values(dtype=torch.float8_e4m3fn):
    """Every value of the format, every tie between two of them, their float32 neighbours, and the non-finite."""
    values = np.arange(256, dtype=np.uint8).view(NUMPY_FORMATS[dtype]).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    exact = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    beyond = np.array([np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-40, -1e-40, 464, 480, 61440], np.float32)
    return np.concatenate(
        [exact, np.nextafter(exact, np.float32(np.inf)), np.nextafter(exact, np.float32(-np.inf)), beyond]
    )


RECIPES = {
    "rowwise": recipe.Float8RowwiseScaling(),
    "weight only": recipe.Float8WeightOnly(),
    "current": recipe.Float8CurrentScaling(),
    "block": recipe.Float8BlockScaling(),
    "mx": recipe.MXFP8BlockScaling(),
    "delayed": recipe.DelayedScaling(),
}


def reference_values(x, block, *, power_of_two=False, dtype=torch.float8_e4m3fn):
    """What a matrix becomes under dynamic scaling, tile by tile in NumPy. A side of 0 is the whole axis."""
    x = x.detach().float().numpy()
    height, width = (length or size for length, size in zip((1, *block)[-2:], x.shape, strict=True))
    values = np.empty(x.shape, np.float32)
    for top in range(0, x.shape[0], height):
        for left in range(0, x.shape[1], width):
            tile = x[top : top + height, left : left + width]
            scale = reference_scale(tile.reshape(-1), dtype)
            if power_of_two:
                scale = np.exp2(np.ceil(np.log2(scale.astype(np.float64)))).astype(np.float32)
            with np.errstate(over="ignore"):
                values[top : top + height, left : left + width] = (
                    reference_codes(tile, scale, dtype).astype(np.float32) * scale
                )
    return torch.from_numpy(values)


def randomized(model):
    """Biases and gains that start at 0 or 1 would hide mistakes."""
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.3) + (
            parameter if parameter.ndim == 1 else 0
        )
    return model.eval()
