"""A loaded model in a process that runs for long, and has many threads."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import turbine_te as tte
from turbine_te.errors import InputError

IDS = np.array([5, 7, 9])


@pytest.fixture(params=["old", "embedded"])
def export(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("threads", [1, 2])
def test_eight_threads_share_one_model_and_two_loads_share_nothing(old, name, threads):
    runs, table = [tte.load(old.folder / name, threads=threads) for _ in range(2)], old.model.table.weight.detach()

    def work(worker):
        counts = []
        for step in range(60):
            ids = torch.arange(1 + step % 3) + 100 * worker + step
            result = runs[step % 2](ids)
            assert torch.equal(result["rows"], table[ids] * (2 if len(ids) == 1 else 1))
            counts.append((step % 2, result["calls"][0].item()))
            with pytest.raises(InputError):
                runs[step % 2](ids + len(table))
        return counts

    with ThreadPoolExecutor(8) as pool:
        counts = sorted(count for each in pool.map(work, range(8)) for count in each)
    assert counts == [(run, count) for run in range(2) for count in range(1, 241)]


def test_results_belong_to_the_caller(export, name):
    run, offset = tte.load(export.folder / name), export.model.offset.detach().numpy()
    kept, spoiled = run(IDS), run(IDS)
    for array in spoiled.values():
        array[...] = -1
    last, alive = run(IDS), weakref.ref(run)
    run.reset()
    del run
    gc.collect(0)
    assert alive() is None
    for result, count in ((kept, 1), (last, 3)):
        assert result["calls"][:3].tolist() == [count, count, 0]
        np.testing.assert_array_equal(result["offset"], offset)
        np.testing.assert_array_equal(result["rows"], export.model.table(torch.from_numpy(IDS)))


def test_a_failed_call_leaves_state_as_it_was(old, name):
    run = tte.load(old.folder / name)
    for count, wrong in enumerate([IDS + 5000, IDS[:1] - 10, np.zeros(65, np.int64), IDS[:0], IDS * 1.0], start=1):
        with pytest.raises(InputError):
            run(wrong)
        assert run(IDS)["calls"][0] == count


SERVER = """
import resource, sys, numpy as np, turbine_te as tte

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def serve(calls):
    for step in range(calls):
        try:
            run(ids[step % 10])
        except tte.TurbineError:
            assert step % 10 == 9
        if step % 500 == 0 and sys.argv[1].endswith(".vmfb"):
            tte.load(sys.argv[1], threads=threads)(ids[0])

threads, ids = int(sys.argv[2]), [np.array([1])] + [np.array([1, 2, 3])] * 8 + [np.array([1, -9999])]
run = tte.load(sys.argv[1], threads=threads)
serve(5_000)
before = resident()
serve(100_000)
print(resident() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "threads"),
    [("m.vmfb", 1), *(pytest.param(name, 2, marks=pytest.mark.slow) for name in ("m.vmfb", "m.onnx"))],
)
def test_100_000_calls_leak_no_memory(old, name, threads):
    command = [sys.executable, "-c", SERVER, old.folder / name, str(threads)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) < 100_000 * 8  # less than the smallest allocation for each call


ENDINGS = {
    "results and a model are left": ("", 0),
    "an exception": ("try:\n  run(ids - 9999)\nfinally:\n  sys.excepthook = lambda *_: None", 1),
    "a thread is calling": (
        "threading.Thread(target=lambda: any(not run(ids) for _ in iter(int, 1)), daemon=True).start()",
        0,
    ),
    "a forked child ends": ("sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else 3)", 3),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_exits_cleanly(old, name, ending):
    code, status = ENDINGS[ending]
    start = "import os, sys, threading, time, numpy as np, turbine_te as tte\n"
    start += "run, ids = tte.load(sys.argv[1], threads=2), np.arange(8)\nresult = run(ids)\n"
    command = [sys.executable, "-W", "ignore", "-c", f"{start}{code}\ntime.sleep(0.02)", old.folder / name]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert (done.returncode, done.stderr) == (status, "")


# The thread stands for a worker that frees an argument, and gives up the GIL half-way as a tensor or a mapping does.
SLOW_TO_FREE = """
import _thread, os, sys, threading, time, numpy as np, turbine_te as tte

def free():
    started.set()
    time.sleep(0.2)
    os.write(1, b"freed")

started = threading.Event()
tte.load(sys.argv[1], threads=2)(np.arange(8))
_thread.start_new_thread(free, ())
started.wait()
"""


def test_exit_waits_for_a_worker_that_is_freeing_an_argument(old):
    done = subprocess.run([sys.executable, "-c", SLOW_TO_FREE, old.folder / "m.vmfb"], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"freed", b"")


RESIDENT = """
import resource, sys, numpy as np, turbine_te as tte

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

tte.load(sys.argv[1], threads=1)(np.arange(8))
before, run = resident(), tte.load(sys.argv[2], threads=1)
run(np.ones(2048, np.float32))
print(resident() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_repacked_weights_are_resident_once(old, tmp_path):
    model = torch.nn.Linear(2048, 8192)
    tte.aot.export(model, torch.ones(2048), external_params=True).compile(path := tmp_path / "m.vmfb")
    grown = int(subprocess.check_output([sys.executable, "-c", RESIDENT, old.folder / "m.vmfb", path]))
    assert 0.9 < grown / model.weight.nbytes < 1.2
