"""What `load` needs of an engine."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from turbine_te.errors import InputError, TurbineError
from turbine_te.runtime.manifest import END_OF_CHECK, SIZE_CHECK, VALUE_CHECK, Manifest, Variant

# The Python type of each kind of number. To NumPy, `int` and `float` name the 64-bit types.
NUMBERS: dict[str, Any] = {
    "bool": bool,
    **dict.fromkeys(("int", "int32", "int64"), int),
    **dict.fromkeys(("float", "float32", "float64"), float),
}
_FAILED_CHECK = re.compile(
    f"({re.escape(SIZE_CHECK)}|{re.escape(VALUE_CHECK)})(.*?){re.escape(END_OF_CHECK)}", re.DOTALL
)


class Session(Protocol):
    """One instance of an artifact, with its own state."""

    manifest: Manifest

    def call(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        """Takes and returns NumPy arrays and numbers. Arrays that the function mutates are updated in place."""

    def reset(self) -> None: ...

    def save_state(self) -> Any:
        """A copy of the state, which only `restore_state` can read, and only once."""

    def restore_state(self, saved: Any) -> None: ...


class SizeError(InputError):
    """A function refused the sizes of its inputs."""


def explained(error: Exception) -> TurbineError:
    """Our error for one that an engine raised while running."""
    if failed := _FAILED_CHECK.search(str(error)):
        return (SizeError if failed[1] == SIZE_CHECK else InputError)(failed[2])
    return TurbineError(f"the model failed while running: {error}")
