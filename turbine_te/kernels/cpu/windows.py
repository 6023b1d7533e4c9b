"""Where the windows of a convolution or a pooling lie in an input of `[batch, *axes, channels]`."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from turbine_te.kernels.cpu.builder import Builder, Index, Value


@dataclass(frozen=True)
class Axis:
    size: int | None
    count: int | None  # of windows
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def overhangs(self) -> bool:
        """Whether a tap may lie outside the input, as one also may in a pooling that rounds its count up."""
        if self.size is None or self.count is None:
            return True
        return (
            self.padding > 0
            or (self.count - 1) * self.stride + (self.taps - 1) * self.dilation - self.padding >= self.size
        )


@dataclass(frozen=True)
class Windows:
    """Its sizes, which follow the kernel's count of rows, are each axis's size and count. A row is one window."""

    axes: tuple[Axis, ...]
    channels: int

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)


class Walker:
    """A position is a pixel's index in the whole input, followed by its coordinate on each axis."""

    def __init__(self, windows: Windows, b: Builder, rows: Index) -> None:
        self._axes, self._b = windows.axes, b
        self._sizes, self._counts = zip(*((b.size(axis.size), b.size(axis.count)) for axis in self._axes), strict=True)
        self.pixels = rows // math.prod(self._counts) * math.prod(self._sizes)

    def origin(self, row: Value) -> list[Value]:
        """The position of a window's first tap, which may lie in the padding."""
        batch, windows = _unravel(row, self._counts)
        return self._position(
            batch, [at * axis.stride - axis.padding for at, axis in zip(windows, self._axes, strict=True)]
        )

    def offset(self, tap: Value) -> list[Value]:
        """From a window's origin to one of its taps."""
        _, taps = _unravel(tap, [axis.taps for axis in self._axes])
        return self._position(self._b.index(0), [at * axis.dilation for at, axis in zip(taps, self._axes, strict=True)])

    def locate(self, origin: Sequence[Value], offset: Sequence[Value]) -> tuple[Value, Value | bool]:
        """A tap's pixel, and whether it lies in the input. If not, the pixel is some other that does."""
        pixel, *coordinates = map(Value.__add__, origin, offset)
        axes = zip(coordinates, self._sizes, self._axes, strict=True)
        tests = [(at >= 0) & (at < size) for at, size, axis in axes if axis.overhangs]
        if not tests:
            return pixel, True
        inside = reduce(operator.and_, tests)
        return inside.select(pixel, 0), inside

    def _position(self, pixel: Value, coordinates: list[Value]) -> list[Value]:
        for at, size in zip(coordinates, self._sizes, strict=True):
            pixel = pixel * size + at
        return [pixel, *coordinates]


def _unravel(index: Value, sizes: Sequence[Index]) -> tuple[Value, list[Value]]:
    """What is left for the axes before these, and the coordinates."""
    coordinates: list[Value] = []
    for size in reversed(sizes):
        coordinates.insert(0, index % size)
        index = index // size
    return index, coordinates
