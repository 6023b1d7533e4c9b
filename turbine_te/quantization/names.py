"""Patterns for the names of modules."""

import re
from fnmatch import fnmatchcase

from turbine_te.errors import UsageError


def matches(pattern: str, name: str) -> bool:
    """Whether a shell pattern names the module or one around it. After `re:` comes a regular expression instead."""
    if pattern.startswith("re:"):
        try:
            return re.match(pattern.removeprefix("re:"), name) is not None
        except re.error as error:
            raise UsageError(f"the pattern {pattern!r} is not a regular expression: {error}") from error
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
