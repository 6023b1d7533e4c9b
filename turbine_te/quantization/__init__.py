"""Turns an ordinary model into an FP8 one."""

from turbine_te.quantization.convert import quantize
from turbine_te.quantization.linear import QuantizedLinear

__all__ = ["QuantizedLinear", "quantize"]
