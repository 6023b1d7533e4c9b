"""Conversions between float32 registers and the formats that tensors are stored in."""

import torch

from turbine_te.kernels.cpu.builder import Buffer, Index, Type, Value

# bfloat16 and FP8 are handled as bits, since few CPUs convert them.
STORAGE = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "i16",
    torch.float8_e4m3fn: "i8",
}


def widen(stored: Value) -> Value:
    """Exact float32 values from any element of `STORAGE`."""
    match stored.type.element:
        case "f16":
            return stored.convert("extf", "f32")
        case "i16":
            return (stored.convert("extui", "i32") << 16).bitcast("f32")
        case "i8":
            return _widen_e4m3(stored)
    return stored


def narrow(value: Value, element: str, *, exact: bool = False) -> Value:
    """Rounds float32 to nearest even. `exact` promises that no rounding is needed."""
    if element == "f32":
        return value
    if element == "f16":
        return value.convert("truncf", "f16")
    bits = value.bitcast("i32")
    if not exact:
        bits = value.equals(value).select(bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000)
    return (bits >> 16).convert("trunci", "i16")


def paired_weights(even: Value, odd: Value) -> Value:
    """Two vectors between 0 and 1 as one of bfloat16 pairs. Ties round up, which takes the fewest instructions."""
    low, high = (each.bitcast("i32") + 0x8000 for each in (even, odd))
    return low.shift_in_zeros(16) | (high & -0x10000)


def load_floats(buffer: Buffer, offset: Index, count: Index | None = None) -> Value:
    return widen(buffer.load(offset, buffer.builder.isa.lanes, count))


def store_floats(buffer: Buffer, offset: Index, value: Value, count: Index | None = None) -> None:
    buffer.store(offset, narrow(value, buffer.element), count)


def round_to_fp8(value: Value, dtype: torch.dtype) -> Value:
    """The nearest value of an FP8 format, ties to even and saturating, still as float32."""
    info = torch.finfo(dtype)
    magnitude = value.math("absf").at_most(info.max)
    # Adding a number whose last bit is worth one FP8 step lets the addition do the rounding.
    binade = (magnitude.at_least(info.smallest_normal).bitcast("i32") & 0x7F800000).bitcast("f32")
    pivot = binade * (info.eps * 2**23)
    rounded = (magnitude + pivot) - pivot
    return (rounded.bitcast("i32") | (value.bitcast("i32") & -(2**31))).bitcast("f32")


def look_up_e4m3(codes: Value) -> list[Value]:
    """Decodes 64 codes into two vectors of bfloat16 pairs.

    Bytes interleave cheaply only within 128-bit lanes, so the vectors take runs of eight codes by turns.
    """
    b, byte_vector = codes.builder, Type("i8", 64)
    # Every E4M3 value is a bfloat16 value: one table gives its low byte, and another its high byte less the sign.
    table = torch.arange(128, dtype=torch.uint8).view(torch.float8_e4m3fn).bfloat16().view(torch.int8).view(2, 64, 2)
    low, high = (
        b.intrinsic(
            "llvm.x86.avx512.vpermi2var.qi.512",
            (b.constant(first, byte_vector), codes, b.constant(second, byte_vector)),
            byte_vector,
        )
        for first, second in table.permute(2, 0, 1).tolist()
    )
    high = high | (codes & -128)
    halves = [[byte + side for byte in range(64) if byte // 8 % 2 == half for side in (0, 64)] for half in (0, 1)]
    return [low.shuffle(high, order).bitcast("i32") for order in halves]


def _widen_e4m3(codes: Value) -> Value:
    # Shifted into float16's fields, a code means its value / 256, subnormals included.
    bits = (codes.convert("extsi", "i16") << 7) & -0x4080
    # Only the NaN code carries into the top exponent bit.
    bits = bits | ((bits + 0x80) & 0x4000)
    return bits.bitcast("f16").convert("extf", "f32") * 256
