"""Compares operators, architectures and pretrained models with eager, on each back end."""

import argparse
import gc
import importlib
import itertools
import random
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import torch

from tests.sweeps import architectures, hub, operators
from tests.sweeps.known_failures import is_expected
from tests.sweeps.outcomes import BACKENDS, NOT_CAPTURED, RIGHT, in_own_process
from turbine_te import aot
from turbine_te.backends.iree.targets import resolve_target


def operator_cases(options):
    for dtype, shapes, name in itertools.product(options.dtypes, options.shapes, options.only or operators.names()):
        if operators.supports(name, dtype):
            settings = {"dynamic": shapes == "dynamic", "count": options.samples, "seed": options.seed}
            yield f"{dtype} {shapes}", name, partial(operators.examine, name, dtype, **settings)


def architecture_cases(options):
    for precision, name in itertools.product(options.precisions, options.only or architectures.NAMES):
        yield precision, name, partial(architectures.examine, name, precision)


def hub_cases(options):
    for precision, name in itertools.product(options.precisions, options.only or hub.MODELS):
        yield f"pretrained {precision}", name, partial(hub.examine, name, precision)


def parse():
    parser = argparse.ArgumentParser("python -m tests.sweeps", description=__doc__)
    parser.add_argument("subject", nargs="?", choices=["operators", "architectures", "hub"], help="all by default")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="names within the subject")
    for name, choices in (
        ("backends", BACKENDS),
        ("dtypes", tuple(operators.DTYPES)),
        ("shapes", ("static", "dynamic")),
        ("precisions", ("float32", "fp8")),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--pick", type=int, metavar="COUNT", help="run only that many cases, chosen at random")
    parser.add_argument("--samples", type=int, default=5, help="for each operator")
    parser.add_argument("--seed", type=int, default=0, help="it chooses the cases and the samples")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for each case")
    return parser.parse_args()


def warm_up():
    """Each case is forked from here. No engine or compiler may run here, since a fork lacks their threads."""
    torch.set_num_threads(1)
    importlib.import_module("onnxruntime")
    exported = aot.export(torch.nn.ReLU(inplace=True), torch.ones(2), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    with tempfile.TemporaryDirectory() as folder:
        exported.save_onnx(Path(folder, "model.onnx"))
    resolve_target("host")
    gc.collect()
    gc.freeze()


def main():
    options, cases = parse(), []
    for subject, listing in (("operators", operator_cases), ("architectures", architecture_cases), ("hub", hub_cases)):
        cases += listing(options) if options.subject in (None, subject) else []
    cases = random.Random(options.seed).sample(cases, options.pick) if options.pick else cases
    warm_up()
    counts, surprises = defaultdict(Counter), 0
    for group, name, examine in cases:
        for backend, outcome in in_own_process(examine, options.backends, options.timeout).items():
            counts[f"{backend} {group}"][outcome.kind] += 1
            if not is_expected(name, outcome, dynamic="dynamic" in group):
                surprises += 1
                print(f"{name} ({backend} {group}) {outcome.kind}:", " ".join(outcome.detail.split())[:600], flush=True)
    for group, kinds in sorted(counts.items()):
        captured = kinds.total() - kinds[NOT_CAPTURED]
        others = "".join(f", {count} {kind}" for kind, count in sorted(kinds.items()) if kind != RIGHT)
        print(f"{group}: {kinds[RIGHT]} of {captured} right ({kinds[RIGHT] / max(captured, 1):.1%}){others}")
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main()
