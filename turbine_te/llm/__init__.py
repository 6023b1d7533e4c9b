"""Language models that hold their own key-value cache. `generate` needs neither torch nor the compiler."""

import importlib
from typing import TYPE_CHECKING, Any

from turbine_te.llm.generation import generate

if TYPE_CHECKING:
    from turbine_te.llm.exporter import export

__all__ = ["export", "generate"]


def __getattr__(name: str) -> Any:
    if name == "export":
        return importlib.import_module(f"{__name__}.exporter").export
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
