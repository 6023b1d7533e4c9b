"""The innermost loop of every product: a tile of sums that stays in registers."""

from collections.abc import Callable, Sequence

from turbine_te.kernels.cpu.builder import Builder, Index, Value

# What one step multiplies: a scalar for each row of the tile, and a vector for each of its columns.
Operands = tuple[Sequence[Callable[[], Value]], Sequence[Value]]


def multiply_tile(
    b: Builder, rows: int, vectors: int, steps: Index, operands: Callable[[Value], Operands], *, unroll: int = 1
) -> list[list[Value]]:
    """Sums outer products over `steps`, which `unroll` must divide.

    Operands are float32, or i32 that hold a pair of bfloat16. A small tile gets one set of sums for each unrolled
    step, so that no addition waits for the one before.
    """
    size = rows * vectors
    sets = unroll if size * unroll <= b.isa.tile_rows * b.isa.tile_vectors else 1

    def advance(first: Value, sums: list[Value]) -> list[Value]:
        sums = list(sums)
        for offset in range(unroll):
            scalars, columns = operands(first + offset)
            for row, load_scalar in enumerate(scalars):
                spread = load_scalar().broadcast(b.isa.lanes)
                for column, vector in enumerate(columns):
                    place = offset % sets * size + row * vectors + column
                    sums[place] = _multiply_add(vector, spread, sums[place])
        return sums

    sums = b.fold(0, steps, unroll, [b.constant(0, b.floats)] * (size * sets), advance)
    totals = [sum(sums[place + size :: size], sums[place]) for place in range(size)]
    return [totals[row * vectors : (row + 1) * vectors] for row in range(rows)]


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transposes a square of registers by repeated perfect shuffles."""
    lanes = len(vectors)
    half = lanes // 2
    orders = [[first + lane + side for lane in range(half) for side in (0, lanes)] for first in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        vectors = [vectors[row].shuffle(vectors[row + half], order) for row in range(half) for order in orders]
    return list(vectors)


def _multiply_add(left: Value, right: Value, total: Value) -> Value:
    if left.type.is_float:
        return left.fma(right, total)
    operands = (total, left.bitcast("bf16"), right.bitcast("bf16"))
    return total.builder.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", operands, total.type)
