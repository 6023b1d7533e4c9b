"""Reads a manifest, and checks all that the runtime goes on to assume of it."""

import dataclasses
import json
import types
import typing
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Literal

from turbine_te.errors import ArtifactError
from turbine_te.runtime import structure
from turbine_te.runtime.arrays import DTYPES
from turbine_te.runtime.manifest import FORMAT_VERSION, EntryPoint, Manifest, Tree, Variant, exceeded_limit
from turbine_te.runtime.requirements import is_formula
from turbine_te.runtime.session import NUMBERS


class _DamageError(ValueError):
    pass


def parse_manifest(text: str, path: Path) -> Manifest:
    """`path` is the artifact that it came from."""
    if excess := exceeded_limit(text):
        raise ArtifactError(f"the manifest of '{path}' {excess}")
    try:
        fields = json.loads(text)
        version = fields.pop("version", None) if type(fields) is dict else None
        _require(type(version) is int and version > 0, "it has no version")
        if typing.cast(int, version) <= FORMAT_VERSION:
            _check(manifest := _reader(Manifest)(fields, "manifest"))
            return typing.cast(Manifest, manifest)
    except ValueError as error:
        raise ArtifactError(f"the manifest of '{path}' is damaged: {error}") from error
    raise ArtifactError(
        f"'{path}' has format {version}, and this release reads up to {FORMAT_VERSION}", remedy="upgrade turbine_te"
    )


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _DamageError(problem)


@cache
def _reader(kind: Any) -> Callable[[Any, str], Any]:
    """Turns JSON into a value of that annotation. It also gets the name of the field, for its errors."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)

    def read(value: Any, name: str) -> Any:
        if not _has_type(value, kind):
            raise _DamageError(f"'{name}' cannot be {json.dumps(value)[:40]}")
        if origin is types.UnionType:
            return _reader(next(part for part in parts if _has_type(value, part)))(value, name)
        if origin is list:
            return [_reader(parts[0])(item, name) for item in value]
        if origin is dict:
            return {key: _reader(parts[1])(item, name) for key, item in value.items()}
        return _record(kind, value, name) if dataclasses.is_dataclass(kind) else value

    return read


def _has_type(value: Any, kind: Any) -> bool:
    """At its outermost level."""
    if type(value) is kind or kind is Any:
        return True
    origin = typing.get_origin(kind)
    if origin is types.UnionType:
        return any(_has_type(value, part) for part in kind.__args__)
    if origin is Literal:
        return value in kind.__args__
    return type(value) is (dict if dataclasses.is_dataclass(kind) else origin)


_annotations = cache(typing.get_type_hints)


def _record(kind: Any, fields: dict[str, Any], name: str) -> Any:
    kinds = _annotations(kind)
    if unknown := fields.keys() - kinds.keys():
        raise _DamageError(f"'{name}' has the unknown field {min(unknown)[:40]!r}")
    try:
        return kind(**{key: _reader(kinds[key])(value, key) for key, value in fields.items()})
    except (TypeError, IndexError) as error:
        raise _DamageError(f"'{name}' is incomplete: {error}") from error


def _check(manifest: Manifest) -> None:
    for tensor in manifest.tensors:
        is_valid = tensor.names and tensor.dtype in DTYPES and min(tensor.shape, default=0) >= 0
        _require(is_valid, f"the tensor '{tensor.key}' lacks a valid name, type or shape")
    for entry in manifest.entry_points:
        _check_entry_point(entry)
    functions = [variant.function for variant in manifest.variants]
    _require(len(set(functions)) == len(functions), "it lists a function twice")


def _check_entry_point(entry: EntryPoint) -> None:
    _require(entry.variants, f"'{entry.name}' has no function")
    paths = set[str]()
    for argument in entry.arguments:
        if argument.tree:
            _check_tree(argument.tree)
            paths.update(structure.paths(argument.tree, argument.name, constants=False))
    structure.python_signature(entry.arguments)
    for variant in entry.variants:
        inputs = [(spec.name, spec.shape is None) for spec in variant.inputs]
        is_like_general = inputs == [(spec.name, spec.shape is None) for spec in entry.variants[0].inputs]
        _require(is_like_general and paths >= dict(inputs).keys(), f"'{variant.function}' does not fit its arguments")
        _check_variant(variant)


def _check_variant(variant: Variant) -> None:
    name = variant.function
    for spec in (*variant.inputs, *variant.outputs):
        _require(spec.dtype in (NUMBERS if spec.shape is None else DTYPES), f"'{spec.name}' has an unknown type")
    _check_tree(variant.result)
    results = list(structure.paths(variant.result, "", constants=False))
    _require(len(results) == len(variant.outputs), f"the result of '{name}' does not fit its outputs")
    tensors = {place for place, spec in enumerate(variant.inputs) if spec.shape is not None}
    _require(tensors.issuperset(variant.mutated_inputs), f"'{name}' writes to an input that it lacks")
    for each in variant.requirements:
        is_valid = len(each) == 2 and is_formula(each[0], variant.inputs) and type(each[1]) is str
        _require(is_valid, f"'{name}' has an invalid requirement")
    for each in variant.traces:
        is_valid = len(each) == 2 and type(each[1]) is list and all(type(output) is str for output in each[1])
        _require(is_valid, f"'{name}' has an invalid trace")


def _check_tree(tree: Tree) -> None:
    is_keyed = tree.kind in ("dict", "namedtuple", "record")
    _require(all(isinstance(key, str | int) for key in tree.keys), "a key has an invalid type")
    _require(len(set(tree.keys)) == len(tree.keys) == is_keyed * len(tree.children), "keys do not fit their items")
    _require(tree.kind not in ("value", "constant") or not tree.children, "a value has items")
    for child in tree.children:
        _check_tree(child)
