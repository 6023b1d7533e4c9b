"""Calls of the matrix-product kernel."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from turbine_te.backends.iree.kernel_calls.call import KernelCaller, call_kernel, calling
from turbine_te.backends.iree.kernel_calls.cpu.broadcasts import PACKED
from turbine_te.backends.iree.kernel_calls.cpu.formula import formula_operands
from turbine_te.backends.iree.kernel_calls.cpu.parts import Part, grouped
from turbine_te.backends.iree.kernel_calls.product import Operand, find_product
from turbine_te.backends.iree.kernel_calls.rows import RowKernels, quantize_rows
from turbine_te.dynamo.fusion import COLUMN, TENSOR, Formula, Step, find_formula, unreshaped
from turbine_te.dynamo.nodes import remove_dead_nodes, value_of
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.formula import PARTNER, UNCHANGED
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.matmul import Matmul
from turbine_te.kernels.cpu.panels import Panels, vectors_for
from turbine_te.kernels.cpu.rows import Rows
from turbine_te.kernels.kernel import ceil_div, round_up
from turbine_te.recipe import FP8_DTYPES

_FITS_BFLOAT16 = (torch.bfloat16, *FP8_DTYPES)
_MOST_RESULTS = 4
_PREPARED_DEPTH = 4096  # the row lies on the stack


def replace_products(function: Function, isa: Isa, row_kernels: RowKernels) -> None:
    products = {node: found for node in function.graph.nodes if (found := find_product(node))}
    # From the end, so that no product's operands are replaced before it is.
    for group in reversed(list(grouped(products))):
        call = _Calls(function, isa, row_kernels)
        for part in list(group):
            if part in group and (gate := _with_partner(part, group)):
                call([part, gate[0]], gate[1])
                group = [each for each in group if each not in (part, gate[0])]
        plain = []
        for part in group:
            if (formula := find_formula(part.node, len(part.columns))).steps == UNCHANGED:
                plain.append(part)
            else:
                call([part], formula)
        for first in range(0, len(plain), _MOST_RESULTS):
            call(plain[first : first + _MOST_RESULTS], None)


def _with_partner(part: Part, group: Sequence[Part]) -> tuple[Part, Formula] | None:
    """Another part whose only use is in this part's formula, as in a gated layer, and the formula for both."""
    formula = find_formula(part.node, len(part.columns))
    places = [place for place, step in enumerate(formula.steps) if step.op in (TENSOR, COLUMN)]
    for number, (place, other) in enumerate(zip(places, formula.others, strict=True)):
        for partner in (
            each for each in group if each.node is unreshaped(other) and len(each.columns) == len(part.columns)
        ):
            if formula.steps[place].op == TENSOR and len(other.users) == len(partner.node.users) == 1:
                steps = (*formula.steps[:place], Step(PARTNER), *formula.steps[place + 1 :])
                others, shapes = ((*each[:number], *each[number + 1 :]) for each in (formula.others, formula.shapes))
                return partner, Formula(steps, others, shapes, formula.last)
    return None


