"""Runs a program as it is lowered for a GPU, on the CPU: kernels in Triton's interpreter, and the rest in torch."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from torch.fx import Node
from torch.fx.node import map_aggregate
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from turbine_te.backends.iree.kernel_calls import call_kernel, use_kernels
from turbine_te.dynamo.nodes import VALUE_READS, symbols_read_by
from turbine_te.dynamo.overrides import choose_overrides, overridden
from turbine_te.dynamo.program import STORED
from turbine_te.dynamo.sizes import SYMBOLIC, expression
from turbine_te.errors import InputError
from turbine_te.kernels.cuda.binary import Buffer, RunTimeSize
from turbine_te.kernels.cuda.gpu import GPUS
from turbine_te.kernels.cuda.hopper import HopperMatmul
from turbine_te.kernels.cuda.kernel import ELEMENTS

_FORMATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
_DTYPES = {element: dtype for dtype, element in ELEMENTS.items()} | {"i64": torch.int64}
_GUARD = 256  # bytes on either side of a buffer


class Interpreted:
    """Takes tensors and returns a list of them. Each entry point is an item, and calling it runs the first."""

    def __init__(self, program, architecture):
        self.tensors, self.state, self.launched = program.tensors, {}, set()
        self.functions = {entry.name: entry.variants[0].copy() for entry in program.entry_points}
        self.function = next(iter(self.functions.values()))
        regions = [region for function in self.functions.values() for region in function.with_regions]
        for region in regions:
            choose_overrides(region, "mlir")
            use_kernels(region, GPUS[architecture])
        self.kernels = [node.args[0] for region in regions for node in region.graph.nodes if node.target is call_kernel]

    def __call__(self, *inputs):
        return self._run(self.function, *inputs)

    def __getitem__(self, name):
        return partial(self._run, self.functions[name])

    def _run(self, function, *inputs):
        values = dict(zip(function.inputs, map(torch.as_tensor, inputs), strict=True))
        for node in function.stored:
            key = node.meta[STORED]
            values[node] = self.state[key] if key in self.state else self.tensors[key].content()
        axes = {axis.symbol: inputs[axis.input].shape[axis.axis] for axis in function.sizes.axes}
        symbols = {symbol: dimension.value.subs(axes) for symbol, dimension in function.sizes.dimensions.items()}

        def value(item):
            if isinstance(item, SYMBOLIC):
                return item.node.pytype(expression(item).subs(symbols))
            return values[item] if isinstance(item, Node) else item

        for node in function.graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_aggregate((node.args, node.kwargs), value)
                if node.target is call_kernel:
                    results = [(list(map(value, each.shape)), each.dtype) for each in node.meta["val"]]
                    values[node] = self._launch(*args, results)
                elif node.target in VALUE_READS:
                    symbols |= dict.fromkeys(symbols_read_by(node), args[0].item())
                elif node.target is torch.ops.aten._assert_scalar.default and not args[0]:
                    raise InputError(args[1])
                elif node.target is overridden:
                    values[node] = [args[0](*args[2], **args[3])]
                else:
                    values[node] = node.target(*args, **kwargs)
        results, updates, status = function.outputs
        self.state |= {old.meta[STORED]: values[new] for old, new in updates}
        if status and values[status]:
            raise InputError(function.checks[values[status] - 1])
        return [value(item) for item in results if item is not None]

    def _launch(self, kernel, workgroups, sizes, operands, result_types):
        read = [_guarded(each.shape, each.dtype).copy_(each) for each in operands]
        results = [_guarded(*each) for each in result_types]
        for place in reversed(range(kernel.overwritten_operands)):
            results[place] = read.pop()
        if workgroups:
            self.launched.add(kernel)
            if isinstance(kernel, HopperMatmul):  # Gluon has no interpreter
                kernel = kernel.plain()
                workgroups = kernel.workgroups(*(sizes or [kernel.rows]))
            launch, tensors, numbers = kernel.launch(), iter([*read, *results]), iter(sizes)
            arguments = _bound(launch.arguments, tensors, numbers)
            with _interpreting():
                interpreter.InterpretedFunction(launch.function.fn)[(workgroups,)](*arguments)
        for result in results:
            memory = torch.empty(0, dtype=torch.uint8).set_(result.untyped_storage())
            assert (torch.cat([memory[:_GUARD], memory[-_GUARD:]]) == 0xFF).all(), "a write outside the result"
        return results


def _guarded(shape, dtype):
    """NaN within and around, which shows what was left unwritten and what was read from outside."""
    length = torch.Size(shape).numel() * dtype.itemsize
    return torch.full((length + 2 * _GUARD,), 0xFF, dtype=torch.uint8)[_GUARD:-_GUARD].view(dtype).view(shape)


def _bound(argument, tensors, numbers):
    if isinstance(argument, tuple):
        return tuple(_bound(item, tensors, numbers) for item in argument)
    if isinstance(argument, Buffer):
        return next(tensors).view(_DTYPES[argument.element])
    return next(numbers) if isinstance(argument, RunTimeSize) else copy.copy(argument)


@contextmanager
def _interpreting():
    """TRITON_INTERPRET would hold for the whole process, which also compiles.

    The interpreter's own conversions neither round to even nor saturate, and it multiplies bfloat16 as integers.
    """

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def convert(_builder, source, wanted, *_):
        values, name = _values(source), wanted.scalar.name
        if name.startswith("fp8"):
            limit = float(ml_dtypes.finfo(_FORMATS[name]).max)
            values = np.clip(values, -limit, limit)
        stored = interpreter._get_np_dtype(wanted)
        return interpreter.TensorHandle(values.astype(_FORMATS.get(name, stored)).view(stored), wanted.scalar)

    def dot(_builder, a, b, total, *_):
        product = _values(a).astype(np.float32) @ _values(b).astype(np.float32)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    replaced = {"cast_impl": convert, "create_fp_to_fp": convert, "create_dot": dot}
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        stack.enter_context(mock.patch.multiple(interpreter.InterpreterBuilder, **replaced))
        stack.callback(interpreter._patch_lang(tl.standard.cdiv.fn).restore)
        yield


def _values(handle):
    name = handle.dtype.scalar.name
    return handle.data.view(_FORMATS[name]).astype(np.float32) if name in _FORMATS else handle.data
