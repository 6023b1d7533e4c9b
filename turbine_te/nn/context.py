"""`autocast`, which switches FP8 on for the layers that run inside it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from turbine_te.nn.arguments import refuse_unsupported
from turbine_te.recipe import DelayedScaling, Recipe, check_recipe


class _Ambient(threading.local):
    def __init__(self) -> None:
        # torch.compile guards on these only if they belong to the instance, not the class.
        self.enabled = False
        self.calibrating = False
        self.recipe: Recipe | None = None


ambient = _Ambient()
scale_holders: weakref.WeakSet[Any] = weakref.WeakSet()  # every layer that may have delayed scales


@contextmanager
def autocast(
    enabled: bool = True, calibrating: bool = False, recipe: Recipe | None = None, amax_reduction_group: None = None
) -> Iterator[None]:
    """Inside it, this thread's `turbine_te.nn` layers multiply in FP8, and an export of them is an FP8 export.

    Args:
        enabled: False opts out of an enclosing context.
        calibrating: Compute in high precision, and record the delayed scales that cover all inputs seen.
        recipe: By default a layer uses its delayed scales if it has any, and otherwise `Float8RowwiseScaling`.
        amax_reduction_group: Only None: there is one device.
    """
    check_recipe(recipe)
    refuse_unsupported("autocast", {"amax_reduction_group": amax_reduction_group})
    if enabled and not torch.compiler.is_compiling() and (recipe is None or isinstance(recipe, DelayedScaling)):
        # Scales may have been set in place, which a layer that is about to be traced could not see.
        for layer in list(scale_holders):
            layer.inspect_scales()
    outer = ambient.enabled, ambient.calibrating, ambient.recipe
    ambient.enabled, ambient.calibrating, ambient.recipe = enabled, calibrating, recipe
    try:
        yield
    finally:
        ambient.enabled, ambient.calibrating, ambient.recipe = outer


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: None = None
) -> AbstractContextManager[None]:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
