"""Writing files so that a failure loses nothing."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turbine_te.errors import ArtifactError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` on success. A process that has the old file keeps it."""
    if not path.parent.is_dir():
        raise ArtifactError(f"cannot write '{path}': the folder '{path.parent}' does not exist")
    if path.is_dir():
        raise ArtifactError(f"cannot write '{path}': it is a folder")
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
