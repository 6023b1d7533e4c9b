"""Describes a model's arguments and results in the manifest's terms."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from turbine_te.errors import ExportError
from turbine_te.runtime.manifest import Argument, Tree
from turbine_te.runtime.structure import paths, plain_constant


class Variable:
    """Marks a leaf that is known only at run time; any other leaf is a constant."""


def describe(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        return Tree("value") if leaf is Variable else Tree("constant", constant=plain_constant(leaf))
    children, kind, context = [describe(child, leaves) for child in spec.children()], spec.type, spec.context
    if pytree.is_namedtuple_class(context) or pytree.is_structseq_class(kind):
        record = context or kind
        return Tree("namedtuple", children, list(record.__match_args__), record_type=_class_name(record))
    if isinstance(kind, type) and issubclass(kind, tuple | list):
        return Tree("tuple" if issubclass(kind, tuple) else "list", children)
    # A dataclass lists its fields that are set and then those that are None; a defaultdict lists its keys last.
    candidates = [context, *(context if isinstance(context, list) else ())]
    keys = next((each for each in candidates if _are_keys(each, len(children))), None)
    if keys is None:
        raise ExportError(
            f"a {kind.__name__} cannot be passed to or returned from a compiled model",
            remedy="use tuples, lists, dataclasses, or dicts whose keys are strings or integers",
        )
    if issubclass(kind, dict) and not dataclasses.is_dataclass(kind):
        return Tree("dict", children, list(keys))
    return Tree("record", children, list(keys), record_type=_class_name(kind))


def describe_arguments(
    spec: pytree.TreeSpec, leaves: Sequence[Any], positional_names: Sequence[str], forward: inspect.Signature | None
) -> tuple[list[Argument], list[str]]:
    """The arguments in the order of `forward`, and the path of each leaf of `spec`, which is of `(args, kwargs)`."""
    positional, keywords = describe(spec, iter(leaves)).children
    trees = dict(
        zip(
            [*positional_names[: len(positional.children)], *keywords.keys],
            positional.children + keywords.children,
            strict=True,
        )
    )
    leaf_paths = [path for name, tree in trees.items() for path in paths(tree, name)]
    if forward is None:
        count = len(positional.children)
        return [Argument(name, place < count, tree) for place, (name, tree) in enumerate(trees.items())], leaf_paths

    arguments: list[Argument] = []
    parameters: Mapping[str, inspect.Parameter] = forward.parameters
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            extra = positional_names[len(arguments) : len(positional.children)]
            arguments += [Argument(each, True, trees.pop(each)) for each in extra]
        elif parameter.kind is not parameter.VAR_KEYWORD:
            tree = trees.pop(name, None)
            # An argument that was exported as a tensor has lost its default.
            optional = parameter.default is not parameter.empty and (tree is None or tree.kind == "constant")
            default = plain_constant(parameter.default) if optional else None
            arguments.append(Argument(name, parameter.kind is not parameter.KEYWORD_ONLY, tree, optional, default))
    return arguments + [Argument(name, False, tree) for name, tree in trees.items()], leaf_paths


def _are_keys(keys: Any, count: int) -> bool:
    return isinstance(keys, list | tuple) and len(keys) == count and all(isinstance(key, str | int) for key in keys)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__name__}"
