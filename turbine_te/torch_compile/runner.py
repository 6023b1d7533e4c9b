"""Runs the core of a graph, and keeps the weights that its artifact has packed in step with the model's."""

import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from turbine_te.errors import CompileError, ExportError, InputError
from turbine_te.runtime import LoadedModel
from turbine_te.runtime.iree_session import MAX_THREADS
from turbine_te.torch_compile.building import build
from turbine_te.torch_compile.split import Core
from turbine_te.torch_compile.weights import stamp_of

_WORTH_A_LOAD = 3  # calls; and after so many loads in a row that served fewer, the weights that change become inputs
_MOST_ARTIFACTS = 8  # of one graph, for different sizes


class FallbackWarning(UserWarning):
    """A graph runs on torch's own kernels."""


def warn_of_fallback(reason: object) -> None:
    warnings.warn(f"turbine_te leaves a graph to torch's own kernels: {reason}", FallbackWarning, stacklevel=2)


@dataclass
class _Loaded:
    """The artifacts that hold one set of weights. Modules of one class share a graph, and each has its own set."""

    held: Sequence[int]
    taken: Sequence[int]
    watchers: list[Any]
    runs: list[LoadedModel] = field(default_factory=list)
    tried: set[Hashable] = field(default_factory=set)  # the sizes that they were made for
    calls: int = 0


class Runner:
    def __init__(self, core: Core, target: str = "host", threads: int | None = None) -> None:
        self._core, self._target, self._threads = core, target, threads
        self._held = sorted(core.weights)
        self._loaded: dict[Hashable, _Loaded] = {}
        self._last: dict[int, Hashable] = {}  # the weights of the latest load
        self._wasted_loads = 0
        self._has_failed = False
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            loaded = None if self._has_failed else self._find(args)
            if loaded and not loaded.runs:
                self._add_artifact(loaded, args)
        if loaded is None:
            return self._core.module(*args)
        loaded.calls += 1
        for run in loaded.runs:
            try:
                return run(*[args[place] for place in loaded.taken])
            except InputError:
                pass
        # For a bad index this raises torch's own error. Otherwise it was the sizes that no artifact took.
        results = self._core.module(*args)
        with self._lock:
            if not self._has_failed:
                self._add_artifact(loaded, args)
        return results

    def _find(self, args: Sequence[Any]) -> _Loaded:
        stamps = {place: stamp for place in self._held if (stamp := stamp_of(args[place]))}
        weights: dict[int, Hashable] = {
            place: (stamp.serial, args[place].storage_offset()) for place, stamp in stamps.items()
        }
        key = (os.getpid(), *weights.items())  # an artifact does not survive a fork
        if loaded := self._loaded.get(key):
            return loaded
        if self._wasted_loads >= _WORTH_A_LOAD:
            self._held = [place for place in weights if weights[place] == self._last.get(place)]
            self._wasted_loads = 0
            return self._find(args)
        watchers = [weakref.ref(stamp, partial(self._forget, key)) for stamp in stamps.values()]
        taken = [place for place in range(len(args)) if place not in weights]
        self._last, self._loaded[key] = weights, (loaded := _Loaded(list(weights), taken, watchers))
        return loaded

    def _forget(self, key: Hashable, _stamp: object) -> None:
        if loaded := self._loaded.pop(key, None):
            self._wasted_loads = self._wasted_loads + 1 if loaded.calls < _WORTH_A_LOAD else 0

    def _add_artifact(self, loaded: _Loaded, args: Sequence[Any]) -> None:
        sizes = tuple(getattr(each, "shape", each) for each in args)
        if sizes in loaded.tried or len(loaded.runs) == _MOST_ARTIFACTS:
            warn_of_fallback("its artifacts refuse the inputs of some calls")
            return
        threads = min(torch.get_num_threads(), MAX_THREADS) if self._threads is None else self._threads
        is_special = bool(loaded.runs)
        try:
            run = build(self._core, args, loaded.held, target=self._target, threads=threads, for_these_sizes=is_special)
        except (ExportError, CompileError) as error:
            warn_of_fallback(error)
            self._has_failed = True
        else:
            loaded.runs.append(run)
            loaded.tried.update([sizes] if is_special else [])
