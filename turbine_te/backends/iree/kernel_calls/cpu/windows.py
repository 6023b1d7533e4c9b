"""Calls of the kernels for convolution and pooling."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import pad
from torch.utils._python_dispatch import _disable_current_modes

from turbine_te.backends.iree.kernel_calls.call import FLOATS, KernelCaller, calling, has_fixed_sizes, is_empty
from turbine_te.backends.iree.kernel_calls.cpu.channels_last import channels_last, follow, replace_by_channels_last
from turbine_te.backends.iree.kernel_calls.cpu.formula import formula_operands
from turbine_te.dynamo.decompositions import Decompositions
from turbine_te.dynamo.decompositions.pooling import per_axis
from turbine_te.dynamo.fusion import Formula, find_formula
from turbine_te.dynamo.nodes import arguments, value_of
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.rewrite import Recorder, recording
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.matmul import Convolution
from turbine_te.kernels.cpu.panels import Panels, vectors_for
from turbine_te.kernels.cpu.sliding import MAX_TAPS, Sliding
from turbine_te.kernels.cpu.windows import Axis, Windows
from turbine_te.kernels.kernel import Kernel, ceil_div, round_up

aten = torch.ops.aten
_MAXIMA = {aten.max_pool1d.default: 1, aten.max_pool2d.default: 2, aten.max_pool3d.default: 3}
_MEANS = {aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}
_SHORT_RUN = 16  # with fewer channels, the taps along the last axis are read as one
_MOST_PHASES = 16  # of a transposed convolution, each of which is a kernel
# From the operands, the windows and the count of rows: the kernel, less its formula, and its own operands.
Plan = Callable[..., tuple[Callable[..., Kernel], list[Tensor | None]]]


def _windowed(plan: Plan, axes: Sequence[Axis], operands: Sequence[Tensor | None]) -> None:
    """Only a node's target, which holds a kernel's place until the ops after it have their channels last too."""


def replace_windowed_ops(function: Function, isa: Isa) -> None:
    graph = function.graph
    if not any(graph.find_nodes(op="call_function", target=op) for op in (aten.convolution.default, *_MAXIMA, *_MEANS)):
        return
    for node in list(graph.nodes):
        if node.target is aten.convolution.default:
            _hold_convolution(function, isa, node)
        elif node.target in _MAXIMA or node.target in _MEANS:
            _hold_pooling(function, isa, node)
        else:
            follow(function, node)
    simplify(function)
    for node in graph.find_nodes(op="call_function", target=_windowed):
        formula = find_formula(node, int(value_of(node).shape[-1]))
        with calling(function, formula.last) as caller:
            caller.recorder.replace(formula.last, _call(caller, node, formula))


def _hold_convolution(function: Function, isa: Isa, node: Node) -> None:
    given = arguments(node)
    x, weight = value_of([given["input"], given["weight"]])
    axes = _axes(x, value_of(node), weight.shape[2:], given["stride"], given["padding"], given["dilation"])
    if not axes or not has_fixed_sizes(*weight.shape, given["groups"]):
        return
    is_depthwise = (
        value_of(node).shape[1] == x.shape[1] == given["groups"] > 1 and math.prod(weight.shape[2:]) <= MAX_TAPS
    )
    joins_taps = given["groups"] == 1 and x.shape[1] < _SHORT_RUN and not given["transposed"]
    plan = partial(_depthwise, isa) if is_depthwise else partial(_dense, isa, int(given["groups"]), bool(joins_taps))
    if not given["transposed"]:
        _hold(function, node, plan, axes, given["weight"], given["bias"])
    elif math.prod(axis.stride for axis in axes) <= _MOST_PHASES and all(
        axis.dilation == 1 and axis.taps >= axis.stride for axis in axes
    ):
        _hold_transposed(function, node, plan, axes)


def _hold_transposed(function: Function, node: Node, plan: Plan, axes: Sequence[Axis]) -> None:
    """The results at each offset within the stride are an ordinary convolution with some of the taps, reversed."""
    given, (batch, channels, *sizes), rank = arguments(node), value_of(node).shape, len(axes)
    counts = [ceil_div(size, axis.stride) for size, axis in zip(sizes, axes, strict=True)]
    with recording(function, node, Decompositions()) as recorder:
        x, (weight, bias) = (
            channels_last(recorder, node.args[0], rank + 2),
            recorder.values([given["weight"], given["bias"]]),
        )
        weight, phases = weight.unflatten(0, (given["groups"], -1)).transpose(1, 2).flatten(0, 1), []
        for offsets in itertools.product(*(range(axis.stride) for axis in axes)):
            taps, own = weight, []
            for place, (axis, offset, count) in enumerate(zip(axes, offsets, counts, strict=True), 2):
                skipped, first = divmod(offset + axis.padding, axis.stride)
                taps = aten.slice.Tensor(taps, place, first, None, axis.stride).flip(place)
                length = int(taps.shape[place])
                own.append(Axis(axis.size, static(count), length, 1, length - 1 - skipped, 1))
            phases.append(_held(function, recorder, plan, own, [x, taps, bias], (batch, *counts, channels)))
        for place, axis in reversed(list(enumerate(axes, 1))):
            runs = [phases[first : first + axis.stride] for first in range(0, len(phases), axis.stride)]
            phases = [torch.stack(run, place + 1).flatten(place, place + 1) for run in runs]
        result = phases[0]
        for place, size in enumerate(sizes, 1):
            result = result.narrow(place, 0, size)
        replace_by_channels_last(recorder, node, result)


def _hold_pooling(function: Function, isa: Isa, node: Any) -> None:
    given, rank = arguments(node), (_MAXIMA | _MEANS)[node.target]
    settings = (
        given["kernel_size"],
        given["stride"] or given["kernel_size"],
        given["padding"],
        given.get("dilation", 1),
    )
    taps, stride, padding, dilation = per_axis(rank, *([each] if isinstance(each, int) else each for each in settings))
    x = value_of(given["self"])
    axes = _axes(x, value_of(node), taps, stride, padding, dilation) if x.ndim == rank + 2 else None
    if not axes or math.prod(taps) > MAX_TAPS:
        return
    if node.target in _MAXIMA:
        options: dict[str, Any] = {"operation": "max"}
    elif given["divisor_override"] or (given["count_include_pad"] and not given["ceil_mode"]):
        options = {"operation": "sum", "divisor": given["divisor_override"] or math.prod(taps)}
    elif not given["count_include_pad"] or not any(padding):
        options = {"operation": "mean"}
    else:
        return
    _hold(function, node, lambda windows, x: (partial(Sliding, isa, windows=windows, **options), [x]), axes)


def _axes(x: Tensor, result: Tensor, *settings: Sequence[int]) -> tuple[Axis, ...] | None:
    """From the taps, strides, paddings and dilations, if a kernel applies."""
    fixed: Any = [[static(each) for each in setting] for setting in settings]
    if x.dtype not in FLOATS or is_empty(x) or not has_fixed_sizes(x.shape[1]) or any(None in each for each in fixed):
        return None
    return tuple(map(Axis, map(static, x.shape[2:]), map(static, result.shape[2:]), *fixed))


def _hold(function: Function, node: Node, plan: Plan, axes: Sequence[Axis], *others: Node | None) -> None:
    example = value_of(node)
    with recording(function, node) as recorder:
        operands = [channels_last(recorder, node.args[0], example.ndim), *recorder.values(others)]
        shape = (example.shape[0], *example.shape[2:], example.shape[1])
        replace_by_channels_last(recorder, node, _held(function, recorder, plan, axes, operands, shape))


def _held(function: Function, recorder: Recorder, plan: Plan, axes: Sequence[Axis], operands: Any, shape: Any) -> Any:
    with _disable_current_modes(), function.fake_mode:
        result = torch.empty(shape, dtype=operands[0].dtype)
    return recorder.call(_windowed, (plan, axes, operands), {}, result)


def _call(caller: KernelCaller, node: Any, formula: Formula) -> Tensor:
    plan, axes, (x, *others) = caller.recorder.values(node.args)
    *leading, columns = value_of(node).shape
    rows = math.prod(leading)
    make, operands = plan(Windows(tuple(axes), int(x.shape[-1])), x, *others)
    kernel = make(rows=static(rows), dtype=x.dtype, formula=formula.steps)
    sizes = [rows, *(each for pair in zip(operands[0].shape[1:-1], leading[1:], strict=True) for each in pair)]
    operands += formula_operands(caller, formula, int(columns))
    return caller.call(kernel, sizes, operands, [(value_of(formula.last).shape, x.dtype)])[0]


def _depthwise(isa: Isa, windows: Windows, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    make = partial(Sliding, isa, windows=windows, operation="weigh", bias=bias is not None)
    return make, [x, weight.float().flatten(1).t(), None if bias is None else bias.float()]


def _dense(
    isa: Isa, groups: int, joins_taps: bool, windows: Windows, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Any:
    columns, group_channels = map(int, weight.shape[:2])
    weight, (*axes, last), channels = weight.movedim(1, -1), windows.axes, windows.channels
    paired = isa.bf16_dot and x.dtype == torch.bfloat16 and (groups == 1 or group_channels % 2 == 0)
    if paired and channels % 2:
        x, weight, channels = pad(x, (0, 1)), pad(weight, (0, 1)), channels + 1
    if joins_taps and last.dilation == 1 and last.taps > 1:
        x = pad(x, (0, 0, last.padding, last.padding)) if last.padding else x
        last = replace(last, size=static(x.shape[-2]), taps=1, padding=0)

    vectors = vectors_for(isa, [columns // groups])
    padded = round_up(columns // groups, vectors * isa.lanes)
    panels = Panels(isa, padded * groups, int(math.prod(weight.shape[1:])), weight.dtype, paired, vectors)

    def by_group(matrix: Tensor) -> Tensor:
        extra = padded - columns // groups
        return pad(matrix.unflatten(0, (groups, -1)), (0, 0, 0, extra)).flatten(0, 1) if extra else matrix

    windows = Windows((*axes, last), channels)
    make = partial(
        Convolution, isa, panels=panels, widths=(columns,), bias=bias is not None, windows=windows, groups=groups
    )
    packed_bias = None if bias is None else panels.pack_columns(by_group(bias.unsqueeze(1)))
    return make, [x if paired else x.float(), panels.pack(by_group(weight.flatten(1))), packed_bias]
