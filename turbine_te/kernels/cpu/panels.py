"""The layout of a product's weights: panels of columns that a tile reads front to back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from turbine_te.kernels.cpu import formats
from turbine_te.kernels.cpu.builder import Buffer, Index, Value
from turbine_te.kernels.cpu.isa import Isa
from turbine_te.kernels.kernel import ceil_div, round_up


def vectors_for(isa: Isa, widths: Sequence[int]) -> int:
    """Registers across a panel: fewer than the tile has, if these runs of columns would be padded much further."""
    narrow, wide = (sum(round_up(width, vectors * isa.lanes) for width in widths) for vectors in (2, isa.tile_vectors))
    return 2 if narrow < 0.85 * wide else isa.tile_vectors


@dataclass(frozen=True)
class Panels:
    """Weights of `[columns, depth]` as `[panel, step, column in the panel, value in the step]`, padded with zeros."""

    isa: Isa
    columns: int
    depth: int
    dtype: torch.dtype
    paired: bool  # a step multiplies a bfloat16 pair, not one float32
    vectors: int  # registers across a panel

    @property
    def per_step(self) -> int:
        return 2 if self.paired else 1

    @property
    def operand(self) -> str:
        """The element that holds one step of a row."""
        return "i32" if self.paired else "f32"

    @property
    def steps(self) -> int:
        return ceil_div(self.depth, self.per_step)

    @property
    def width(self) -> int:
        return self.vectors * self.isa.lanes

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def step_length(self) -> int:
        return self.width * self.per_step

    @property
    def needs_decoding(self) -> bool:
        return self.dtype != (torch.bfloat16 if self.paired else torch.float32)

    @property
    def _looks_up(self) -> bool:
        return self.paired and self.needs_decoding and self.isa.byte_tables

    def bits(self, weight: torch.Tensor) -> torch.Tensor:
        """As it is stored, in a type that IREE can rearrange."""
        return weight.view(torch.int8) if self.dtype.itemsize == 1 else weight.to(self.dtype)

    def pack(self, bits: torch.Tensor) -> torch.Tensor:
        padding = (0, self.steps * self.per_step - self.depth, 0, self.count * self.width - self.columns)
        bits = pad(bits, padding) if any(padding) else bits
        if self._looks_up:
            # The axes are panel, run of 64 codes, vector of the run, 128-bit lane, column of the lane, step and pair.
            return bits.reshape(self.count, -1, 2, 4, 4, self.steps, 2).permute(0, 5, 1, 3, 2, 4, 6).reshape(-1)
        return bits.reshape(self.count, self.width, self.steps, self.per_step).transpose(1, 2).reshape(-1)

    def pack_columns(self, values: torch.Tensor) -> torch.Tensor:
        """Scales or biases of `[columns, n]` as float32 `[panel, n, column in the panel]`."""
        padded = pad(values.float(), (0, 0, 0, self.count * self.width - self.columns))
        return padded.reshape(self.count, self.width, -1).transpose(1, 2).reshape(-1)

    def load_step(self, weights: Buffer, step: Index) -> list[Value]:
        """One step of a panel, decoded into the registers that a tile multiplies."""
        lanes, first = self.isa.lanes, step * self.step_length
        if self._looks_up:
            runs = [weights.load(first + run, 64) for run in range(0, self.step_length, 64)]
            return [vector for codes in runs for vector in formats.look_up_e4m3(codes)]
        # Two registers at a time fill the 16-bit lanes that decoding passes through.
        run_length = 2 * lanes * self.per_step if self.needs_decoding else lanes * self.per_step
        runs = [weights.load(first + run, run_length) for run in range(0, self.step_length, run_length)]
        if self.needs_decoding:
            runs = [formats.widen(run) for run in runs]
            runs = [formats.narrow(run, "i16", exact=True) for run in runs] if self.paired else runs
        return [vector for run in runs for vector in (run.bitcast("i32") if self.paired else run).split(lanes)]
