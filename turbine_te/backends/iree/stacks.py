"""The results of a scan so far. IREE writes a global in place, but would copy a carried tensor whole at each step."""

from iree.compiler import ir
from iree.compiler.dialects import flow, util

_NEVER_INLINED = "attributes {inlining_policy = #util.inline.never}"


class Stack:
    """It is begun and ended in calls, or IREE would pass the first value around the loop to the last read."""

    def __init__(self, first: ir.Value, sizes: list[ir.Value]) -> None:
        self._type, self.sizes, module = first.type, sizes, ir.InsertionPoint.current.block.owner
        while module.parent is not None:
            module = module.parent
        present = module.regions[0].blocks[0].operations
        self._name = name = f"turbine_te$stack{len(present)}"
        parts = ir.Module.parse(f"""
util.global private mutable @{name} : {self._type}
util.func private @{name}$begin(%first: {self._type}) {_NEVER_INLINED} {{
  util.global.store %first, @{name} : {self._type}
  util.return
}}
util.func private @{name}$end() -> {self._type} {_NEVER_INLINED} {{
  %last = util.global.load @{name} : {self._type}
  util.return %last : {self._type}
}}""")
        earliest = present[0]
        for part in list(parts.body.operations):
            part.move_before(earliest)  # IREE converts a global's uses only after the global
        util.CallOp([], f"{name}$begin", [first])

    def load(self) -> ir.Value:
        return self._sized(util.global_load(self._type, self._name))

    def store(self, value: ir.Value) -> None:
        util.global_store(value, self._name)

    def end(self) -> ir.Value:
        return self._sized(util.CallOp([self._type], f"{self._name}$end", []).result)

    def _sized(self, value: ir.Value) -> ir.Value:
        return flow.tensor_tie_shape(value, self.sizes) if self.sizes else value
