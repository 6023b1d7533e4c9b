"""Checks of the runtime on a GPU. The module gives `2 * x + ids`, counts its calls, and adds its rows to `total`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cuda.trials import refuses
from turbine_te.runtime import LoadedModel, load


def _inputs(rows: int, device: str = "cuda") -> list[torch.Tensor]:
    x = torch.randint(-99, 99, (rows, 32), device=device).float()
    return [x, torch.randint(10, (rows,), device=device), torch.zeros(32, device=device)]


def _check(run: LoadedModel, x: torch.Tensor, ids: torch.Tensor, total: torch.Tensor) -> Any:
    before = total.clone()
    y, same, positive, calls, rows = run(x, ids, total)
    expected = 2 * x + ids[:, None]
    wanted = (expected, x, expected > 0, before + expected.sum(0), len(x))
    torch.testing.assert_close((y, same, positive, total, rows), wanted, rtol=0, atol=0)
    assert same.data_ptr() != x.data_ptr() or not len(x)
    return calls


def state_and_reset(path: Path) -> None:
    run = load(path)
    counts = [_check(run, *_inputs(rows)) for rows in (1, 5, 300)]
    run.reset()
    assert [count.item() for count in (*counts, _check(run, *_inputs(2)))] == [1, 2, 3, 1]


def host_arrays(path: Path) -> None:
    run, (x, ids, total) = load(path), _inputs(9, "cpu")
    _check(run, x, ids, total)
    assert isinstance(run(x.numpy(), ids.numpy(), total.numpy())[0], np.ndarray)
    torch.testing.assert_close(run(x.cuda(), ids, total)[0], (2 * x + ids[:, None]).cuda())


def strided_and_unaligned_tensors(path: Path) -> None:
    run, (x, ids, _) = load(path), _inputs(9)
    _check(run, x.T.contiguous().T, ids[:1].expand(9), torch.zeros(64, device="cuda")[::2])
    _check(run, x[1:], ids[1:], torch.zeros(33, device="cuda")[1:])


def order_with_a_busy_stream(path: Path) -> None:
    run, (x, ids, total) = load(path), _inputs(64)
    torch.cuda.synchronize()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            _check(run, x.add_(1), ids, total)


def refused_calls_change_nothing(path: Path) -> None:
    run, (x, ids, total) = load(path), _inputs(4)
    refuses(lambda: run(x, ids + 10, total), "out of range")
    refuses(lambda: run(x.half(), ids, total), "must have dtype float32")
    refuses(lambda: run(x, ids[:3], total), "must equal dimension 0")
    refuses(lambda: run(x, ids, x[2]), "shares memory")
    refuses(lambda: run(x, ids, total[:1].expand(32)), "broadcast")
    assert not total.any()
    assert _check(run, x, ids, total).item() == 1


def threads(path: Path) -> None:
    runs = [load(path), load(path)]
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda call: _check(runs[call % 2], *_inputs(1 + call % 23)).item(), range(200)))
    assert sorted(counts) == sorted([*range(1, 101)] * 2)


def memory_stays_bounded(path: Path) -> None:
    run, (x, ids, total) = load(path), _inputs(200_000)
    _check(run, x, ids, total)
    free = torch.cuda.mem_get_info()[0]
    for rows in range(199_000, 199_100):
        run(x[:rows], ids[:rows], total)
    assert free - torch.cuda.mem_get_info()[0] < 32 * x.nbytes


def no_torch_and_a_clean_exit(path: Path) -> None:
    script = """if True:
        import sys, numpy as np, turbine_te
        run = turbine_te.load(sys.argv[1])
        y = run(np.ones((2, 32), np.float32), np.ones(2, np.int64), np.zeros(32, np.float32))[0]
        assert (y == 3).all() and "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done


def no_rows(path: Path) -> None:
    run = load(path)
    _check(run, *_inputs(0))
    _check(run, *_inputs(2))


CHECKS = (
    state_and_reset,
    host_arrays,
    strided_and_unaligned_tensors,
    order_with_a_busy_stream,
    refused_calls_change_nothing,
    threads,
    memory_stays_bounded,
    no_torch_and_a_clean_exit,
    no_rows,
)
