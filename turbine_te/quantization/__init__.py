"""FP8 models: from an ordinary one, or from a published checkpoint."""

from turbine_te.quantization.convert import quantize
from turbine_te.quantization.linear import QuantizedLinear
from turbine_te.quantization.pretrained import from_pretrained

__all__ = ["QuantizedLinear", "from_pretrained", "quantize"]
