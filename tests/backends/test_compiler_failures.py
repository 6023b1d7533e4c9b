import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support import Call, mlp
from turbine_te import aot, ops
from turbine_te.backends.iree import compiler
from turbine_te.errors import CompileError


@pytest.fixture(autouse=True)
def reproducers_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_a_failure_names_its_op_and_can_be_repeated():
    @torch.library.custom_op("failure_tests::unlowerable", mutates_args=())
    def unlowerable(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    unlowerable.register_fake(torch.empty_like)
    text = """func.func @f(%x: {0}) -> {0} {{
      %opaque = builtin.unrealized_conversion_cast %x : {0} to tensor<2xi8>
      %read = arith.sitofp %opaque : tensor<2xi8> to {0}
      return %read : {0}
    }}"""
    ops.register_lowering(unlowerable, mlir=text.format)
    with pytest.raises(CompileError, match="unrealized") as caught:
        aot.export(Call(unlowerable), torch.ones(2)).compile(None)
    assert len(str(caught.value)) < 2000 and str(caught.value.reproducer) in str(caught.value)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    again = subprocess.run(
        ["sh", caught.value.reproducer], capture_output=True, text=True, env={"PATH": path}, check=False
    )
    assert again.returncode and "unrealized" in again.stderr


@pytest.mark.parametrize(
    ("script", "message"),
    [("kill -SEGV $$", f"signal {signal.SIGSEGV:d}"), ("exec sleep 600", "did not finish in 1 seconds")],
)
def test_a_crash_or_a_hang_is_an_error_that_loses_nothing(tmp_path, monkeypatch, script, message):
    exported, path = aot.export(mlp(), torch.ones(8)), tmp_path / "model.vmfb"
    exported.compile(path)
    before = path.read_bytes()
    (tool := tmp_path / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o700)
    monkeypatch.setattr(compiler, "find_tool", lambda _: str(tool))
    monkeypatch.setenv(compiler.TIME_LIMIT_VARIABLE, "1")
    with pytest.raises(CompileError, match=message) as caught:
        exported.compile(path)
    assert caught.value.reproducer.with_name("module.mlirbc").exists()
    assert path.read_bytes() == before
