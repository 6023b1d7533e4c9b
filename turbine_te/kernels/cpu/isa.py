"""What the generators need to know of an instruction set."""

from collections.abc import Collection
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # float32 values in a register
    tile_rows: int  # a tile of sums, with its operands, fills the register file
    tile_vectors: int
    fused_multiply_add: bool = True
    bf16_dot: bool = False  # a lane can add the two products of a bfloat16 pair
    byte_tables: bool = False  # one instruction looks bytes up in a table of 128


PORTABLE = Isa("portable", lanes=4, tile_rows=4, tile_vectors=2, fused_multiply_add=False)
NEON = Isa("neon", lanes=4, tile_rows=4, tile_vectors=4)
AVX2 = Isa("avx2", lanes=8, tile_rows=6, tile_vectors=2)
AVX512 = Isa("avx512", lanes=16, tile_rows=6, tile_vectors=4)


def select_isa(features: Collection[str]) -> Isa:
    """The best instruction set among a CPU's features, which are named as in LLVM."""
    if "avx512bw" in features and "avx512bf16" in features:
        return replace(AVX512, name="avx512bf16", bf16_dot=True, byte_tables="avx512vbmi" in features)
    if "avx512bw" in features:
        return AVX512
    if "avx2" in features and "fma" in features:
        return AVX2
    return NEON if "neon" in features else PORTABLE
