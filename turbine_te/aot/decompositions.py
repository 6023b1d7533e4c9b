"""The table of decompositions that exports on this thread use."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch._decomp import get_decompositions, remove_decompositions
from torch._ops import OpOverload, OpOverloadPacket

from turbine_te.dynamo.user_decompositions import Table, default_table
from turbine_te.errors import UsageError


class _Tables(threading.local):
    def __init__(self) -> None:
        self.stack: list[Table] = []


_tables = _Tables()


def current_aot_decompositions() -> Table:
    """A copy of the table, from each overload to its decomposition."""
    return dict(_tables.stack[-1] if _tables.stack else default_table())


@contextmanager
def extend_aot_decompositions(
    *, from_current: bool = True, add_ops: Sequence[Any] | None = None, remove_ops: Sequence[Any] | None = None
) -> Iterator[Table]:
    """Yields the table that holds inside: the current or an empty one, plus `add_ops`, less `remove_ops`.

    An op that is not in it stays whole in `mlir_module`, if IREE knows it.
    """
    table = current_aot_decompositions() if from_current else {}
    table.update(registered(add_ops or ()))
    remove_decompositions(table, _checked(remove_ops or ()))  # type: ignore[arg-type]
    _tables.stack.append(table)
    try:
        yield table
    finally:
        _tables.stack.pop()


def registered(ops: Sequence[Any]) -> Table:
    return dict(get_decompositions(_checked(ops)))  # type: ignore[arg-type]


def _checked(ops: Sequence[Any]) -> list[Any]:
    for op in (listed := list(ops)):
        if not isinstance(op, OpOverload | OpOverloadPacket):
            raise UsageError(f"expected an entry of torch.ops, but got {op!r}")
    return listed
