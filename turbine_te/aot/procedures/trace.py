"""What holds while a procedure's body runs."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import (
    ShapeEnv,
    canonicalize_bool_expr,
    free_unbacked_symbols,
    statically_known_false,
    statically_known_true,
)
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from turbine_te.aot.constraints import Constraint, Use, dynamic_dim
from turbine_te.aot.procedures.closure import Closure
from turbine_te.aot.procedures.gradients import Gradients, differentiates
from turbine_te.aot.procedures.reach import Reach
from turbine_te.aot.procedures.scalars import Scalar
from turbine_te.dynamo.model_state import Attributes, members
from turbine_te.dynamo.sizes import expression
from turbine_te.dynamo.user_decompositions import Table
from turbine_te.errors import ExportError, UsageError
from turbine_te.ops.lowering import LOWERINGS, run_body
from turbine_te.ops.schemas import by_name

TABLE = "turbine_te.decompositions"  # annotates a node with the position of its jittable's table
_LENGTH = 3  # the example of a size that is known only at run time


class Restart(BaseException):
    """The trace learned something that it needed from the start. No handler in the user's code should catch this."""


@dataclass
class Findings:
    """What the traces of one procedure have learned."""

    closure: Closure
    uses: dict[Use, object]  # of `constraints=`, with their translations
    tables: list[Table]  # of decompositions: the procedure's, and then those of jittables
    conditions: list[sympy.Basic] = field(default_factory=list)  # on the dynamic axes
    messages: dict[Any, str] = field(default_factory=dict)  # for checks of run-time sizes, which torch words itself
    differentiates: bool = False
    discovers: bool = True  # a tensor that is not in the closure is added to it


class _Current(threading.local):
    def __init__(self) -> None:
        self.trace: Trace | None = None


_current = _Current()


def current_trace(needed_by: str) -> Trace:
    if _current.trace is None:
        raise ExportError(f"{needed_by} works only inside a procedure of a CompiledModule")
    return _current.trace


