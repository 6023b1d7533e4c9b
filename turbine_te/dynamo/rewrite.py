"""Replaces a node by ordinary torch code, which is run on example values and recorded in its place.

Going node by node costs a fraction of tracing the whole graph again.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._prims_common import infer_size
from torch._subclasses import FakeTensor
from torch.export._trace import _ignore_backend_decomps
from torch.fx import Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily

from turbine_te.dynamo.nodes import VALUE_READS, source_line
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import same_shape
from turbine_te.dynamo.unbacked import conformed
from turbine_te.errors import ExportError, TurbineError

aten = torch.ops.aten
# A rule takes an op's arguments, and may return NotImplemented to keep the op.
Rules = Mapping[Any, Callable[..., Any]]
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_FIT_ANY_SIZES = (
    *(aten._to_copy, aten.amax, aten.amin, aten.any, aten.constant_pad_nd, aten.cumsum, aten.flip, aten.full),
    *(aten.index_select, aten.mean, aten.permute, aten.sum, aten.unsqueeze),
)
_QUERIES = ("size", "stride", "numel", "dim", "storage_offset", "is_contiguous", "is_strides_like_format")


class Recorder(TorchDispatchMode):
    """Adds each torch op that runs under it to the graph, after expanding it by the rules."""

    def __init__(self, function: Function, node: Node, rules: Rules) -> None:
        super().__init__()
        self._graph, self._node, self._rules = function.graph, node, rules
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}
        self._shape_env = function.fake_mode.shape_env
        self.added: list[Node] = []
        self.replaced: list[Node] = []

    def values(self, argument: Any) -> Any:
        """Tensors that stand for an argument's nodes."""
        if isinstance(argument, Node):
            return self._bind(_fresh(argument.meta["val"]), argument)
        if isinstance(argument, dict):
            return {name: self.values(item) for name, item in argument.items()}
        return [self.values(item) for item in argument] if isinstance(argument, tuple | list) else argument

    def node_of(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise NotImplementedError("its definition writes to a tensor through a view")
        return self._nodes[id(tensor)][1]

    def call(self, target: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """Records a call whose example result is given."""
        args, kwargs = map_aggregate((args, kwargs), lambda x: self.node_of(x) if isinstance(x, FakeTensor) else x)
        node = self._graph.call_function(target, tuple(args), dict(kwargs))
        self.added.append(node)
        node.meta.update(val=result, stack_trace=self._node.meta.get("stack_trace"))
        if isinstance(result, tuple | list):
            return [self.call(operator.getitem, (node, index), {}, item) for index, item in enumerate(result)]
        return self._bind(result, node) if isinstance(result, torch.Tensor) else result

    def replace(self, node: Node, result: Any) -> None:
        result = conformed(result, node.meta.get("val"), node, self.added)
        if isinstance(result, tuple | list):
            for item in list(node.users):
                self.replace(item, result[item.args[1]])  # type: ignore[index]
        elif node.users:
            new = self.node_of(result)
            if result.dtype != node.meta["val"].dtype:
                new = self.node_of(result.to(node.meta["val"].dtype))
            # Later nodes spell a data-dependent size with the old node's symbol.
            new.meta["same_as"] = [*new.meta.get("same_as", ()), node.meta["val"], *node.meta.get("same_as", ())]
            node.replace_all_uses_with(new)
        self.replaced.append(node)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op._opname.removeprefix("sym_") in _QUERIES:
            return op(*args, **kwargs)
        if op._schema.is_mutable and op not in self._rules:
            return self._in_place(op, args, kwargs)
        if op in _RESHAPES:
            # Values have no strides in a pure graph, so every view of another shape is the one op.
            shape = infer_size(args[1], args[0].numel())
            with self._unguarded():
                example = aten.reshape.default(args[0], shape)
            return self.call(aten.reshape.default, (args[0], list(shape)), {}, example)
        if op is aten._assert_scalar.default:  # running it would narrow the sizes' ranges, wrongly for sizes below 2
            return self.call(op, args, kwargs, None)
        if op in VALUE_READS and args[0].constant is not None:
            return op(*args)
        with self:
            result = self._rules[op](*args, **kwargs) if op in self._rules else NotImplemented
        return self.record(op, args, kwargs) if result is NotImplemented else result

    def record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        is_pointwise = torch.Tag.pointwise in op.tags
        if is_pointwise:
            shapes = [arg.shape for arg in args if isinstance(arg, torch.Tensor) and arg.ndim]
            if not all(same_shape(shapes[0], shape) for shape in shapes[1:]):
                torch.broadcast_shapes(*shapes)  # this is a condition on sizes
        with self._unguarded() if is_pointwise or op.overloadpacket in _FIT_ANY_SIZES else nullcontext():
            result = op(*args, **kwargs)
        return self.call(op, args, kwargs, _fresh(result) if any(result is arg for arg in args) else result)

    def _unguarded(self) -> AbstractContextManager[Any]:
        """What torch asks about sizes in order to choose strides must not narrow the sizes that an artifact serves."""
        return self._shape_env.suppress_guards() if self._shape_env else nullcontext()

    def _in_place(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        target, name = (
            args[0],
            re.sub(r"^__i(\w+)__$", r"__\1__", op._opname) if "__" in op._opname else op._opname.removesuffix("_"),
        )
        if name == op._opname:
            raise NotImplementedError(f"its definition uses {op}")
        pure = getattr(aten, name)
        with self:
            result = pure(*args, **kwargs).to(target.dtype)
        node = self.node_of(result)
        for key, (tensor, _) in list(self._nodes.items()):
            if torch._C._is_alias_of(tensor, target):  # type: ignore[attr-defined]
                del self._nodes[key]
        self._nodes[id(target)] = (target, node)
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
        return target

    def _bind(self, tensor: Any, node: Node) -> Any:
        self._nodes[id(tensor)] = (tensor, node)
        return tensor


@contextmanager
def recording(
    function: Function, node: Node, rules: Rules | None = None, autocast: torch.dtype | None = None
) -> Iterator[Recorder]:
    """Records torch code into the graph, just before `node`."""
    recorder = Recorder(function, node, rules or {})
    with ExitStack() as stack:
        stack.enter_context(function.graph.inserting_before(node))
        stack.enter_context(function.fake_mode)
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False))
        # Choosing among torch's kernels would put conditions on the sizes.
        stack.enter_context(_ignore_backend_decomps())
        # Below autograd, composite ops such as linear reach the recorder whole.
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        if function.fake_mode.shape_env:
            stack.enter_context(function.fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        try:
            with recorder:
                yield recorder
        except TurbineError:
            raise
        except Exception as error:
            raise ExportError(
                f"cannot lower this op: {error}", op=str(node.target), source=source_line(node)
            ) from error
    for replaced in recorder.replaced:
        function.graph.erase_node(replaced)


def rewrite(function: Function, node: Node, code: Callable[..., Any], rules: Rules | None = None) -> None:
    """Replaces `node` by what `code` does with its arguments, unless that returns NotImplemented."""
    with recording(function, node, rules) as recorder:
        result = code(*recorder.values(node.args), **recorder.values(node.kwargs))
        if result is not NotImplemented:
            recorder.replace(node, result)


def as_is(op: OpOverload, *args: Any) -> Any:
    """Lets a rule use the very op that it corrects."""
    with _pop_mode_temporarily() as recorder:
        return recorder.record(op, args, {})


def apply_rules(function: Function, rules: Rules, spare: Callable[[Node], bool] = lambda _: False) -> None:
    for node in list(function.graph.nodes):
        if node.op == "call_function" and node.target in rules and not node._erased and not spare(node):
            rewrite(function, node, rules[node.target], rules)


def _fresh(example: torch.Tensor) -> torch.Tensor:
    """Another tensor object with the same layout, since tensors are told apart by identity."""
    with _disable_current_modes():
        return example.detach()
