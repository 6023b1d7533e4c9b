"""Writes a file, with those that belong beside it, so that a failure or a kill leaves all the old ones or all the new.

They are written in a hidden folder. One rename of that folder commits them, and they are then moved to their places.
Whoever finds a committed folder, a reader included, finishes those moves.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from turbine_te.errors import ArtifactError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` on success. A process that has the old file keeps it.

    Files written beside the scratch path go beside `path`. Their names must begin with its stem and a dot.
    """
    try:
        if not path.parent.is_dir():
            raise ArtifactError(f"cannot write '{path}': the folder '{path.parent}' does not exist")
        _refuse_special(path)
        finish_replacing(path)
        _remove_abandoned(path)
        with (
            tempfile.TemporaryDirectory(".partial", _hidden_name(path), path.parent, True) as folder,
            _lock(Path(folder), patience=-1),
        ):
            (staged := Path(folder, "files").absolute()).mkdir()
            yield staged / path.name
            _commit(staged, path)
    except OSError as error:
        raise ArtifactError(f"cannot write '{path}': {error.strerror or error}") from error


def finish_replacing(path: Path) -> None:
    """Moves the files of a committed write to their places, if their writer has not."""
    committed = _committed(path)
    if not os.path.isdir(committed) or committed.is_symlink():  # noqa: PTH112 (it never raises)
        return
    try:
        with suppress(FileNotFoundError):  # here and below: another process is doing the same
            for file in sorted(committed.iterdir()):
                if file.name == path.name or file.name.startswith(f"{path.stem}."):
                    with suppress(FileNotFoundError):
                        file.replace(path.with_name(file.name))
    except OSError as error:
        raise ArtifactError(
            f"the writing of '{path}' was interrupted, and cannot be finished: {error}",
            remedy=f"move the files in '{committed}' beside it",
        ) from error
    with suppress(OSError):
        committed.rmdir()


def _commit(staged: Path, path: Path) -> None:
    files = list(staged.iterdir())
    for file in files:
        _refuse_special(earlier := path.with_name(file.name))
        if earlier.exists():
            # Some file systems report a full disk only now, and a power cut must not leave an empty file in its place.
            with file.open("rb+") as written:
                os.fsync(written.fileno())
            shutil.copymode(earlier, file)
    if len(files) <= 1:
        (staged / path.name).replace(path)
        return
    try:
        finish_replacing(path)  # of a writer that ran at the same time
        staged.rename(_committed(path))
    finally:
        finish_replacing(path)


def _refuse_special(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ArtifactError(f"cannot write '{path}': it is {'a folder' if path.is_dir() else 'not a regular file'}")


def _remove_abandoned(path: Path) -> None:
    """A writer that was killed has left its folder. A live one holds the lock from before `files` is made."""
    for staged in list(path.parent.glob(f"{_hidden_name(path)}*.partial/files")):
        with suppress(OSError), _lock(staged.parent, patience=0):
            shutil.rmtree(staged.parent)


def _lock(folder: Path, patience: float) -> AbstractContextManager[object]:
    import filelock  # it takes 50 ms, which loading a model should not

    return filelock.FileLock(folder / "lock", timeout=patience)


def _committed(path: Path) -> Path:
    return path.parent / f"{_hidden_name(path)}complete"


def _hidden_name(path: Path) -> str:
    """The file's own name may be as long as a name can be."""
    return f".turbine_te.{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}."
