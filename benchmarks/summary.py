"""Makes the table and the chart of the manual from results that `python -m benchmarks --save` wrote."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# Each column's precision, and whether it is ours. Of the peers, the fastest counts.
_COLUMNS = {
    "FP8": ("fp8", True),
    "FP8, rest bfloat16": ("fp8+bfloat16", True),
    "bfloat16": ("bfloat16", True),
    "float32": ("float32", True),
    "Peer bfloat16": ("bfloat16", False),
    "Peer int8": ("int8", False),
}


def fastest(records: list[dict[str, Any]], precision: str, ours: bool) -> dict[str, Any] | None:
    found = [each for each in records if each["precision"] == precision]
    found = [each for each in found if (each["engine"] == "turbine_te" if ours else not each["ours"])]
    return min(found, key=lambda each: each["seconds"], default=None)


def chart(speeds: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure((8, 0.27 * len(speeds) + 1.2), layout="constrained")
    axes = figure.subplots()
    for (column, (_, ours)), marker in zip(_COLUMNS.items(), "osD^x+", strict=True):
        points = [(row[column], place) for place, row in enumerate(speeds.values()) if column in row]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=column, color=None if ours else "black", alpha=0.8)
    axes.set(yticks=range(len(speeds)), yticklabels=speeds, xlabel="Speed, relative to the fastest float32 peer")
    axes.set_xlim(left=0)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    for speed in (1, 2):
        axes.axvline(speed, color="gray", linewidth=1)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.summary", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="an image file to write")
    options = parser.parse_args()
    speeds, errors = {}, {column: [] for column in _COLUMNS}
    print("| Work | Peer float32, ms |", " | ".join(_COLUMNS), "|\n" + "|---" * (len(_COLUMNS) + 2) + "|")
    for case in map(json.loads, options.results.read_text().splitlines()):
        if baseline := fastest(case["records"], "float32", ours=False):
            found = {column: each for column, kind in _COLUMNS.items() if (each := fastest(case["records"], *kind))}
            speeds[case["title"]] = row = {name: baseline["seconds"] / each["seconds"] for name, each in found.items()}
            for column, each in found.items():
                errors[column].append(each["error"])
            cells = (f"{row[column]:.2f}" if column in row else "-" for column in _COLUMNS)
            print(f"| {case['title']} | {baseline['seconds'] * 1e3:.4g} |", " | ".join(cells), "|")
    columns = [[row[column] for row in speeds.values() if column in row] for column in _COLUMNS]
    print("| Geometric mean | |", *(f"{statistics.geometric_mean(each):.2f} |" if each else "- |" for each in columns))
    print("| Median error | |", *(f"{statistics.median(each):.0e} |" if each else "- |" for each in errors.values()))
    if options.chart:
        chart(speeds, options.chart)


if __name__ == "__main__":
    main()
