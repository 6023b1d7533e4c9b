import io
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from turbine_te.cli import main


@pytest.fixture(scope="session")
def cli():
    """Runs a command line in this process. It must succeed, or else fail with one line that has `error` in it."""

    def run(*words, error=None):
        arguments = [part for word in words for part in (shlex.split(word) if isinstance(word, str) else [str(word)])]
        out, err, path = io.StringIO(), io.StringIO(), sys.path[:]
        with redirect_stdout(out), redirect_stderr(err):
            try:
                status = main(arguments if error else [*arguments, "--debug"])
            except SystemExit as stop:
                status = stop.code
        sys.path[:] = path
        assert bool(status) == bool(error), err.getvalue()
        if error:
            last = err.getvalue().splitlines()[-1]
            assert last.startswith("turbine-te: error: ")
            assert error in last
        return SimpleNamespace(out=out.getvalue(), err=err.getvalue())

    return run


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
