"""The elementwise work that a kernel does on its results before it stores them."""

from collections.abc import Sequence

import torch

from turbine_te.dynamo.fusion import COLUMN, NUMBER, SOURCE, TENSOR, Step
from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Builder, Index, Value
from turbine_te.kernels.cpu.functions import OPERATIONS

PARTNER = "partner"  # a leaf that the same kernel computes, as a gated layer's second product
UNCHANGED = (Step(SOURCE),)


class Evaluator:
    """Declares a formula's operands: tensors in `dtype`, and columns in float32."""

    def __init__(self, b: Builder, steps: Sequence[Step], dtype: torch.dtype, rows: Index, columns: int) -> None:
        self._steps, self._columns = steps, columns
        kinds = {TENSOR: (formats.STORAGE[dtype], rows * columns), COLUMN: ("f32", columns)}
        self._buffers = {place: b.buffer(*kinds[step.op]) for place, step in enumerate(steps) if step.op in kinds}

    def prefetch(self, row: Index, column: Index) -> None:
        for place, buffer in self._buffers.items():
            if self._steps[place].op == TENSOR:
                buffer.prefetch(row * self._columns + column)

    def __call__(
        self, source: Value, row: Index, column: Index, count: Index | None, partner: Value | None = None
    ) -> Value:
        values: list[Value] = []
        for place, step in enumerate(self._steps):
            if place in self._buffers:
                offset = column if step.op == COLUMN else row * self._columns + column
                values.append(formats.load_floats(self._buffers[place], offset, count))
            elif step.op == NUMBER:
                values.append(source.like(float.fromhex(step.number)))
            elif step.op in (SOURCE, PARTNER):
                values.append(source if step.op == SOURCE or partner is None else partner)
            else:
                values.append(OPERATIONS[step.op](*(values[each] for each in step.operands)))
        return values[-1]
