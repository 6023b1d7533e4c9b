"""Binds a call to the exported signature, and gives results their nesting back."""

import enum
import inspect
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from keyword import iskeyword
from typing import Any

from turbine_te.errors import InputError
from turbine_te.runtime.manifest import Argument, Tree


class Record(dict[str, Any]):
    """Stands in for a dataclass or `ModelOutput` whose class is not at hand.

    Fields are reached by key, by attribute or by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def plain_constant(value: object) -> Any:
    """A constant as the manifest holds it."""
    if isinstance(value, enum.Enum) or not isinstance(value, bool | int | float | str | None):
        return str(value)
    return value


def child_path(tree: Tree, path: str, index: int) -> str:
    key = tree.keys[index] if tree.keys else index
    return f"{path}.{key}" if tree.kind in ("record", "namedtuple") else f"{path}[{key!r}]"


def paths(tree: Tree, path: str, *, constants: bool = True) -> Iterator[str]:
    if tree.kind == "value" or (constants and tree.kind == "constant"):
        yield path
    for index, child in enumerate(tree.children):
        yield from paths(child, child_path(tree, path, index), constants=constants)


def python_signature(arguments: Sequence[Argument]) -> inspect.Signature:
    named = [argument for argument in arguments if argument.name.isidentifier() and not iskeyword(argument.name)]
    parameters, optional_from_here = [], True
    if len(named) < len(arguments):  # only `**` can pass the others
        parameters.append(inspect.Parameter("_others_", inspect.Parameter.VAR_KEYWORD))
    for argument in reversed(named):
        optional = argument.optional and (optional_from_here or not argument.positional)
        optional_from_here = optional if argument.positional else True
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if argument.positional else inspect.Parameter.KEYWORD_ONLY
        default = argument.default if optional else inspect.Parameter.empty
        parameters.append(inspect.Parameter(argument.name, kind, default=default))
    return inspect.Signature(parameters[::-1])


def flatten_call(arguments: Sequence[Argument], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the compiled function takes, by their paths."""
    values: dict[str, Any] = {}
    if len(args) > len(arguments) or (args and not arguments[len(args) - 1].positional):
        names = [argument.name for argument in arguments if argument.positional]
        raise InputError(f"got {len(args)} positional arguments, but the model takes {len(names)}: {', '.join(names)}")
    unused = dict(kwargs)
    for position, argument in enumerate(arguments):
        name = argument.name
        if position < len(args):
            if name in unused:
                raise InputError(f"argument '{name}' was given twice")
            value = args[position]
        elif name in unused:
            value = unused.pop(name)
        elif argument.tree is None:
            continue
        elif argument.optional:
            value = argument.default
        else:
            _refuse_unknown(arguments, unused)
            raise InputError(f"argument '{name}' is missing")
        _flatten(argument.tree or Tree("constant", constant=argument.default), value, name, values)
    if unused:
        _refuse_unknown(arguments, unused)
    return values


def unflatten(tree: Tree, values: Iterator[Any], *, with_classes: bool) -> Any:
    if tree.kind == "value":
        return next(values)
    if tree.kind == "constant":
        return tree.constant
    children = [unflatten(child, values, with_classes=with_classes) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(children) if tree.kind == "tuple" else children
    fields = dict(zip(tree.keys, children, strict=True))
    if tree.kind == "dict":
        return fields
    return _rebuild(tree, fields, with_classes=with_classes)


def _rebuild(tree: Tree, fields: dict[str, Any], *, with_classes: bool) -> Any:
    module, _, name = (tree.record_type or "").partition(":")
    record_class: Any = vars(sys.modules[module]).get(name) if with_classes and sys.modules.get(module) else None
    if _merely_holds_fields(record_class):
        with suppress(TypeError):  # it has other fields now than at export
            return record_class(**fields)
    return _named_tuple(name, tuple(fields))(*fields.values()) if tree.kind == "namedtuple" else Record(fields)


def _merely_holds_fields(kind: Any) -> bool:
    """An artifact never causes an import, and cannot have just any class run its code on values of its choice."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    options = vars(kind).get("__dataclass_params__")
    is_plain = options is not None and options.init and not hasattr(kind, "__post_init__")
    is_registered = kind in sys.modules["torch"].utils._pytree.SUPPORTED_NODES  # as a container that models return
    return is_plain or (is_registered and hasattr(kind, "__dataclass_fields__"))


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name if name.isidentifier() and not iskeyword(name) else "Result", fields, rename=True)


def _refuse_unknown(arguments: Sequence[Argument], kwargs: Mapping[str, Any]) -> None:
    names = [argument.name for argument in arguments]
    for name in kwargs:
        if name not in names:
            raise InputError(f"unexpected argument '{name}'; the model takes {', '.join(names) or 'none'}")


def _flatten(tree: Tree, value: Any, path: str, values: dict[str, Any]) -> None:
    if tree.kind == "value":
        values[path] = value
    elif tree.kind == "constant":
        given = plain_constant(value)
        if given != tree.constant and repr(given) != repr(tree.constant):  # the second test is for NaN
            shown = f"a {type(value).__name__}" if hasattr(value, "shape") else repr(given)
            raise InputError(
                f"argument '{path}' was fixed to {tree.constant!r} at export, but got {shown}",
                remedy="export again with an example of this argument",
            )
    elif tree.kind in ("tuple", "list", "namedtuple"):
        if not isinstance(value, tuple | list) or len(value) != len(tree.children):
            shown = f"{len(value)}" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
            raise InputError(f"argument '{path}' must be a {tree.kind} of {len(tree.children)} items, but got {shown}")
        for index, (child, item) in enumerate(zip(tree.children, value, strict=True)):
            _flatten(child, item, child_path(tree, path, index), values)
    else:
        fields = value if isinstance(value, Mapping) else {}
        if tree.kind == "record" and not fields:
            fields = {key: getattr(value, key) for key in tree.keys if hasattr(value, str(key))}
        if set(fields) != set(tree.keys):
            shown = f"{list(fields)}" if fields else f"a {type(value).__name__}"
            raise InputError(f"argument '{path}' must have the keys {tree.keys}, but got {shown}")
        for index, child in enumerate(tree.children):
            _flatten(child, fields[tree.keys[index]], child_path(tree, path, index), values)
