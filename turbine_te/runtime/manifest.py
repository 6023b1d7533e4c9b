"""The description that every artifact carries of itself. `docs/artifacts.md` gives the format."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from turbine_te.errors import ArtifactError

FORMAT_VERSION = 2
MANIFEST_KEY = "turbine_te.manifest"
RESET_FUNCTION = "turbine_te$reset"  # every module has it, so its attributes also carry the manifest
ADDRESS_FUNCTION = "turbine_te$address"  # of a GPU module: given 1, returns the address of its own result
SAVE_FUNCTION, RESTORE_FUNCTION = "turbine_te$save", "turbine_te$restore"  # in a module that has state
PARAMETER_SCOPE = "model"
NEXT_SUFFIX = ".next"  # names the ONNX output that holds the new value of an input
# A failed check's message stands between these, inside whatever the engine adds to it.
SIZE_CHECK, VALUE_CHECK, END_OF_CHECK = "[size] ", "[value] ", " [end]"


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
    constant: Any = None
    record_type: str | None = None


@dataclass
class Argument:
    """A parameter of `forward`. Without a tree it was not exported, and can only keep its default."""

    name: str
    positional: bool
    tree: Tree | None
    optional: bool = False
    default: Any = None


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
    requirements: list[Any] = field(default_factory=list)
    tensor_names: dict[str, str] = field(default_factory=dict)
    in_place: list[str] = field(default_factory=list)
    traces: list[Any] = field(default_factory=list)  # each traced key, with the ONNX outputs that hold its tensors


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

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)}, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Manifest:
        try:
            fields = json.loads(text)
            version = fields.pop("version")
            if version <= FORMAT_VERSION:
                entry_points = [_entry_point(**entry) for entry in fields.pop("entry_points")]
                if fields.get("language_model"):
                    fields["language_model"] = LanguageModel(**fields["language_model"])
                return Manifest(entry_points, [StoredSpec(**tensor) for tensor in fields.pop("tensors")], **fields)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ArtifactError(f"the module's manifest is damaged: {error!r}") from error
        raise ArtifactError(
            f"the module has format {version}, and this release reads up to {FORMAT_VERSION}",
            remedy="upgrade turbine_te",
        )


def onnx_paths(path: Path, count: int) -> list[Path]:
    """The file of each variant of each entry point, in order."""
    return [path, *(path.with_suffix(f".{number}{path.suffix}") for number in range(1, count))]


def _tree(children: list[Any], **fields: Any) -> Tree:
    return Tree(children=[_tree(**child) for child in children], **fields)


def _argument(tree: Any, **fields: Any) -> Argument:
    return Argument(tree=tree and _tree(**tree), **fields)


def _variant(inputs: list[Any], outputs: list[Any], result: Any, **fields: Any) -> Variant:
    taken, given = ([ValueSpec(**spec) for spec in specs] for specs in (inputs, outputs))
    return Variant(inputs=taken, outputs=given, result=_tree(**result), **fields)


def _entry_point(name: str, arguments: list[Any], variants: list[Any]) -> EntryPoint:
    return EntryPoint(name, [_argument(**fields) for fields in arguments], [_variant(**fields) for fields in variants])
