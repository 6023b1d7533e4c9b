"""What `run`, `bench` and `generate` share: loading an artifact, and fitting inputs to one of its functions."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from turbine_te.cli.values import Given, converted
from turbine_te.errors import UsageError
from turbine_te.runtime import LoadedModel, load
from turbine_te.runtime.manifest import PARAMETER_SCOPE, EntryPoint, Manifest, ValueSpec


def load_artifact(options: Namespace) -> LoadedModel:
    files = {}
    for item in options.params or ():
        scope, _, file = item.partition("=") if "=" in item and not Path(item).exists() else ("", "", item)
        if (scope or PARAMETER_SCOPE) in files:
            raise UsageError(f"--params names two files for the scope '{scope or PARAMETER_SCOPE}'")
        files[scope or PARAMETER_SCOPE] = Path(file).expanduser()
    params = files.get(PARAMETER_SCOPE) if files.keys() <= {PARAMETER_SCOPE} else files
    return load(options.artifact, params, options.threads)


def entry_point(manifest: Manifest, name: str | None) -> EntryPoint:
    for entry in manifest.entry_points:
        if name in (None, entry.name):
            return entry
    names = ", ".join(entry.name for entry in manifest.entry_points)
    raise UsageError(f"the artifact has no entry point '{name}'; it has {names}")


def given_inputs(entry: EntryPoint, options: Namespace) -> dict[str, Any]:
    """Those of the function's inputs that the command line has, in its types."""
    specs: Mapping[str, ValueSpec] = {spec.name: spec for spec in entry.variants[0].inputs}
    values = Given.read(options.inputs).bound_to(list(specs))
    return {name: _fitted(specs[name], value, may_round=options.round) for name, value in values.items()}


def described(spec: ValueSpec) -> str:
    return spec.dtype if spec.shape is None else f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"


def _fitted(spec: ValueSpec, value: Any, *, may_round: bool) -> Any:
    if spec.shape is None:
        return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    # A typed decimal has no exact binary value to keep.
    return converted(spec.name, value, spec.dtype, may_round=may_round or isinstance(value, float))
