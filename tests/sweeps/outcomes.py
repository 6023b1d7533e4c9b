"""Builds an export for a back end, runs it, and says how that went."""

import multiprocessing
import os
import signal
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import onnx

import turbine_te as tte
from turbine_te.errors import ExportError, TurbineError

BACKENDS = ("iree", "onnx")
RIGHT, REFUSED, WRONG, CRASHED, NOT_CAPTURED = "right", "refused", "wrong", "crashed", "not captured"


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def load(exported, backend):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.vmfb" if backend == "iree" else "model.onnx")
        if backend == "iree":
            exported.compile(path)
        else:
            exported.save_onnx(path)
            onnx.checker.check_model(path, full_check=True)
        return tte.load(path, threads=1)


def failure(error):
    """Only an ExportError is a refusal. Any later error, the compiler's or the engine's, counts as a crash."""
    if isinstance(error, ExportError):
        is_out_of_scope = any(words in str(error) for words in ("torch.export cannot capture", "draws random numbers"))
        return Outcome(NOT_CAPTURED if is_out_of_scope else REFUSED, str(error))
    if isinstance(error, AssertionError):
        return Outcome(WRONG, str(error))
    if isinstance(error, TurbineError):
        return Outcome(CRASHED, f"{error.op or ''} {error}")
    return Outcome(CRASHED, "".join(traceback.format_exception(error, limit=-2, chain=False)))


def on_each_backend(export, check, backends):
    """`check` takes the loaded artifact, and asserts that it is right."""
    try:
        exported = export()
    except Exception as error:
        return dict.fromkeys(backends, failure(error))
    outcomes = {}
    for backend in backends:
        try:
            check(load(exported, backend))
            outcomes[backend] = Outcome(RIGHT)
        except Exception as error:
            outcomes[backend] = failure(error)
    return outcomes


def in_own_process(examine, backends, seconds):
    """Keeps a crash or a hang from ending the sweep. Forking saves importing torch again."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def work():
        os.setpgid(0, 0)  # so that a compiler that hangs is stopped too
        sender.send(examine(backends))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    sender.close()
    try:
        if receiver.poll(seconds):
            return receiver.recv()
        os.killpg(process.pid, signal.SIGKILL)
        reason = f"it took more than {seconds} seconds"
    except EOFError:
        reason = "its process died"
    finally:
        process.join()
    if len(backends) == 1:
        return {backends[0]: Outcome(CRASHED, reason)}
    return {backend: in_own_process(examine, [backend], seconds)[backend] for backend in backends}
