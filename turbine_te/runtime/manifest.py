"""The description that every artifact carries of itself. `docs/artifacts.md` gives the format."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from turbine_te.errors import ExportError

FORMAT_VERSION = 3
MAX_BYTES, MAX_NESTING = 32 * 1024 * 1024, 128  # of the JSON; a tensor takes some 200 bytes, and a container two levels
MANIFEST_KEY = "turbine_te.manifest"
RESET_FUNCTION = "turbine_te$reset"  # every module has it, so its attributes also carry the manifest
ADDRESS_FUNCTION = "turbine_te$address"  # of a GPU module: given 1, returns the address of its own result
SAVE_FUNCTION, RESTORE_FUNCTION = "turbine_te$save", "turbine_te$restore"  # in a module that has state
PARAMETER_SCOPE = "model"
NEXT_SUFFIX = ".next"  # names the ONNX output that holds the new value of an input
# A failed check's message stands between these, inside whatever the engine adds to it.
SIZE_CHECK, VALUE_CHECK, END_OF_CHECK = "[size] ", "[value] ", " [end]"
EXPORT_ID_MARK = b"\nturbine_te.export_id="  # with the id, it ends an ONNX data file

Constant = bool | int | float | str | None


@dataclass
class ValueSpec:
    """A tensor or, without a shape, a Python number. A dynamic size is given as its formula."""

    name: str
    dtype: str
    shape: list[int | str] | None


@dataclass
class Tree:
    """The nesting of arguments or results. Each `value` takes the next of a function's inputs or outputs."""

    kind: Literal["value", "constant", "tuple", "list", "dict", "namedtuple", "record"]
    children: list[Tree] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)
    constant: Constant = None
    record_type: str | None = None


@dataclass
class Argument:
    """A parameter of `forward`. Without a tree it was not exported, and can only keep its default."""

    name: str
    positional: bool
    tree: Tree | None
    optional: bool = False
    default: Constant = None


@dataclass
class Variant:
    """One compiled function. It checks its own sizes, so the first variant that accepts a call serves it."""

    function: str
    inputs: list[ValueSpec]
    outputs: list[ValueSpec]
    result: Tree
    ranges: dict[str, list[int | None]]
    mutated_inputs: list[int]
    # For ONNX: conditions on sizes with their messages, the stored tensor behind each initializer that stands for
    # one, and the state inputs whose outputs may be bound to the same memory.
    requirements: list[list[Any]] = field(default_factory=list)
    tensor_names: dict[str, str] = field(default_factory=dict)
    in_place: list[str] = field(default_factory=list)
    traces: list[list[Any]] = field(default_factory=list)  # each key, with the outputs that hold its tensors


@dataclass
class EntryPoint:
    name: str
    arguments: list[Argument]
    variants: list[Variant]


@dataclass
class StoredSpec:
    """A parameter or buffer. Tied tensors have several names, of which a module asks a file for the first."""

    names: list[str]
    dtype: str
    shape: list[int]
    external: bool
    mutable: bool
    repacked: bool = False  # it is read once, at load
    key: str = ""  # tells it from the artifact's other tensors, which may have the same name in another scope
    scope: str = PARAMETER_SCOPE

    def __post_init__(self) -> None:
        self.key = self.key or self.names[0]


@dataclass
class LanguageModel:
    max_length: int
    end_ids: list[int]  # the tokens that end a sequence
    can_evict: bool


@dataclass
class Manifest:
    entry_points: list[EntryPoint]
    tensors: list[StoredSpec]
    architecture: str | None = None
    cpu_features: list[str] = field(default_factory=list)
    kernels: dict[str, int] = field(default_factory=dict)  # calls of each kind of tuned kernel
    # Earlier releases did not record these.
    ops: dict[str, int] | None = None  # how many of each op the graphs have
    tuned_ops: dict[str, int] | None = None  # how many of those the kernels took over
    embedded_bytes: dict[str, int] | None = None  # by type
    runtime: str = "iree"
    folded: list[str] = field(default_factory=list)  # external parameters that an ONNX file holds in another form
    gpu: str | None = None  # the architecture, such as sm_90, of a module that runs on CUDA
    language_model: LanguageModel | None = None
    export_id: str | None = None  # the files that were written beside the artifact carry it too

    @property
    def variants(self) -> list[Variant]:
        return [variant for entry in self.entry_points for variant in entry.variants]

    def to_json(self) -> str:
        text = json.dumps({"version": FORMAT_VERSION, **asdict(self)}, separators=(",", ":"))
        if excess := exceeded_limit(text):
            raise ExportError(f"the artifact could not be loaded, since its manifest {excess}")
        return text


def exceeded_limit(text: str) -> str | None:
    if len(text) > MAX_BYTES:
        return f"is larger than {MAX_BYTES} bytes"
    brackets = re.sub(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', "", text, flags=re.DOTALL)
    if any(depth > MAX_NESTING for depth in itertools.accumulate(1 if each in "[{" else -1 for each in brackets)):
        return f"is nested more than {MAX_NESTING} deep"
    return None


def archive_path(module: Path) -> Path:
    """Only the usual suffix is replaced, so that `model.v1` and `model.v2` do not share a file."""
    return module.with_name(f"{module.stem if module.suffix.lower() == '.vmfb' else module.name}.irpa")


def onnx_paths(path: Path, count: int) -> list[Path]:
    """The file of each variant of each entry point, in order."""
    return [path, *(path.with_suffix(f".{number}{path.suffix}") for number in range(1, count))]
