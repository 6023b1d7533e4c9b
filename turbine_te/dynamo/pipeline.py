"""The passes that every back end shares, in order."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from turbine_te.dynamo.decompositions import KEPT_WHOLE, Decompositions
from turbine_te.dynamo.passes.check_choices import check_choices
from turbine_te.dynamo.passes.check_divisors import check_divisors
from turbine_te.dynamo.passes.check_indices import check_indices
from turbine_te.dynamo.passes.expand_custom_ops import expand_custom_ops
from turbine_te.dynamo.passes.guard_writes import guard_writes
from turbine_te.dynamo.passes.lift_checks import lift_checks
from turbine_te.dynamo.passes.settle_empty import settle_empty
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.passes.split_complex import split_complex
from turbine_te.dynamo.passes.widen_reads import widen_reads
from turbine_te.dynamo.program import STORED, Outputs, Program
from turbine_te.dynamo.rewrite import apply_rules
from turbine_te.dynamo.user_decompositions import is_kept
from turbine_te.ops.cache import WRITE_CACHE
from turbine_te.ops.registry import BODIES, is_ours


@contextmanager
def without_collections() -> Iterator[None]:
    """Tracing makes many objects that stay alive, and searching them for garbage would take an eighth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def optimize(program: Program) -> None:
    for function in program.functions:
        expand_custom_ops(function, program.tensors, is_ours)
        widen_reads(function)
        settle_empty(function)
        check_choices(function)
        apply_rules(function, Decompositions(keep=KEPT_WHOLE), spare=is_kept)
        split_complex(function)
        settle_empty(function)
        simplify(function)
        check_indices(function)
        check_divisors(function)
        lift_checks(function)
        guard_writes(function)
        apply_rules(function, {WRITE_CACHE: BODIES[WRITE_CACHE]})
        simplify(function)
        function.remove_unread()
    program.tensors.freeze(program.keys_read(), program.keys_written())
    # A back end may reuse the memory of state that has no further use, so state that is only read is stored back.
    for function in program.variants:
        results, updates, status = function.outputs
        unchanged = [
            node for node in function.stored if program.tensors[node.meta[STORED]].mutable and node not in dict(updates)
        ]
        function.outputs = Outputs(results, [*updates, *((node, node) for node in unchanged)], status)
