"""Runs the core of a graph, and keeps the weights that its artifact has packed in step with the model's."""

import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from turbine_te.errors import CompileError, ExportError, InputError
from turbine_te.runtime import LoadedModel
from turbine_te.runtime.iree_session import MAX_THREADS
from turbine_te.torch_compile.building import build
from turbine_te.torch_compile.split import Core
from turbine_te.torch_compile.weights import Stamp, identity, stamp_of

_WORTH_A_LOAD = 3  # calls; and after so many loads in a row that served fewer, the weights that change become inputs
_MOST_ARTIFACTS = 8  # of one graph, for different sizes


class FallbackWarning(UserWarning):
    """A graph runs on torch's own kernels."""


def warn_of_fallback(reason: object) -> None:
    warnings.warn(f"turbine_te leaves a graph to torch's own kernels: {reason}", FallbackWarning, stacklevel=2)


@dataclass
class _Loaded:
    """The artifacts that hold one set of weights. Modules of one class share a graph, and each has its own set."""

    held: Mapping[int, weakref.ref[Stamp]]  # by their positions among the arguments
    taken: Sequence[int]
    runs: list[LoadedModel] = field(default_factory=list)
    tried: set[Hashable] = field(default_factory=set)  # the sizes that they were made for
    calls: int = 0


class Runner:
    def __init__(self, core: Core, target: str = "host", threads: int | None = None) -> None:
        self._core, self._target, self._threads = core, target, threads
        self._held = sorted(core.weights)
        self._loaded: dict[Hashable, _Loaded] = {}
        self._last: dict[int, weakref.ref[Stamp]] = {}  # the weights of the latest load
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
        key = self._key(args)
        return (None if key is None else self._loaded.get(key)) or self._enter(args)

    def _key(self, args: Sequence[Any]) -> Hashable | None:
        weights = identity([args[place] for place in self._held])
        return None if weights is None else (os.getpid(), weights)  # an artifact does not survive a fork

    def _enter(self, args: Sequence[Any]) -> _Loaded:
        stamps = {place: stamp for place in self._held if (stamp := stamp_of(args[place]))}
        if self._wasted_loads >= _WORTH_A_LOAD:
            stamps = {place: stamp for place, stamp in stamps.items() if stamp is self._last[place]()}
            self._wasted_loads = 0
        if len(stamps) < len(self._held):
            self._held = list(stamps)
            self._loaded.clear()
        key = self._key(args)
        self._last = {place: weakref.ref(stamp, partial(self._forget, key)) for place, stamp in stamps.items()}
        taken = [place for place in range(len(args)) if place not in stamps]
        self._loaded[key] = loaded = _Loaded(self._last, taken)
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
