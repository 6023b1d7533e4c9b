"""Prints tensors at run time."""

from collections.abc import Sequence

from torch import Tensor

from turbine_te.backends.iree.host_code import HostCode, Value, parameters, types
from turbine_te.backends.iree.syntax import builtin_type, quote


def trace_function(key: str, examples: Sequence[Tensor]) -> str:
    """IREE would print each tensor as soon as it is ready. A token that passes from call to call keeps the order."""
    body, token = HostCode(), Value("%token", "i64")
    tensors = [Value(f"%tensor{number}", builtin_type(example)) for number, example in enumerate(examples)]
    sizes = [size for tensor in tensors for size in body.dynamic_sizes(tensor)]
    # IREE cannot parse this op's own syntax once two tensors have dynamic sizes.
    properties = f"key = {quote(key)}, operandSegmentSizes = array<i32: {len(tensors)}, {len(sizes)}>"
    operands = ", ".join(each.name for each in tensors + sizes)
    return f"""
util.func @trace({parameters([token, *tensors])}) -> i64 attributes {{inlining_policy = #util.inline.never}} {{
  {body}
  "flow.tensor.trace"({operands}) <{{{properties}}}> : ({types(tensors + sizes)}) -> ()
  %next = util.optimization_barrier %token : i64
  util.return %next : i64
}}"""
