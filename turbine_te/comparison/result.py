"""What `compare` returns."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turbine_te.comparison.layers import LayerReport
from turbine_te.comparison.measures import Difference
from turbine_te.comparison.plot import save_plot
from turbine_te.errors import UsageError

_LAYERS_SHOWN = 12
_LEAST_WIDTH = 10


@dataclass
class Comparison(Mapping[str, Difference]):
    outputs: list[Difference]
    diverges_at: str | None = None  # the first submodule whose output is off, if that was asked for
    by_layer: LayerReport | None = None  # if that was asked for

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.outputs)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the worst layers. The suffix gives the format, such as `.png`, `.svg` or `.pdf`."""
        if self.by_layer is None:
            raise UsageError("this comparison has no layers to plot", remedy="pass reference= and by_layer=True")
        save_plot(self.by_layer, Path(path))

    def __getitem__(self, name: str) -> Difference:
        return {each.name: each for each in self.outputs}[name]

    def __iter__(self) -> Iterator[str]:
        return (each.name for each in self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __str__(self) -> str:
        columns = dict.fromkeys(["error", "peak_error", "tolerance"], ".2e")
        if any(each.total_error is not None for each in self.outputs):
            columns |= dict.fromkeys(["quantization_loss", "total_error"], ".2e")
        head, *rows = _table("output", self.outputs, columns)
        lines = [
            head,
            *(row if each.passed else f"{row}  FAILED" for row, each in zip(rows, self.outputs, strict=True)),
        ]
        if self.by_layer:
            layers = self.by_layer.layers
            columns = {"effect": ".2%", "error": ".2%", "saturation": ".3%", "underflow": ".3%"}
            lines += ["", *_table("layer", layers[:_LAYERS_SHOWN], columns)]
            lines += [f"and {len(layers) - _LAYERS_SHOWN} with less effect"] if len(layers) > _LAYERS_SHOWN else []
            lines += ["", self.by_layer.advice]
        return "\n".join(lines)


def _table(title: str, rows: Sequence[Any], formats: Mapping[str, str]) -> list[str]:
    """A line for each row, with its name and the fields that `formats` has."""
    cells = [[title, *formats]]
    for row in rows:
        figures = ((getattr(row, name), style) for name, style in formats.items())
        cells.append([row.name, *("-" if figure is None else format(figure, style) for figure, style in figures)])
    width, rooms = max(len(name) for name, *_ in cells), [max(len(name), _LEAST_WIDTH) for name in formats]
    return ["  ".join([name.ljust(width), *map(str.rjust, rest, rooms)]) for name, *rest in cells]
