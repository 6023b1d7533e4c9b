"""Loads and runs compiled artifacts, without torch or the compiler."""

from turbine_te.runtime.model import LoadedModel, load

__all__ = ["LoadedModel", "load"]