class _Calls:
    def __init__(self, function: Function, isa: Isa, row_kernels: RowKernels) -> None:
        self._function, self._isa, self._row_kernels = function, isa, row_kernels

    def __call__(self, parts: Sequence[Part], formula: Formula | None) -> None:
        """With a formula there is one result, and a second part is its partner. With none, each part is a result."""
        isa, product, stored_as = self._isa, parts[0].product, parts[0].stored_as
        replaced = [formula.last] if formula else [part.node for part in parts]
        widths = tuple(len(part.columns) for part in parts[: len(replaced)])
        interleaved = len(parts) // len(replaced)
        vectors = vectors_for(isa, [width * interleaved for width in widths])
        reach = vectors * isa.lanes // interleaved
        paired = isa.bf16_dot and {product.x.example.dtype, product.weight.example.dtype} <= set(_FITS_BFLOAT16)
        columns = sum(round_up(len(part.columns), reach) for part in parts)
        panels = Panels(isa, columns, product.depth, stored_as, paired, vectors)

        def joined(tensors: Sequence[Tensor]) -> Tensor:
            pieces = [each[part.columns.start : part.columns.stop] for each, part in zip(tensors, parts, strict=True)]
            pieces = [pad(each, (0, 0, 0, extra)) if (extra := -len(each) % reach) else each for each in pieces]
            if interleaved > 1:
                return torch.cat([each.reshape(-1, reach, each.shape[1]) for each in pieces], 1).flatten(0, 1)
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        with calling(self._function, min(replaced)) as caller:
            values, products = caller.recorder.values, [part.product for part in parts]
            activations, x_scale = _activations(caller, self._row_kernels, product.x, panels, product.scale_depth)
            kernel = Matmul(
                isa,
                rows=static(product.rows),
                panels=panels,
                dtype=product.dtype,
                widths=widths,
                x_scale=x_scale is not None,
                weight_scale=product.weight.scale is not None,
                scale_block=product.scale_block,
                bias=any(each.bias for each in products),
                formula=formula.steps if formula else UNCHANGED,
            )
            weights = [panels.bits(values(each.weight.values)) for each in products]
            packed = [panels.pack(joined(weights))]
            if kernel.weight_scale:
                scales: list[Any] = [each.weight.scales(caller, product.scale_depth) for each in products]
                packed.append(panels.pack_columns(joined(scales)))
            if kernel.bias:
                biases = [values(each.bias).float() if each.bias else torch.zeros(()) for each in products]
                biases = [bias.expand(each.columns).unsqueeze(1) for bias, each in zip(biases, products, strict=True)]
                packed.append(panels.pack_columns(joined(biases)))
            for each in packed:
                unreshaped(caller.recorder.node_of(each)).meta[PACKED] = True
            operands = [activations, x_scale, *packed]
            operands += formula_operands(caller, formula, widths[0]) if formula else []
            results = caller.call(
                kernel, [product.rows], operands, [(each.shape, product.dtype) for each in value_of(replaced)]
            )
            for node, result in zip(replaced, results, strict=True):
                caller.recorder.replace(node, result)


def _activations(
    caller: KernelCaller, row_kernels: RowKernels, x: Operand, panels: Panels, scale_depth: int
) -> tuple[Tensor, Tensor | None]:
    """x as the kernel reads it, and its scales. Codes made just for this product never exist as bytes."""
    dtype, width = torch.bfloat16 if panels.paired else torch.float32, panels.steps * panels.per_step
    source = x.source(dtype, width)
    if source is None:
        values = caller.recorder.values(x.values).to(dtype)
        padded = torch.nn.functional.pad(values, (0, width - panels.depth)) if width > panels.depth else values
        return padded, x.scales(caller, scale_depth)

    floats, quantization = source
    scale = None if quantization.dynamic else x.scales(caller, x.scale_depth)
    values, scale = quantize_rows(caller, row_kernels, caller.recorder.values(floats), scale, quantization)
    return values, scale.expand(-1, ceil_div(panels.depth, scale_depth))


def prepare_single_rows(function: Function) -> None:
    """Moves the norm and the quantization of a single row into the product that alone reads it."""
    calls: list[Any] = function.graph.find_nodes(op="call_function", target=call_kernel)
    for node in calls:
        kernel, _, _, operands = node.args
        if type(kernel) is not Matmul or kernel.rows != 1 or operands[0].target is not operator.getitem:
            continue
        producer = operands[0].args[0]
        rows = producer.args[0] if producer.target is call_kernel else None
        if not isinstance(rows, Rows) or rows.rows != 1 or not rows.width == kernel.panels.depth <= _PREPARED_DEPTH:
            continue
        computes_scales = bool(rows.quantization and rows.quantization.dynamic)
        made = operands[: 1 + computes_scales]
        places = range(len(producer.meta["val"]))[-len(made) :]
        is_last_results = [each.args for each in made] == [(producer, place) for place in places]
        if is_last_results and set(producer.users) == set(made) and all(len(each.users) == 1 for each in made):
            node.update_arg(0, replace(kernel, preparation=rows))
            node.update_arg(3, [*producer.args[3], *operands[len(made) :]])
    remove_dead_nodes(function.graph)
