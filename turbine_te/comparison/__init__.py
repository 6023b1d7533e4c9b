"""Compares an artifact with the model that it was made from."""

from turbine_te.comparison.against_eager import compare
from turbine_te.comparison.measures import Comparison, Difference

__all__ = ["Comparison", "Difference", "compare"]
