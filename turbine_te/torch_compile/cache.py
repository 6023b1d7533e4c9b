"""The folder of compiled graphs. They hold no weights."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule

from turbine_te.aot import current_aot_decompositions
from turbine_te.backends.iree.targets import resolve_target
from turbine_te.dynamo.user_decompositions import default_table
from turbine_te.ops.lowering import LOWERINGS
from turbine_te.ops.registry import is_ours

FOLDER_VARIABLE = "TURBINE_TE_CACHE_DIR"


def cached_path(module: GraphModule, inputs: str, target: str) -> Path | None:
    """Where the module belongs once compiled for such inputs. None if it cannot be kept."""
    if current_aot_decompositions() != default_table() or any(map(_has_users_lowering, _ops(module))):
        return None  # the key cannot cover the user's own code
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "turbine_te")  # noqa: PTH111
    folder = Path(os.environ.get(FOLDER_VARIABLE) or default)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    code = [each.code for each in module.modules() if isinstance(each, GraphModule)]
    key = repr((code, inputs, resolve_target(target), torch.get_default_dtype(), _versions()))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.vmfb"
    return path if path.exists() or os.access(folder, os.W_OK) else None


def _ops(module: GraphModule) -> Iterator[OpOverload]:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            yield from (each for each in (node.target, *node.args) if isinstance(each, OpOverload))


def _has_users_lowering(op: OpOverload) -> bool:
    return not is_ours(op) and (op in LOWERINGS or op.namespace not in ("aten", "prims"))


@cache
def _versions() -> tuple[str, ...]:
    """Our own source stands for our version, which an install from git does not change."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    return source.hexdigest(), torch.__version__, version("iree-base-compiler"), version("iree-base-runtime")
