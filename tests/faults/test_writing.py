"""An export that fails or is killed loses nothing."""

import itertools
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time

import pytest
import torch

import turbine_te as tte
from turbine_te import TurbineError, aot
from turbine_te.backends.iree import compiler
from turbine_te.errors import ArtifactError
from turbine_te.runtime.files import replacing

IDS = torch.tensor([5, 7, 9])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def is_of(export, path, **options):
    run = tte.load(path, **options)
    rows, one = run(IDS)["rows"], run(IDS[:1])["rows"]
    return torch.equal(rows, export.model.table(IDS)) and torch.equal(one, 2 * rows[:1])


def write(export, path):
    (export.output.save_onnx if path.suffix == ".onnx" else export.output.compile)(path)


# Copies an export's files as `compile` writes them, and is killed just before one change to the file system.
KILLED_WRITER = """
import os, shutil, sys, filelock
from pathlib import Path
from turbine_te.runtime.files import replacing

source, path, *names = map(Path, sys.argv[1:])
for line in sys.stdin:
    if os.fork() == 0:
        left = [int(line)]
        def hook(event, _):
            if event in ("os.rename", "os.rmdir", "os.remove", "os.mkdir", "shutil.copyfile"):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), 9)
        sys.addaudithook(hook)
        with replacing(path) as scratch:
            for name in names:
                shutil.copyfile(source / name, scratch.with_name(name.name))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_kill_at_any_moment_leaves_the_old_export_or_the_new(old, new, name, tmp_path):
    names = ["m.vmfb", "m.irpa"] if name == "m.vmfb" else ["m.onnx", "m.1.onnx", "m.onnx.data"]
    command = [sys.executable, "-c", KILLED_WRITER, new.folder, tmp_path / name, *names]
    outcomes = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        for step in itertools.count():
            old.copy_to(tmp_path)
            print(step, file=writer.stdin, flush=True)
            code = int(writer.stdout.readline())
            outcomes.append([is_of(export, tmp_path / name) for export in (old, new)].index(True))
            if code != -signal.SIGKILL:
                break
    assert code == 0 and outcomes == sorted(outcomes) and min(outcomes.count(0), outcomes.count(1)) > len(names)
    assert not list(tmp_path.glob(".*/files"))  # later writers have removed what the killed ones wrote


def test_a_writer_leaves_another_s_unfinished_files_alone(tmp_path):
    with replacing(tmp_path / "a") as outer:
        outer.write_text("outer")
        with replacing(tmp_path / "a") as inner:
            inner.write_text("inner")
    assert contents(tmp_path) == {"a": b"outer"}


@pytest.mark.parametrize("file", ["m.vmfb", "m.onnx", "m.irpa", "m.mlir", "m.mlirbc"])
def test_a_full_disk_is_an_error_that_loses_nothing(old, new, embedded, tmp_path, file):
    old.copy_to(tmp_path)
    (path := tmp_path / file).touch()
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ArtifactError, match=f"cannot write '{path}'"):
            if file == "m.irpa":
                aot.save_module_parameters(path, new.model)
            elif file.startswith("m.mlir"):
                embedded.output.save_mlir(path)
            else:
                write(new, path)
        if file == "m.vmfb":
            with pytest.raises(TurbineError, match="File too large"):
                write(embedded, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_ctrl_c_stops_a_compilation(old, new, tmp_path, monkeypatch):
    old.copy_to(folder := tmp_path / "artifact")
    (scratch := tmp_path / "scratch").mkdir()
    os.mkfifo(started := tmp_path / "started")
    (tool := tmp_path / "compiler").write_text(f"#!/bin/sh\necho $$ > '{started}'\nexec sleep 600\n")
    tool.chmod(0o700)
    real, compilers = compiler.find_tool, []

    def interrupt():
        compilers.append(int(started.read_text()))
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    # Once the module is being written, the target is known, and the next run of the tool is the long one.
    monkeypatch.setattr(compiler, "find_tool", lambda name: str(tool) if any(scratch.iterdir()) else real(name))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            write(new, folder / "m.vmfb")
    finally:
        signal.signal(signal.SIGINT, handler)
    with pytest.raises(ProcessLookupError):
        os.kill(compilers[0], 0)
    assert contents(folder) == contents(old.folder) and not any(scratch.iterdir())


def test_an_export_gives_the_same_files_again_and_keeps_their_permissions(old, new, name, tmp_path):
    old.copy_to(tmp_path)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    write(new, tmp_path / name)
    changed = {key: content for key, content in contents(tmp_path).items() if content != contents(old.folder)[key]}
    assert len(changed) > 1 and changed.items() <= contents(new.folder).items()
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}


def test_new_files_have_the_usual_permissions(old, tmp_path):
    (tmp_path / "usual").touch()
    assert {file.stat().st_mode for file in old.folder.iterdir()} == {(tmp_path / "usual").stat().st_mode}


def test_an_export_never_takes_the_place_of_one_with_another_name(old, new, tmp_path):
    write(old, tmp_path / "m.v1")
    write(old, tmp_path / "llama-3.1.onnx")
    assert {"m.v1.irpa", "llama-3.1.1.onnx"} < contents(tmp_path).keys()
    with pytest.raises(ArtifactError, match=r"needs the name '.*llama-3\.1\.onnx'"):
        write(new, tmp_path / "llama-3.onnx")
    assert is_of(old, tmp_path / "m.v1") and is_of(old, tmp_path / "llama-3.1.onnx")


def test_places_that_cannot_be_written_are_named(old, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    (tmp_path / "m.onnx.data").mkdir()
    for path, message in [
        ("absent/m.onnx", "does not exist"),
        ("pipe.onnx", "not a regular file"),
        ("m.onnx", r"m\.onnx\.data': it is a folder"),
        ("m" * 300 + ".onnx", "name too long"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            write(old, tmp_path / path)
    assert {file.name for file in tmp_path.iterdir()} == {"pipe.onnx", "m.onnx.data"}


@pytest.mark.parametrize(("name", "stray"), [("m.vmfb", "m.irpa"), ("m.onnx", "m.onnx.data"), ("m.onnx", "m.1.onnx")])
def test_a_file_of_another_export_is_refused_beside_a_module(old, new, tmp_path, name, stray):
    old.copy_to(tmp_path)
    (tmp_path / stray).write_bytes((new.folder / stray).read_bytes())
    with pytest.raises(ArtifactError, match=f"{stray}' is not from the same export"):
        tte.load(tmp_path / name)


def test_params_need_no_export_id(old, new, name, tmp_path):
    old.copy_to(tmp_path)
    aot.save_module_parameters(tmp_path / "m.irpa", new.model)
    with pytest.raises(ArtifactError, match="pass this one as params="):
        tte.load(tmp_path / "m.vmfb")
    for file in (tmp_path / "m.irpa", new.folder / "m.irpa"):
        assert is_of(new, tmp_path / name, params=file)
