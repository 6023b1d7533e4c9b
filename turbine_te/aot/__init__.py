"""Ahead-of-time export."""

from turbine_te.aot.exporter import export
from turbine_te.aot.output import ExportOutput

__all__ = ["ExportOutput", "export"]
