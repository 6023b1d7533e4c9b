"""Replaces each op that has a registered lowering, and torch's wrappers around mutating ones, by pure torch ops."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize as wrappers
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from turbine_te.dynamo.nodes import source_line
from turbine_te.dynamo.overrides import overridden
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import expression, same_shape
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError
from turbine_te.ops.lowering import LOWERINGS, run_body
from turbine_te.ops.schemas import by_name, by_position

aten = torch.ops.aten
_WRAPPERS = (wrappers.auto_functionalized, wrappers.auto_functionalized_v2)


def expand_custom_ops(function: Function, tensors: TensorTable, wanted: Callable[[OpOverload], bool]) -> None:
    def expand(nodes: list[Node], enclosing: Collection[OpOverload]) -> None:
        for node in nodes:
            op: Any = node.args[0] if node.target in _WRAPPERS else node.target
            # Inside its own body, an op stands for itself.
            if op in LOWERINGS and op not in enclosing and wanted(op) and not node._erased:
                expand(_expand(function, tensors, node, op), {*enclosing, op})

    expand(list(function.graph.nodes), ())


def _expand(function: Function, tensors: TensorTable, node: Node, op: OpOverload) -> list[Node]:
    """Returns the new nodes. Functionalizing follows writes through views, but takes apart ops that have kernels."""
    for functionalize in (False, True):
        added: list[Node] = []
        try:
            with recording(function, node) as recorder:
                added = recorder.added
                _Expansion(function, tensors, node, op, recorder, functionalize=functionalize).run()
            break
        except ExportError as error:
            if functionalize or not isinstance(error.__cause__, NotImplementedError):
                cause = error.__cause__ or error
                raise ExportError(
                    f"the body of this op failed: {cause}", op=str(op), source=source_line(node)
                ) from cause
            for each in reversed(added):
                function.graph.erase_node(each)
    return added


class _Expansion(TorchFunctionMode):
    def __init__(
        self,
        function: Function,
        tensors: TensorTable,
        node: Node,
        op: OpOverload,
        recorder: Recorder,
        *,
        functionalize: bool,
    ) -> None:
        super().__init__()
        self._function, self._tensors, self._node, self._op, self._recorder = function, tensors, node, op, recorder
        self._functionalize, self._written = functionalize, wrappers.get_mutable_args(op)[0]

    def run(self) -> None:
        node = self._node
        given = self._recorder.values(node.kwargs)
        if node.target is wrappers.auto_functionalized_v2:
            result = self._call_on_views(given)
        elif node.target is wrappers.auto_functionalized:
            result = self._call(given)
        else:
            result = self._call(by_name(self._op, self._recorder.values(node.args), given))
            result = result[0] if len(result) == 1 else result
        self._recorder.replace(node, result)

    def _call_on_views(self, given: dict[str, Any]) -> list[Any]:
        """Written arguments come as views of bases, and the bases' new values follow the results."""
        bases = given.pop("_all_bases")
        views = wrappers.read_view_information_from_args(*wrappers.get_mutable_args(self._op), given, bases)
        is_view = lambda each: isinstance(each, wrappers.ViewInfo)  # noqa: E731
        outputs = self._call(given | pytree.tree_map_only(is_view, lambda view: view.regenerate_view(bases), views))
        count = len(outputs) - len(views)
        for view, value in zip(*map(pytree.tree_leaves, (list(views.values()), outputs[count:])), strict=True):
            if isinstance(view, wrappers.AsStridedViewInfo):
                value = bases[view.base_index].as_strided_scatter(value, view.size, view.stride, view.storage_offset)
            elif isinstance(view, wrappers.SliceViewInfo):
                value = bases[view.base_index].slice_scatter(value, view.dim, view.start, view.end)
            if view is not None:
                bases[view.base_index] = value
        return [*outputs[:count], *bases]

    def _call(self, given: dict[str, Any]) -> list[Any]:
        """The results, or None if there are none, and then the new value of each written argument."""
        op, lowering, given = self._op, LOWERINGS[self._op], by_name(self._op, (), given)
        declared: Any = self._node.meta.get("val")
        if self._node.target in _WRAPPERS or len(op._schema.returns) > 1:
            declared = list(declared[: max(len(op._schema.returns), 1)])
        else:
            declared = [declared]
        examples, structure = pytree.tree_flatten([*declared, *(given[name] for name in self._written)])

        body = lowering.body or (None if self._written else op)
        values = None
        if body is not None:
            pure = partial(self._run_body, body)
            values = pytree.tree_leaves((torch.func.functionalize(pure) if self._functionalize else pure)(given))
            if len(values) != len(examples):
                raise TypeError(f"it gave {len(values)} values, where the op gives {len(examples)}")
            values = [self._conformed(*each) for each in zip(values, examples, strict=True)]
        if values is None or lowering.mlir or lowering.onnx:
            by_body = values and [each for each in values if each is not None]
            with _disable_current_modes():
                results = [each.detach() for each in examples if each is not None]
            chosen = iter(
                self._recorder.call(overridden, (op, lowering, *by_position(op, given), by_body), {}, results)
            )
            values = [None if each is None else next(chosen) for each in examples]
        return list(pytree.tree_unflatten(values, structure))

    def _run_body(self, body: Callable[..., Any], given: dict[str, Any]) -> list[Any]:
        written = {name: pytree.tree_map_only(Tensor, Tensor.clone, given[name]) for name in self._written}
        args, kwargs = by_position(self._op, given | written)
        with self:
            result = pytree.tree_map_only(Tensor, self._stored, body(*args, **kwargs))
        return [result if self._op._schema.returns else None, *written.values()]

    def _conformed(self, value: Any, example: Any) -> Any:
        """In the shape that later nodes were traced with, which the body may spell in another way."""
        if example is None:
            return None
        if not isinstance(example, Tensor):
            raise TypeError("only an op whose results are tensors can have a lowering")
        if not isinstance(value, Tensor) or value.ndim != example.ndim or any(map(_differ, value.shape, example.shape)):
            shown = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise TypeError(f"it gave {shown}, where the op gives shape {list(example.shape)}")
        value = value.to(example.dtype)
        if same_shape(value.shape, example.shape) or self._node.meta.get("unbacked_bindings"):
            return value
        with _disable_current_modes():
            result = example.detach()
        return self._recorder.call(aten.reshape.default, (value, list(example.shape)), {}, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._stored, (args, kwargs or {}))
        op: Any = getattr(func, "default", None) if isinstance(func, OpOverloadPacket) else func
        if op in LOWERINGS and op._schema.is_mutable and op is not self._op and LOWERINGS[op].body:
            with self:
                return run_body(op, *args, **kwargs)
        return func(*args, **kwargs)

    def _stored(self, tensor: Tensor) -> Tensor:
        """A real tensor that the body refers to becomes a constant."""
        if isinstance(tensor, FakeTensor) or torch._is_functional_tensor(tensor):
            return tensor
        with _disable_current_modes(), torch._C._DisableFuncTorch():
            key = self._tensors.add_constant(self._op._opname, tensor)
            with self._function.fake_mode:
                example = torch.empty(tensor.shape, dtype=tensor.dtype)
            return self._recorder.values(self._function.read(key, example))  # type: ignore[no-any-return]


def _differ(left: Any, right: Any) -> bool:
    difference = expression(left) - expression(right)
    return bool(difference.is_number and difference != 0)
