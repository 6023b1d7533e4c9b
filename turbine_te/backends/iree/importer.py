"""Fills an MLIR function from a pure graph. IREE's importer does the torch ops; we do sizes, reshapes and kernels."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import sympy
import torch
from iree.compiler import ir
from iree.compiler.dialects import cf, flow, func, tensor
from iree.compiler.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter, RefTracker
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from turbine_te.backends.iree import syntax
from turbine_te.backends.iree.bound_sizes import bound_inputs
from turbine_te.backends.iree.control_flow import ControlFlow
from turbine_te.backends.iree.copies import Copier, Lineage, is_write, is_written_in_place
from turbine_te.backends.iree.fills import can_fill, filled
from turbine_te.backends.iree.kernel_calls import call_kernel
from turbine_te.backends.iree.lowerings.routines import call_routine
from turbine_te.backends.iree.overrides import Overrides, cast_tensor, override_text
from turbine_te.backends.iree.scalars import Scalars, constant, create
from turbine_te.backends.iree.traces import trace_function
from turbine_te.backends.rules.primitives import is_primitive
from turbine_te.backends.scopes import scope
from turbine_te.dynamo.nodes import (
    VALUE_READS,
    op_name,
    sizes_defined_by,
    source_line,
    symbols_read_by,
    value_of,
)
from turbine_te.dynamo.overrides import overridden, override_of
from turbine_te.dynamo.program import STORED, Function
from turbine_te.dynamo.regions import CONTROL_FLOW
from turbine_te.dynamo.sizes import SYMBOLIC, expression, static
from turbine_te.dynamo.user_decompositions import is_kept
from turbine_te.errors import ExportError
from turbine_te.kernels.kernel import Kernel
from turbine_te.ops.iree import TRACE
from turbine_te.runtime.manifest import END_OF_CHECK, SIZE_CHECK, VALUE_CHECK

aten = torch.ops.aten
_OWN = (
    operator.getitem,
    call_kernel,
    call_routine,
    aten.reshape.default,
    aten.view.dtype,
    aten._assert_scalar.default,
    TRACE,
    *CONTROL_FLOW,
    *VALUE_READS,
)
_GATHERS = (aten.gather.default, aten.index_select.default, aten.embedding.default, aten.flip.default)


def returned(function: Function) -> list[Any]:
    """What the MLIR function returns: the results that are not constants, the updates, and the status."""
    _, updates, status = function.outputs
    return [*function.outputs.variable.values(), *(new for _, new in updates), *([status] if status else [])]


def is_supported(context: ir.Context, node: Node) -> bool:
    context.dialects["torch"]  # loads it
    if override_of(node, "mlir"):
        return True
    name = f"torch.{node.target}".removesuffix(".default")
    is_known = is_primitive(node) or is_kept(node)  # IREE has names for other ops, but may crash on them
    return node.target in _OWN or (is_known and bool(context.is_registered_operation(name)))


class _Types(ContextCache):  # type: ignore[misc]
    def format_asm_shape(self, shape: torch.Size) -> str:
        return ",".join(syntax.dimensions(shape))


class FunctionImporter(GraphNodeImporter):  # type: ignore[misc]
    def __init__(
        self,
        module: ir.Module,
        declaration: Any,
        function: Function,
        kernels: Mapping[Kernel, str],
        overrides: Overrides,
    ) -> None:
        self._block = ir.Block.create_at_start(declaration.regions[0], declaration.type.inputs)
        types = _Types(module.context, py_attr_tracker=RefTracker())
        super().__init__(FxImporter(module=module), module.context, types, self._block)
        self._function, self._kernels, self._overrides, self._scalars = function, kernels, overrides, Scalars()
        self._copier, self._lineage = Copier(self._block), Lineage(function)
        self._b: ir.Block = self._block
        self._origins: dict[str, tuple[str, str | None]] = {}
        self._token: ir.Value | None = None  # of the last trace
        self._gathered: set[Node] = set()  # what IREE might compute in one dispatch with a gather or a slice

    def run(self, prefix: str, *, bind_sizes: bool) -> dict[str, tuple[str, str | None]]:
        """Returns the origin of each location's name. Locations hold no path, so neither does an artifact."""
        function, self._prefix = self._function, prefix
        with ir.InsertionPoint(self._block):
            for node, argument in zip([*function.inputs, *function.stored], self._block.arguments, strict=True):
                self.bind_node_value(node, argument)
            self._check_sizes()
            if bind_sizes:
                for node, value in bound_inputs(function, self.resolve_node_value):
                    self._v[node, 0] = value
            self._import_nodes(function)
            func.ReturnOp([self._torch_value(item) for item in self._unshared(function)])
        return self._origins

    def _import_nodes(self, function: Function) -> None:
        for node in list(function.graph.nodes):
            if node.op == "call_function":
                name = f"{self._prefix}/{node.name}_{len(self._origins)}"
                self._origins[name] = op, source = op_name(node), source_line(node)
                try:
                    with ir.Location.name(name) as location:
                        self._import(node, location)
                except (AssertionError, NotImplementedError, TypeError, KeyError, ValueError) as error:
                    raise ExportError(f"IREE cannot import this op: {error!r}", op=op, source=source) from error

    def _inline(self, region: Function, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        outer, token, self._b = self._b, self._token, ir.InsertionPoint.current.block
        with scope(self._scalars):
            for node, value in zip(region.inputs, inputs, strict=True):
                self._bind_builtin(node, cast_tensor(value, self._type(node.meta["val"])), node.meta["val"])
            for node in region.stored:
                self.bind_node_value(node, self.resolve_node_value(self._function.read(node.meta[STORED], None)))
            self._import_nodes(region)
            results = list(map(self._builtin, region.outputs.results))
        self._b, self._token = outer, token
        return results

    def _check_sizes(self) -> None:
        function, sources = self._function, self._scalars.sources
        for axis in function.sizes.axes:
            sources[axis.symbol] = partial(self._size, function.inputs[axis.input], axis.axis)
        for symbol, dimension in function.sizes.dimensions.items():
            sources[symbol] = partial(self._scalars, dimension.value)
        for requirement in function.sizes.requirements():
            cf.assert_(self._scalars(requirement.condition), SIZE_CHECK + requirement.message + END_OF_CHECK)
        # Checked here, since a check between two dispatches would make the host wait for the first.
        calls = [node.args for node in function.graph.find_nodes(op="call_function", target=call_kernel)]
        narrowed = [expression(size) for kernel, _, sizes, _ in calls if kernel.size_type == "i32" for size in sizes]
        for size in dict.fromkeys(size for size in narrowed if size.free_symbols <= sources.keys()):
            cf.assert_(self._scalars(size < 2**31), f"{SIZE_CHECK}a GPU kernel takes under 2**31 rows{END_OF_CHECK}")

    def _import(self, node: Node, location: ir.Location) -> None:
        node.meta.pop("tensor_meta", None)
        args: Any = node.args
        if node.target is call_kernel:
            self._call_kernel(node, *args)
        elif node.target in CONTROL_FLOW:
            self._bind_results(node, ControlFlow(self._builtin, self._inline, self._dims, self._copier).emit(node))
        elif node.target is overridden:
            text, operands = override_text(node)
            values, types = list(map(self._builtin_value, operands)), list(map(self._type, node.meta["val"]))
            self._bind_results(node, self._overrides.call(node, text, values, types))
        elif node.target is call_routine:
            values, types = list(map(self._builtin, args[1])), list(map(self._type, node.meta["val"]))
            self._bind_results(node, self._overrides.call(node, args[0], values, types))
        elif node.target is TRACE:
            values = [self._token or constant(0, "i64"), *map(self._builtin, args[1])]
            (self._token,) = self._overrides.call(node, trace_function(*value_of(args)), values, [values[0].type])
        elif (
            node.target is aten.full.default and can_fill(node.meta["val"].dtype) and not isinstance(args[1], SYMBOLIC)
        ):
            self._bind_builtin(node, filled(node.meta["val"], self._dims(node.meta["val"]), args[1]), node.meta["val"])
        elif node.target is operator.getitem:
            self._import_getitem(location, node)
        elif node.target is aten._assert_scalar.default:
            message = f"a check in the model failed: {args[1]}"
            cf.assert_(self._scalars(expression(args[0])), VALUE_CHECK + message + END_OF_CHECK)
        elif node.target in VALUE_READS:
            self._read_value(node)
        elif node.target is aten.view.dtype or (node.target is aten.reshape.default and self._is_opaque_reshape(node)):
            source, result = value_of(args[0]), node.meta["val"]
            build = flow.tensor_bitcast if node.target is aten.view.dtype else flow.tensor_reshape
            self._bind_builtin(
                node, build(self._type(result), self._builtin(args[0]), self._dims(source), self._dims(result)), result
            )
        else:
            if is_write(node):
                target = args[0] if is_written_in_place(args[0]) else self._copied(node, args[0])
                reads_target = self._lineage.may_read_its_target(node)
                sources = map_arg(args[1:], partial(self._materialized, node)) if reads_target else args[1:]
                node.args = (target, *sources)
            if node.target in _GATHERS and args[0] in self._gathered:
                node.args = (self._apart(node, args[0]), *args[1:])
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), partial(self._as_node, node))
            self._import_torch_op_overload(location, node)
        is_fused = node.target is not call_kernel and self._gathered & set(node.all_input_nodes)
        if is_fused or node.target in (*_GATHERS, aten.select.int, aten.slice.Tensor):
            self._gathered.add(node)
        for symbol, axis in sizes_defined_by(node):
            self._scalars.sources.setdefault(symbol, partial(self._size, node, axis))

    def _unshared(self, function: Function) -> list[Any]:
        """What to return. State and written inputs are later written in place, so nothing else may be their memory."""
        items, (_, updates, _), output = returned(function), function.outputs, function.graph.output_node()
        count, writes_inputs = len(function.outputs.variable), any(STORED not in old.meta for old, _ in updates)
        shared = [
            *(writes_inputs and isinstance(each, Node) for each in items[:count]),
            *(self._lineage.may_be_shared(old, new) for old, new in updates),
        ]
        return [self._copied(output, item) if is_shared else item for item, is_shared in zip_longest(items, shared)]

    def _copied(self, user: Node, source: Node) -> Node:
        return self._stand_in(user, source, self._copier(self._builtin(source), self._dims(source.meta["val"])))

    def _materialized(self, user: Node, source: Node) -> Node:
        """IREE writes in place even while the same dispatch reads the destination, so a source is computed first."""
        if self._lineage.may_be_overwritten(source):  # a barrier would hand on the very memory
            return self._copied(user, source)
        value, sizes = self._builtin(source), self._dims(source.meta["val"])
        value = create("util.optimization_barrier", value.type, value)
        return self._stand_in(user, source, flow.tensor_tie_shape(value, sizes) if sizes else value)

    def _apart(self, user: Node, source: Node) -> Node:
        """IREE would compute a gather's source again for each read, which along a chain grows exponentially.

        It cannot compile a gather from a strided slice at all.
        """
        return self._stand_in(user, source, flow.tensor_clone(self._builtin(source), self._dims(source.meta["val"])))

    def _stand_in(self, user: Node, source: Node, value: ir.Value) -> Node:
        with user.graph.inserting_before(user):
            node = user.graph.call_function(aten.clone.default, (source,))
        node.meta["val"] = source.meta["val"]
        self._bind_builtin(node, value, source.meta["val"])
        return node

    def _is_opaque_reshape(self, node: Node) -> bool:
        """The torch dialect must guess which dynamic axes merge or split, and can guess wrongly; we know the sizes.

        Around a scatter, IREE's attempts to move a reshape fail to compile.
        """
        if any(
            each.target in (aten.index_put.default, aten.scatter_reduce.two)
            for each in (*node.users, *node.all_input_nodes)
        ):
            return True
        shapes = [each.shape for each in (value_of(node.args[0]), node.meta["val"])]
        return any(static(size) in (None, 0) for shape in shapes for size in shape)

    def _call_kernel(self, node: Node, kernel: Kernel, workgroups: Any, sizes: Any, operands: Sequence[Node]) -> None:
        results, symbol = node.meta["val"], self._kernels[kernel]
        narrow = "arith.index_cast" if kernel.size_type == "index" else "arith.trunci"
        count, overwritten = len(sizes) + len(operands), kernel.overwritten_operands
        tied = [*range(count - overwritten, count), *[-1] * (len(results) - overwritten)]
        dispatch = flow.DispatchOp(
            [self._type(result) for result in results],
            [self._scalars.index(expression(workgroups))],
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([symbol, symbol])]),
            [create(narrow, kernel.size_type, self._scalars(expression(size))) for size in sizes]
            + [self._builtin(operand) for operand in operands],
            [size for operand in operands for size in self._dims(value_of(operand))],
            [size for result in results for size in self._dims(result)],
            tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), index) for index in tied]),
        )
        self._bind_results(node, dispatch.operation.results)

    def _bind_results(self, node: Node, values: Sequence[ir.Value]) -> None:
        self._multi_result_nodes.add(node)
        for index, (value, result) in enumerate(zip(values, node.meta["val"], strict=True)):
            self._bind_builtin(node, value, result, index)

    def _read_value(self, node: Node) -> None:
        source, number = value_of(node.args[0]), node.meta["val"]
        value = tensor.extract(self._builtin(node.args[0]), [constant(0, "index")] * source.ndim)  # type: ignore[arg-type]
        wanted = syntax.builtin_type(number)
        if str(value.type) != wanted:
            value = create(
                f"arith.{'extf' if wanted == 'f64' else 'extsi' if source.dtype.is_signed else 'extui'}", wanted, value
            )
        if isinstance(number, torch.SymBool):
            value = create("arith.extui", "i64", value)
        for symbol in symbols_read_by(node):
            self._scalars.sources.setdefault(symbol, lambda: value)

    def _size(self, node: Node, axis: int | None) -> ir.Value:
        if axis is None:
            return create("torch_c.to_i64", "i64", self.resolve_node_value(node))
        return create("arith.index_cast", "i64", tensor.dim(self._builtin(node), constant(axis, "index")))

    def _as_node(self, user: Node, item: Any) -> Any:
        """IREE's importer takes a symbolic number only as a node."""
        if not isinstance(item, SYMBOLIC):
            return item
        if expression(item).is_number:
            return item.node.pytype(expression(item))
        with user.graph.inserting_before(user):
            node = user.graph.call_function(sympy.sympify, name="number")
        node.meta["val"] = item
        self.bind_node_value(node, self._torch_value(item))
        return node

    def _torch_value(self, item: Any) -> ir.Value:
        if isinstance(item, Node):
            return self.resolve_node_value(item)
        return create(f"torch_c.from_{syntax.builtin_type(item)}", syntax.torch_type(item), self._builtin_value(item))

    def _builtin_value(self, item: Any) -> ir.Value:
        if isinstance(item, Node):
            return self._builtin(item)
        return (self._scalars.as_float if isinstance(item, torch.SymFloat) else self._scalars)(expression(item))

    def _builtin(self, node: Node) -> ir.Value:
        return create("torch_c.to_builtin_tensor", self._type(node.meta["val"]), self.resolve_node_value(node))

    def _bind_builtin(self, node: Node, value: ir.Value, example: torch.Tensor, index: int = 0) -> None:
        self.bind_node_value(node, create("torch_c.from_builtin_tensor", syntax.torch_type(example), value), index)

    def _dims(self, example: torch.Tensor) -> list[ir.Value]:
        return [self._scalars.index(expression(size)) for size in example.shape if static(size) is None]

    def _type(self, example: torch.Tensor) -> ir.Type:
        return ir.Type.parse(syntax.builtin_type(example))
