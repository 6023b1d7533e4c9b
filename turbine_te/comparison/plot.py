"""The picture of a model's loss, layer by layer."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turbine_te.comparison.layers import LayerReport
from turbine_te.errors import UsageError
from turbine_te.runtime.files import replacing

_MOST_LAYERS = 30
_PANELS = {
    "effect": "Effect\nerror of the model's outputs,\nwith this layer alone in FP8",
    "error": "Error\nof the layer's\nown output",
    "saturation": "Saturation\ninput values\nthat are clipped",
    "underflow": "Underflow\ninput values\nthat become zero",
}
_OUTLIER, _ORDINARY = "#d55e00", "#0072b2"
_ROW_INCHES, _LINE_INCHES, _CHARACTER_INCHES = 0.24, 0.16, 0.075


def check_can_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ModuleNotFoundError as error:
        raise UsageError("a plot needs matplotlib", remedy="install turbine-te[plot]") from error
    if path.suffix.lower().removeprefix(".") not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"'{path}' names no picture format", remedy="end it with .png, .svg or .pdf")


def save_plot(report: LayerReport, path: Path) -> None:
    check_can_plot(path)
    from matplotlib.figure import Figure

    layers = report.layers[:_MOST_LAYERS]
    names = [each.name or "(the model)" for each in layers]
    width = 9 + _CHARACTER_INCHES * max(map(len, names))
    advice = textwrap.wrap(report.advice, int(width / _CHARACTER_INCHES) - 8, break_on_hyphens=False)
    figure = Figure((width, 1.9 + _ROW_INCHES * len(layers) + _LINE_INCHES * len(advice)), dpi=130)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.08)
    panels = figure.subplots(1, len(_PANELS), sharey=True, width_ratios=[1.6, 1, 1, 1])
    colours = [_OUTLIER if each.name in report.outliers else _ORDINARY for each in layers]
    for axes, (field, title) in zip(panels, _PANELS.items(), strict=True):
        axes.set_title(title, fontsize=9, loc="left")
        _draw_bars(axes, [getattr(each, field) for each in layers], colours)
    panels[0].set_yticks(range(len(names)), names, fontsize=8, family="monospace", parse_math=False)
    panels[0].set_ylim(len(names) - 0.4, -0.6)

    shown = (
        f"the worst {len(layers)} of {len(report.layers)}" if len(report.layers) > len(layers) else "the worst first"
    )
    legend = "; those to skip are orange" if report.outliers else ""
    figure.suptitle(f"What each layer loses in FP8: {shown}{legend}", x=0.01, ha="left", weight="bold")
    figure.supxlabel("\n".join(advice), x=0.01, ha="left", fontsize=9, family="monospace", parse_math=False)
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:])


def _draw_bars(axes: Any, values: Sequence[float], colours: Sequence[str]) -> None:
    longest = max((each for each in values if math.isfinite(each)), default=0) or 1
    bars = axes.barh(range(len(values)), [min(each, longest) for each in values], 0.72, color=colours)
    labels = [f"{each * 100:.3g}%" if each else "0" for each in values]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_xlim(0, longest * 1.45)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
