"""Control flow, in MLIR's `scf` dialect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import flow, scf, tensor
from torch import Tensor
from torch.fx import Node

from turbine_te.backends.iree.copies import Copier
from turbine_te.backends.iree.overrides import cast_tensor
from turbine_te.backends.iree.scalars import constant, create
from turbine_te.backends.iree.stacks import Stack
from turbine_te.backends.iree.syntax import builtin_type
from turbine_te.dynamo import regions as nodes
from turbine_te.dynamo.nodes import value_of
from turbine_te.dynamo.program import Function

_DYNAMIC = -(2**63)  # marks an offset or a size that an operand gives


@dataclass
class ControlFlow:
    """All values are builtin tensors."""

    value: Callable[[Node], ir.Value]
    inline: Callable[[Function, Sequence[ir.Value]], list[ir.Value]]  # imports a region at the insertion point
    dims: Callable[[Tensor], list[ir.Value]]  # the dynamic sizes of an example
    copy: Copier

    def emit(self, node: Any) -> list[ir.Value]:
        regions, inputs, _, *rest = node.args
        method = {nodes.branch: self._branch, nodes.loop: self._loop, nodes.scan: self._scan}[node.target]
        return method(node.meta["val"], regions, inputs, *rest)  # type: ignore[operator,no-any-return]

    def _branch(self, results: Any, regions: Any, inputs: Any, predicate: Node) -> list[ir.Value]:
        values, types = list(map(self.value, inputs)), list(map(_type, results))
        op = scf.IfOp(tensor.extract(self.value(predicate), []), types, has_else=True)
        for region, block in zip(regions, (op.then_block, op.else_block), strict=True):
            with ir.InsertionPoint(block):
                examples = value_of(region.outputs.results)
                own = self._apart(self._own(self.inline(region, values), examples), examples)
                scf.YieldOp(list(map(cast_tensor, own, types)))
        return list(op.results)

    def _loop(self, results: Any, regions: Any, inputs: Any, carried: int) -> list[ir.Value]:
        values, types = list(map(self.value, inputs)), list(map(_type, results))
        op = scf.WhileOp(types, self._apart(self._own(values, results), results))
        before, after = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(before):
            *new, goes_on = self.inline(regions[0], [*self._sized(before.arguments, results), *values[carried:]])
            scf.ConditionOp(tensor.extract(goes_on, []), list(map(cast_tensor, new, types)))
        with ir.InsertionPoint(after):
            new = self.inline(regions[1], [*self._sized(after.arguments, results), *values[carried:]])
            scf.YieldOp(self._apart(self._own(new, results), results))
        return self._sized(op.results, results)

    def _scan(self, results: Any, regions: Any, inputs: Any, carried: int, scanned: int) -> list[ir.Value]:
        values, end = list(map(self.value, inputs)), carried + scanned
        shapes = [(_type(each), self.dims(each)) for each in results[carried:]]
        stacks = [Stack(self.copy(flow.tensor_empty(kind, sizes), sizes), sizes) for kind, sizes in shapes]
        count = tensor.dim(values[carried], zero := constant(0, "index"))
        results = results[:carried]
        op = scf.ForOp(zero, count, constant(1, "index"), self._apart(self._own(values, results), results))
        with ir.InsertionPoint(op.body):
            state, step = self._sized(op.inner_iter_args, results), op.induction_variable
            rows = [
                tensor.extract_slice(_type(row), whole, *self._window(row, step))
                for whole, row in zip(values[carried:end], value_of(regions[0].inputs[carried:end]), strict=True)
            ]
            new = self.inline(regions[0], [*state, *rows, *values[end:]])
            for value, stack, row in zip(
                new[carried:], stacks, value_of(regions[0].outputs.results[carried:]), strict=True
            ):
                stack.store(tensor.insert_slice(value, stack.load(), *self._window(row, step)))
            scf.YieldOp(self._apart(self._own(new, results), results))
        return [*self._sized(op.results, results), *(self.copy(stack.end(), stack.sizes) for stack in stacks)]

    def _own(self, values: Sequence[ir.Value], examples: Sequence[Tensor]) -> list[ir.Value]:
        """IREE fails where the memory of a constant or an input joins other memory."""
        pairs = zip(values, examples, strict=False)
        return [self.copy(cast_tensor(value, _type(example)), self.dims(example)) for value, example in pairs]

    def _apart(self, values: Sequence[ir.Value], examples: Sequence[Tensor]) -> list[ir.Value]:
        """Hides where tensors lie in a shared allocation. Where paths join, IREE can take a dynamic offset for 0."""
        if not any(map(self.dims, examples)):
            return list(values)
        return self._sized([create("util.optimization_barrier", value.type, value) for value in values], examples)

    def _window(self, row: Tensor, step: ir.Value) -> tuple[Any, ...]:
        """The dynamic and then the static offsets, sizes and strides of one row."""
        sizes = [1, *(_DYNAMIC if size < 0 else size for size in _type(row).shape)]
        return [step], self.dims(row), [], [_DYNAMIC, *[0] * row.ndim], sizes, [1] * len(sizes)

    def _sized(self, values: Sequence[ir.Value], examples: Sequence[Tensor]) -> list[ir.Value]:
        """IREE cannot tell by itself that a carried tensor keeps its shape."""
        pairs = zip(values, map(self.dims, examples), strict=True)
        return [flow.tensor_tie_shape(value, sizes) if sizes else value for value, sizes in pairs]


def _type(example: Tensor) -> ir.Type:
    return ir.Type.parse(builtin_type(example))
