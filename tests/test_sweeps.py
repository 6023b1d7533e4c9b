"""A seeded part of the sweeps of operators and architectures. `python -m tests.sweeps` runs all of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def sweep(arguments):
    """In a process of its own, since importing PyTorch's samples changes global settings."""
    command = [sys.executable, "-m", "tests.sweeps", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return sum(map(int, re.findall(r": (\d+) of \d+ right", done.stdout)))


def test_operators():
    assert sweep("operators --pick 30 --samples 2") > 50


@pytest.mark.parametrize(("precision", "names"), [("float32", "mixtral wav2vec2"), ("fp8", "t5")])
def test_architectures(precision, names):
    assert sweep(f"architectures --precisions {precision} --only {names}") == 2 * len(names.split())
