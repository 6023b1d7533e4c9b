"""An ahead-of-time compiler toolkit for PyTorch, with FP8.

Names load on first use, so that running an artifact imports neither torch nor the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turbine_te import aot, ops
    from turbine_te.errors import TurbineError
    from turbine_te.quantization import quantize
    from turbine_te.runtime import load

__all__ = ["TurbineError", "aot", "load", "ops", "quantize"]

_HOMES = {"TurbineError": "errors", "load": "runtime", "quantize": "quantization"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
