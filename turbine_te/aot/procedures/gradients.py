"""Autograd in a procedure. torch.export records ops above autograd, and so cannot follow a backward pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import _pop_mode, _push_mode
from torch.utils import _pytree as pytree

from turbine_te.dynamo.respelling import Respelling
from turbine_te.errors import ExportError

_BACKWARD = (Tensor.backward, torch.autograd.backward)


def differentiates(func: Any) -> bool:
    """Whether the call needs autograd, or is made inside a transform of `torch.func`."""
    return func in (*_BACKWARD, torch.autograd.grad) or torch._C._functorch.peek_interpreter_stack() is not None


def below_autograd(body: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
    """Records the ops that `body` does to `tensors`, forward and backward, and then repeats them for export to see."""
    structures = []

    def flat(*_: Tensor) -> list[Any]:
        with Respelling():
            leaves, structure = pytree.tree_flatten(body())
        structures.append(structure)
        return leaves

    # Attention's fused kernels have no backward pass in simpler ops.
    with (
        _without_function_modes(),
        disable_proxy_modes_tracing(),
        enable_python_dispatcher(),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
    ):
        recorded = make_fx(flat)(*tensors)
    for node in reversed(recorded.graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":  # optimizers name their steps
            recorded.graph.erase_node(node)
    recorded.recompile()
    if fake_mode := detect_fake_mode(tensors):
        fake_mode.epoch += 1  # values that were read get new symbols
    return pytree.tree_unflatten(recorded(*tensors), structures[0])


class Gradients:
    """Refuses a training step whose next call would depend on something that is no tensor of the artifact's."""

    def __init__(self) -> None:
        self._seen: dict[int, Tensor] = {}
        self._cleared: set[int] = set()
        self._went_backward = False
        self._states: dict[Optimizer, dict[Any, dict[str, Any]]] = {}
        self._thread = threading.get_ident()

    def note(self, func: Any, args: Sequence[Any]) -> None:
        self._went_backward |= func in _BACKWARD
        if getattr(func, "__self__", None) is Tensor.grad:
            self._seen[id(args[0])] = args[0]
            if not self._went_backward or len(args) > 1:  # zero_grad reads it first, and finds none
                self._cleared.add(id(args[0]))
        elif func is Tensor.zero_:
            self._cleared.update(key for key, tensor in self._seen.items() if tensor.grad is args[0])

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with register_optimizer_step_pre_hook(self._save_state):
                yield
        finally:
            grown = [optimizer for optimizer, state in self._states.items() if _restore(optimizer, state)]
            kept = [key for key, tensor in self._seen.items() if tensor.is_leaf and tensor.grad is not None]
            for key in kept:
                self._seen[key].grad = None
        if grown:
            raise ExportError(
                f"{type(grown[0]).__name__} creates its state in its first step, so every call would start afresh",
                remedy="take one step before the export, or load its state_dict",
            )
        if self._went_backward and not self._cleared.issuperset(kept):
            raise ExportError(
                "backward() adds to the gradients of the call before, which an artifact does not keep",
                remedy="call zero_grad() in the step, or use torch.autograd.grad",
            )

    def _save_state(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            has_closure = len(args) > 1 or kwargs
            if not has_closure and all(each.grad is None for each in parameters):
                raise ExportError(
                    "the optimizer finds no gradients, and an artifact keeps none from call to call",
                    remedy="call backward() and step() in the same procedure",
                )
            self._states.setdefault(optimizer, {key: dict(state) for key, state in optimizer.state.items()})


def _restore(optimizer: Optimizer, saved: dict[Any, dict[str, Any]]) -> bool:
    """Returns whether the state had changed, other than by writes to its tensors."""
    states = optimizer.state.items()
    changed = any(value is not saved.get(key, {}).get(name) for key, state in states for name, value in state.items())
    optimizer.state.clear()
    optimizer.state.update(saved)
    return changed


@contextmanager
def _without_function_modes() -> Iterator[None]:
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)