class Trace(TorchFunctionMode):
    """Gives torch the stand-in of each real tensor and the value of each scalar."""

    def __init__(
        self,
        findings: Findings,
        host: nn.Module,
        keys: Mapping[str, str],
        axes: Mapping[sympy.Symbol, Any],
        *,
        is_general: bool,
    ) -> None:
        super().__init__()
        self.findings, self.is_general, self.gradients = findings, is_general, Gradients()
        self._axes = {expression(size): symbol for symbol, size in axes.items() if isinstance(size, torch.SymInt)}
        self.slots = {
            key: (host.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name, key in keys.items()
        }
        # To look for hidden state, the body may also run on real tensors.
        self._is_symbolic = torch.compiler.is_exporting()
        self._steering: list[tuple[Any, str]] = []
        self.reach = Reach()
        self._views: dict[int, Any] = {}
        self._lengths: dict[sympy.Symbol, ShapeEnv] = {}
        self._host, self._new_models, self._new_tensors = host, dict[nn.Module, Attributes](), dict[int, Any]()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.trace = _current.trace, self
        try:
            with ExitStack() as stack:
                stack.enter_context(hooks.register_module_forward_pre_hook(_note_module))
                stack.enter_context(hooks.register_module_buffer_registration_hook(_note_module))
                stack.enter_context(hooks.register_module_buffer_registration_hook(_forget_views))
                stack.enter_context(hooks.register_module_parameter_registration_hook(_forget_views))
                stack.enter_context(self.gradients.watching())
                with self:
                    yield
                    for condition, message in list(self._steering):
                        self.steer(condition, message)
        finally:
            _current.trace = outer
            for symbol, env in self._lengths.items():  # later passes emit no checks, so they must not guess
                del env.real_tensor_prop_unbacked_vals[symbol]
            for attributes in reversed(self._new_models.values()):
                attributes.restore()
            assignment = self.reach.restore()
            if self._new_models or self._new_tensors:
                raise Restart(list(self._new_models), [tensor for tensor, _ in self._new_tensors.values()])
        if assignment:
            raise assignment
        assumed = (
            each
            for env in set(self._lengths.values())
            for some in env.deferred_runtime_asserts.values()
            for each in some
        )
        if any(
            each.msg.startswith("propagate_real_tensors") and each.msg.endswith(f"== {_LENGTH}") for each in assumed
        ):
            raise ExportError(
                "a size that is known only at run time is used as a fixed one",
                remedy="do not turn it into a Python int, as range() does",
            )

    @contextmanager
    def decomposing_by(self, table: Table) -> Iterator[None]:
        if table not in (tables := self.findings.tables):
            tables.append(table)
        nodes: Any = mode.tracer.graph.nodes if (mode := get_proxy_mode()) else ()
        before = len(nodes)
        yield
        for node in itertools.islice(reversed(nodes), len(nodes) - before):
            node.meta["custom"] = {TABLE: tables.index(table), **node.meta.get("custom", {})}

    def note_module(self, module: nn.Module) -> None:
        if not self._discovers or module in self.findings.closure:
            return
        is_known = any(module in set(model.modules()) for model in self._new_models)
        if not is_known and module is not self._host and any(_is_real(value) for _, value, _ in members(module)):
            self._new_models[module] = Attributes(module)

    def stand_in(self, key: str) -> Tensor:
        tensor: Tensor = getattr(*self.slots[key])
        return tensor if self._is_symbolic else tensor.view(tensor.shape)

    def view_of(self, tree: Any, build: Callable[[Any], Any]) -> Any:
        """Of a tree of globals. It is built once, and again only after a model has assigned to one of its tensors."""
        if not self._is_symbolic or torch.compiler.is_dynamo_compiling():
            return build(tree)
        if id(tree) not in self._views:
            self._views[id(tree)] = build(tree)
        return self._views[id(tree)]

    def require(self, condition: Any, message: str) -> None:
        """Makes a condition on sizes a check of each call."""
        if statically_known_true(condition):
            return
        if free_unbacked_symbols(condition) and not statically_known_false(condition):
            self.findings.messages[condition.node.shape_env, canonicalize_bool_expr(expression(condition))] = message
        else:
            self._meet(condition, message)
        torch._check(condition)
        self._guess_lengths()

    def steer(self, condition: Any, message: str) -> None:
        """For a condition that an op checks itself. If it ends up on input sizes alone, their examples must meet it."""
        if free_unbacked_symbols(condition):
            self._steering.append((condition, message))
        elif not statically_known_true(condition):
            self._meet(condition, message)

    def _meet(self, condition: Any, message: str) -> None:
        if statically_known_false(condition):
            raise UsageError(message)
        on_axes, known = expression(condition).xreplace(self._axes), self.findings.conditions
        holds = expression(condition).xreplace(condition.node.shape_env.backed_var_to_val)
        if self.is_general and on_axes not in known:
            known.append(on_axes)
            if not holds:
                raise Restart([], [])
        if not holds:
            raise UsageError(message)

    def note_length(self, size: Any) -> None:
        """Lets code branch on a size that is known only at run time. Each call checks that it takes the same side."""
        if not isinstance(size, torch.SymInt):
            return
        self._lengths.update(dict.fromkeys(free_unbacked_symbols(size), size.node.shape_env))
        self._guess_lengths()

    def _guess_lengths(self) -> None:
        for symbol, env in self._lengths.items():
            bounds = env.var_to_range[symbol]
            env.real_tensor_prop_unbacked_vals[symbol] = sympy.sympify(min(max(_LENGTH, bounds.lower), bounds.upper))

    def resolved(self, item: Any) -> Any:
        if isinstance(item, Scalar):
            return item.operand
        if isinstance(item, Tensor):
            return self._symbolic(item) if _is_real(item) else item
        if isinstance(item, slice):
            return slice(*map(self.resolved, (item.start, item.stop, item.step)))
        if isinstance(item, list) or type(item) is tuple:
            return (list if isinstance(item, list) else tuple)(map(self.resolved, item))
        return {name: self.resolved(each) for name, each in item.items()} if type(item) is dict else item

    def equipped(self, item: Any) -> Any:
        """Adds the members that iree-turbine's symbolic tensors have."""
        if isinstance(item, Tensor):
            if self._is_symbolic or self.findings.closure.tensors.key_of(item) is None or item._is_view():
                vars(item).update(rank=item.ndim, dynamic_dim=partial(self._dynamic_dim, item))
        elif isinstance(item, tuple | list):
            for each in item:
                self.equipped(each)
        return item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the inside of torch.cond and its kin
            return func(*args, **kwargs or {})
        if not self.findings.differentiates and differentiates(func):
            self.findings.differentiates = True
            raise Restart([], [])
        if (op := _given_a_run_time_float(func, args, kwargs or {})) is not None:
            with self:
                return run_body(op, *args, **kwargs or {})
        args, kwargs = self.resolved((args, kwargs or {}))
        self.gradients.note(func, args)
        return self.equipped(func(*args, **kwargs))

    @property
    def _discovers(self) -> bool:
        return self._is_symbolic and self.findings.discovers

    def _symbolic(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            key = self.findings.closure.tensors.key_of(tensor)
            if key in self.slots:
                return getattr(*self.slots[key])  # type: ignore[no-any-return]
            if self._discovers and id(tensor) not in self._new_tensors:
                # It only has to carry this trace to its end.
                stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)
                self._new_tensors[id(tensor)] = tensor, stand_in
        return self._new_tensors.get(id(tensor), (tensor,))[-1]  # type: ignore[no-any-return]

    def _dynamic_dim(self, tensor: Tensor, index: int) -> Constraint:
        constraint = dynamic_dim(tensor, index)
        if self.is_general and self._is_symbolic and not isinstance(tensor.shape[index], torch.SymInt):
            raise UsageError(f"dimension {index} is not dynamic: its size is {tensor.shape[index]}")
        return constraint


def _given_a_run_time_float(func: Any, args: Any, kwargs: Mapping[str, Any]) -> OpOverload | None:
    """The custom op that `func` is, if a scalar stands for one of its `float`s, which torch takes only as constants."""
    op = getattr(func, "default", None) if isinstance(func, OpOverloadPacket) else func
    if not isinstance(op, OpOverload) or op.namespace == "aten":
        return None
    for argument, value in zip(op._schema.arguments, by_name(op, args, kwargs).values(), strict=True):
        if "float" in str(argument.type) and any(isinstance(each, Scalar) for each in tree_leaves(value)):
            if op in LOWERINGS and LOWERINGS[op].body:
                return op
            raise ExportError(
                f"'{argument.name}' is a float, which must be a constant, but it is known only at run time",
                op=str(op),
                remedy="give the op a body with turbine_te.ops.register_lowering, or declare that argument a Tensor",
            )
    return None


def _note_module(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and _current.trace is not None:
        _current.trace.note_module(module)


def _forget_views(*_: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and _current.trace is not None:
        _current.trace._views.clear()


def _is_real(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
