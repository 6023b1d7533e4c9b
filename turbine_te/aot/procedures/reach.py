"""The Python objects that a procedure can reach, which tracing must neither follow wrongly nor leave changed."""

import dis
import inspect
import sysconfig
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from types import CellType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from turbine_te.aot.procedures.scalars import Scalar
from turbine_te.dynamo.sizes import SYMBOLIC
from turbine_te.errors import ExportError

_DEPTH, _WIDTH = 7, 2000  # deeper objects and longer containers are data, not state
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _variables_of(function: Callable[..., Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Its object and the closed-over and global variables that it names: each one's holder, key and value."""
    function = function.func if isinstance(function, partial) else function
    if inspect.ismethod(function):
        yield None, "self", function.__self__
    elif inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                yield cell, name, cell.cell_contents
        for name in (each.argval for each in dis.get_instructions(function) if each.opname.endswith("_GLOBAL")):
            if name in function.__globals__:
                yield function.__globals__, name, function.__globals__[name]


def _walk(path: tuple[Any, ...], parts: Callable[[Any], Any], depth: int, seen: dict[int, Any]) -> Iterator[Any]:
    """The holder, key and value of each part of the last object in `path`, and the objects on the way to it."""
    value = path[-1]
    if (
        len(path) <= depth
        and id(value) not in seen
        and not isinstance(value, nn.Module | torch.Tensor | ModuleType | type)
    ):
        seen[id(value)] = value
        for holder, key, part in parts(value):
            yield holder, key, part, path
            yield from _walk((*path, part), parts, depth, seen)


def models_named_by(function: Callable[..., Any]) -> list[nn.Module]:
    """The function itself, its object and its variables, and those of functions among them, where they are modules."""
    nearest_first = sorted(_walk((function,), _variables_of, 2, {}), key=lambda found: len(found[-1]))
    values = [function, *(value for _, _, value, _ in nearest_first)]
    return [value for value in values if isinstance(value, nn.Module)]


class Reach:
    """Models are left out, since export watches them itself."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._entries: list[tuple[Any, Any, Any, bool]] = []

    def add(self, function: Callable[..., Any]) -> None:
        for holder, key, part, path in _walk((function,), _parts, _DEPTH, self._seen):
            is_setting = type(part) in (int, float) and key != "_step_count"
            steers_training = is_setting and any(isinstance(each, Optimizer | LRScheduler) for each in path)
            if holder is not None:
                self._entries.append((holder, key, part, steers_training))

    def restore(self) -> ExportError | None:
        """Undoes each assignment that the next call would see in eager and not in an artifact, and gives its error."""
        error = None
        for holder, key, old, steers_training in self._entries:
            with suppress(LookupError, ValueError):
                new = holder.cell_contents if isinstance(holder, CellType) else holder[key]
                is_state = isinstance(old, torch.Tensor | int | float) and _is_symbolic(new)
                if new is old or not (is_state or (steers_training and new != old)):
                    continue
                setattr(holder, "cell_contents", old) if isinstance(holder, CellType) else holder.__setitem__(key, old)
                error = error or ExportError(
                    f"the procedure assigns to {key!r}, a Python variable, which an artifact cannot keep",
                    remedy="write into a tensor with copy_, or assign to a global; a learning rate may be a tensor",
                )
        return error


def _parts(value: Any) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(value, MutableMapping | list | tuple):
        items = value.items() if isinstance(value, MutableMapping) else enumerate(value)
        holder = None if isinstance(value, tuple) else value
        yield from ((holder, *item) for item in list(items)) if len(value) <= _WIDTH else ()
    elif inspect.isfunction(value) and value.__code__.co_filename.startswith(_LIBRARIES):
        return
    elif inspect.isroutine(value) or isinstance(value, partial):
        yield from _variables_of(value)
    elif isinstance(getattr(value, "__dict__", None), dict):
        yield from _parts(vars(value))


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, (torch._subclasses.FakeTensor, Scalar, *SYMBOLIC))
