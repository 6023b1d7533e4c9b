"""Compares an artifact with the model that it was made from."""

from turbine_te.comparison.against_eager import compare
from turbine_te.comparison.layers import LayerLoss
from turbine_te.comparison.measures import Difference
from turbine_te.comparison.result import Comparison

__all__ = ["Comparison", "Difference", "LayerLoss", "compare"]
