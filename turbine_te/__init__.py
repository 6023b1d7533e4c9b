"""An ahead-of-time compiler toolkit for PyTorch, with FP8.

Names load on first use, so that running an artifact imports neither torch nor the compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turbine_te import aot, llm, nn, ops, recipe, support
    from turbine_te.backends.onnx.translation_table import te_translation_table
    from turbine_te.comparison import compare
    from turbine_te.errors import TurbineError
    from turbine_te.nn import autocast, fp8_autocast
    from turbine_te.quantization import from_pretrained, quantize
    from turbine_te.runtime import load

__all__ = [
    "TurbineError",
    "aot",
    "autocast",
    "compare",
    "fp8_autocast",
    "from_pretrained",
    "llm",
    "load",
    "nn",
    "ops",
    "quantize",
    "recipe",
    "support",
    "te_translation_table",
]

_HOMES = {
    "TurbineError": "errors",
    "autocast": "nn",
    "compare": "comparison",
    "fp8_autocast": "nn",
    "from_pretrained": "quantization",
    "load": "runtime",
    "te_translation_table": "backends.onnx.translation_table",
    "quantize": "quantization",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
