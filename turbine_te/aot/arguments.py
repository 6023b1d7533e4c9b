"""Checks of the arguments that several of our functions take."""

from collections.abc import Mapping, Sequence
from typing import Any

from turbine_te.errors import UsageError


def checked_function_name(name: object) -> str:
    if "$" in (text := _checked_text("function_name", name)):
        raise UsageError(f"function_name cannot contain '$', but got {name!r}")
    return text


def checked_module_name(name: object) -> str:
    if (text := _checked_text("module_name", name)) in ("hal", "io_parameters"):
        raise UsageError(f"module_name cannot be 'hal' or 'io_parameters', which are IREE's own, but got {name!r}")
    return text.replace(".", "_")  # to IREE, the first dot ends a module's name


def checked_examples(
    args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, tuple | list | None) or not isinstance(kwargs, Mapping | None):
        raise UsageError("args must be a tuple and kwargs a dict", remedy="for a single input, write args=(x,)")
    return tuple(args or ()), dict(kwargs or {})


def _checked_text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{option} must be a non-empty string, but got {value!r}")
    return value
