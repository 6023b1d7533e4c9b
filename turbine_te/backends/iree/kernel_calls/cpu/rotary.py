"""Calls of the kernel for rotary positions."""

from torch.fx import Node

from turbine_te.backends.iree.kernel_calls.call import calling
from turbine_te.backends.iree.kernel_calls.rotation import Rotation
from turbine_te.dynamo.program import Function
from turbine_te.dynamo.sizes import static
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.cpu.rotary import Rotary


def replace_rotation(function: Function, isa: Isa, node: Node, found: Rotation) -> None:
    with calling(function, node) as caller:
        # Products make the heads next to the channels, and attention reads them so; the transposes then cancel.
        x, *tables = (
            each[(None,) * (4 - each.ndim)].transpose(found.head_axis, 2)
            for each in caller.recorder.values([found.x, *found.angles])
        )
        outer, inner, heads, depth = x.shape
        operands = [x, *(each.float().expand(outer, inner, 1, depth) for each in tables)]
        kernel = Rotary(isa, static(outer * inner), int(heads), int(depth), x.dtype)
        (result,) = caller.call(kernel, [outer * inner], operands, [(x.shape, x.dtype)])
        caller.recorder.replace(node, result.transpose(found.head_axis, 2))
