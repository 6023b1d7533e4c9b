"""`turbine-te inspect`."""

import json
import math
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from turbine_te.cli.calls import described
from turbine_te.cli.terminal import size_text
from turbine_te.runtime.arrays import numpy_dtype
from turbine_te.runtime.manifest import EntryPoint, Manifest, StoredSpec, ValueSpec
from turbine_te.runtime.model import read_manifest

_MOST_STATE, _WIDTH = 8, 100


def main(options: Namespace) -> None:
    manifest = read_manifest(options.artifact)
    if options.json:
        print(json.dumps(asdict(manifest), indent=2))
        return
    print(f"{options.artifact}: {size_text(options.artifact.stat().st_size)}, for {_platform(manifest)}")
    sections = {f"Entry point {entry.name}": _entry_point(entry) for entry in manifest.entry_points}
    sections |= {"State": _state(manifest), "Bytes by type": _bytes(manifest), "Tuned kernels": _kernels(manifest)}
    sections["CPU features"] = iter(
        textwrap.wrap(" ".join(sorted(manifest.cpu_features)), _WIDTH, break_on_hyphens=False)
    )
    for title, section in sections.items():
        if lines := list(section):
            print(f"\n{title}", *(f"  {line}" for line in lines), sep="\n")


def _platform(manifest: Manifest) -> str:
    if manifest.runtime != "iree":
        return manifest.runtime
    return f"IREE on {f'CUDA {manifest.gpu}' if manifest.gpu else manifest.architecture or 'a back end of its own'}"


def _entry_point(entry: EntryPoint) -> Iterator[str]:
    general, *special = entry.variants
    rows = [
        ("in/out" if place in general.mutated_inputs else "in", spec.name, described(spec))
        for place, spec in enumerate(general.inputs)
    ]
    rows += [("out", spec.name, described(spec)) for spec in general.outputs]
    for name, (least, most) in general.ranges.items():
        rows.append(("size", name, f"from {least}" + ("" if most is None else f" to {most}")))
    yield from _columns(rows) if rows else ["no inputs or outputs"]
    if special:
        yield f"and {len(special)} more {'path' if len(special) == 1 else 'paths'} for sizes of 1"


def _state(manifest: Manifest) -> Iterator[str]:
    state = [tensor for tensor in manifest.tensors if tensor.mutable]
    if model := manifest.language_model:
        yield f"a cache of {model.max_length} tokens, which {'can' if model.can_evict else 'cannot'} be evicted"
    shown = state[:_MOST_STATE]
    yield from _columns([(each.names[0], described(ValueSpec("", each.dtype, [*each.shape]))) for each in shown])
    if len(state) > len(shown):
        yield f"and {len(state) - len(shown)} more"


def _bytes(manifest: Manifest) -> Iterator[str]:
    places = {
        "embedded": Counter(manifest.embedded_bytes),
        "external": _totals([each for each in manifest.tensors if each.external and not each.mutable]),
        "state": _totals([each for each in manifest.tensors if each.mutable]),
    }
    yield from _columns(
        [(place, dtype, size_text(count)) for place, counts in places.items() for dtype, count in counts.most_common()]
    )
    if manifest.embedded_bytes is None:
        yield "(the release that made it did not record its embedded tensors)"


def _totals(tensors: Sequence[StoredSpec]) -> Counter[str]:
    totals = Counter[str]()
    for tensor in tensors:
        totals[tensor.dtype] += math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize
    return totals


def _kernels(manifest: Manifest) -> Iterator[str]:
    if manifest.runtime != "iree":
        return
    yield "calls: " + (", ".join(f"{name} {count}" for name, count in manifest.kernels.items()) or "none")
    if manifest.ops is None:
        yield "(the release that made it did not record its ops)"
        return
    ops, tuned = Counter(manifest.ops), Counter(manifest.tuned_ops)
    yield from _columns([(name, f"{count} of {ops[name]}") for name, count in tuned.most_common()])
    if left := [f"{name}\N{NO-BREAK SPACE}{count}" for name, count in (ops - tuned).most_common()]:
        lines = textwrap.wrap(f"not tuned: {', '.join(left)}", _WIDTH, subsequent_indent="  ")
        yield from (line.replace("\N{NO-BREAK SPACE}", " ") for line in lines)


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
