"""The errors that turbine_te raises."""

from pathlib import Path
from typing import Any, ClassVar


class TurbineError(Exception):
    """Says what went wrong and, where known, in which op, on which line of the user's code, and what to do."""

    stage: ClassVar[str] = ""

    def __init__(
        self, message: str, *, op: str | None = None, source: str | None = None, remedy: str | None = None
    ) -> None:
        self.op, self.source, self.remedy = op, source, remedy
        details = {"op": op, "at": source, "remedy": remedy}
        super().__init__("\n".join([message, *(f"  {label}: {text}" for label, text in details.items() if text)]))


class UsageError(TurbineError, ValueError, TypeError):
    """An argument of one of our functions makes no sense."""

    stage = "arguments"


class UndeclaredError(UsageError, AttributeError):
    """A procedure used an attribute that its class does not declare."""


class ExportError(TurbineError, RuntimeError):
    """The model cannot be captured, or holds something that cannot be compiled."""

    stage = "export"


class ProcedureTraceError(ExportError):
    """A procedure's parameters have no types to trace it with."""


class CompileError(TurbineError, RuntimeError):
    """The back end refused the program."""

    stage = "compile"

    def __init__(self, message: str, *, reproducer: Path | None = None, **details: str | None) -> None:
        self.reproducer = reproducer
        super().__init__(message + (f"\n  to repeat it: sh {reproducer}" if reproducer else ""), **details)


class ArtifactError(TurbineError, ValueError):
    """A module or parameter file cannot be read, written or run on this machine."""

    stage = "load"


class InputError(TurbineError, ValueError, TypeError):
    """A call does not fit the exported signature, or failed one of the model's checks. It changed nothing."""

    stage = "run"


class MismatchError(TurbineError, AssertionError):
    """An artifact's results are further from the model's than its types explain."""

    stage = "compare"

    def __init__(self, message: str, comparison: Any = None) -> None:
        super().__init__(message)
        self.comparison = comparison
