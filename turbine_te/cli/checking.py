"""Compares what `export` made with its source."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from turbine_te.cli.sources import Source
from turbine_te.cli.terminal import note, step
from turbine_te.comparison.against_eager import measure
from turbine_te.comparison.layers import examine_layers
from turbine_te.comparison.measures import TOLERANCES
from turbine_te.errors import ArtifactError, MismatchError, UsageError
from turbine_te.runtime import load, machine
from turbine_te.runtime.cuda_driver import choose_gpu
from turbine_te.runtime.model import read_manifest


def check(source: Source, reference: nn.Module | None, path: Path, options: Namespace) -> None:
    if not isinstance(source.model, nn.Module | ExportedProgram):
        note("Not compared: a set of functions has no eager model.")
        return
    if isinstance(source.model, ExportedProgram) and source.model.example_inputs is None:
        note("Not compared: the program has no example inputs.")
        return
    if reason := _why_it_cannot_run(path):
        note(f"Not compared{' or plotted' if options.plot else ''}: {reason}.")
        return
    tolerance = options.tolerance
    if tolerance is None and options.fp8 not in (None, "weight-only"):
        # The closer test against the reference would fail by chance on a few values, such as a classifier's.
        tolerance = TOLERANCES[torch.float8_e4m3fn]
    with step("Comparing with eager"):
        model: Any = source.model.module() if isinstance(source.model, ExportedProgram) else source.model
        run: Callable[..., Any] = load(path)
        exact: Any = reference
        if source.cache_length:
            run, model, exact = partial(_decode, run), MethodType(_logits, model), exact and MethodType(_logits, exact)
        result = measure(model, run, source.args, source.kwargs, exact, tolerance)
        if options.plot:
            result.by_layer = examine_layers(model, exact, source.args, source.kwargs)
            result.save_plot(options.plot)
    print(result, flush=True)
    if not result.passed:
        raise MismatchError(
            f"the artifact and the model disagree, so '{options.output}' was not written; "
            "pass a larger --tolerance, or --no-compare, to write it anyway",
        )


def _why_it_cannot_run(path: Path) -> str | None:
    manifest = read_manifest(path)
    try:
        machine.check_fit(manifest)
        if manifest.gpu:
            choose_gpu(manifest.gpu)
    except (ArtifactError, UsageError) as error:
        return str(error).partition("\n")[0]
    return None


def _decode(run: Any, ids: Tensor) -> dict[str, Tensor]:
    """Half the tokens as a prompt, and the others one by one."""
    prompt, rest = ids.tensor_split(2, 1)
    return {"logits": torch.stack([run.prefill(prompt), *(run.decode(token[None]) for token in rest.T)], 1)}


def _logits(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """At the places where `_decode` has them."""
    return {"logits": model(input_ids=ids, use_cache=False).logits[:, (ids.shape[1] - 1) // 2 :]}
