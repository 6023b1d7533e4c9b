import dataclasses
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot
from turbine_te.runtime import machine


class Span(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    note: str | None = None


torch.export.register_dataclass(Report, serialized_type_name="test_load.Report")


class Rich(nn.Module):
    def forward(self, x, unused=None, extras=None, factor=2, *, mode="sum"):
        total = (x + extras["a"][0] - extras["b"]) * factor
        return {
            "span": Span(total.amin(), total.amax()),
            "report": Report(total),
            3: [None, 7, "text", (x.shape[0], 0.5)],
        }


@pytest.fixture(scope="module")
def rich(deploy):
    x = torch.ones(4)
    return deploy(Rich(), x, kwargs={"factor": 3, "extras": {"a": [x], "b": x}})


def test_signature_and_structure_are_the_models_own(rich):
    x, extras = torch.randn(4), {"b": torch.randn(4), "a": [torch.randn(4)]}
    assert_same(rich, Rich(), x, extras=extras, factor=3)
    assert_same(rich.main, Rich(), x, None, extras, 3, mode="sum")
    assert list(inspect.signature(rich).parameters) == ["x", "unused", "extras", "factor", "mode"]


def test_numpy_in_gives_numpy_out(rich):
    x = np.arange(4, dtype=np.float32)
    result = rich(x, extras={"a": [x], "b": x}, factor=3)
    low, high = result["span"]
    assert (type(low), low, result["span"].high, high) == (np.ndarray, 0, 9, 9)
    assert result["report"].total is result["report"]["total"] is result["report"][0]


X = torch.ones(4)
EXTRAS = {"extras": {"a": [X], "b": X}, "factor": 3}


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X.double(),), EXTRAS, "'x' must have dtype float32, but got float64"),
        ((X[None],), EXTRAS, r"'x' must have rank 1, with shape \[4\], but got shape \[1, 4\]"),
        ((X[:3],), EXTRAS, r"'x' must have shape \[4\], but got shape \[3\]"),
        (([1.0] * 4,), EXTRAS, "'x' must be a torch tensor or a NumPy array, but got a list"),
        ((X.to("meta"),), EXTRAS, "'x' must be a dense CPU tensor"),
        ((), EXTRAS, "'x' is missing"),
        ((X, X), EXTRAS, "'unused' was fixed to None at export"),
        ((X,), {**EXTRAS, "factor": 4}, "'factor' was fixed to 3 at export, but got 4"),
        ((X,), {"extras": EXTRAS["extras"]}, "'factor' was fixed to 3 at export, but got 2"),
        ((X,), {**EXTRAS, "extras": {"a": [X]}}, r"'extras' must have the keys \['a', 'b'\]"),
        ((X,), {**EXTRAS, "extras": {"a": [X.long()], "b": X}}, r"extras\['a'\]\[0\]' must have dtype float32"),
        ((X,), {**EXTRAS, "extras": {"a": [X, X], "b": X}}, "list of 1 items"),
        ((X,), {**EXTRAS, "typo": 1}, "unexpected argument 'typo'"),
        ((X,), {**EXTRAS, "x": X}, "'x' was given twice"),
        ((X,) * 5, {}, "got 5 positional arguments"),
    ],
)
def test_a_wrong_call_names_the_argument(rich, args, kwargs, message):
    with pytest.raises(TurbineError, match=message):
        rich(*args, **kwargs)


def test_each_dtype_goes_in_and_comes_out(deploy):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    inputs = [torch.tensor([0, 1, 100, 120]).to(dtype) for dtype in dtypes]

    def forward(*inputs):
        return [(x + x, x[1].clone()) for x in inputs], inputs[-1] + 1e-12, (inputs[1] * 2).float()

    actual, expected = deploy(Call(forward), *inputs)(*inputs), forward(*inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_any_memory_layout_is_read_rightly(deploy):
    model = mlp()
    run = deploy(model, torch.ones(6, 8))
    frozen = torch.randn(6, 8).numpy()
    frozen.flags.writeable = False
    layouts = [torch.randn(8, 6).T, torch.randn(49)[1:].view(6, 8), torch.randn(8).expand(6, 8), frozen, frozen[::-1]]
    for x in [*layouts, torch.randn(6, 8, requires_grad=True)]:
        expected = model(x if isinstance(x, torch.Tensor) else torch.tensor(x.copy()))
        np.testing.assert_allclose(run(x), expected, atol=1e-6)


def test_results_are_independent_and_outlive_the_model(deploy):
    run = deploy(Call(lambda x: (x.clone(), x + 1, x + 1)), torch.ones(32))
    x = torch.zeros(32)
    same, first, second = run(x)
    same += 5
    first += 5
    later = run(torch.full((32,), 9.0))
    del run
    assert [each[0].item() for each in (x, same, first, second, later[1])] == [0, 5, 6, 1, 10]


@pytest.mark.parametrize("external", [False, True])
def test_running_on_numpy_imports_neither_torch_nor_the_compiler(tmp_path, external):
    model, x = mlp().bfloat16(), torch.randn(2, 8).bfloat16()
    aot.export(model, x, external_params=external).compile(tmp_path / "m.vmfb")
    np.save(tmp_path / "x.npy", x.float().numpy())
    script = """
import sys, ml_dtypes, numpy as np, turbine_te
y = turbine_te.load("m.vmfb")(np.load("x.npy").astype(ml_dtypes.bfloat16))
assert y.dtype == ml_dtypes.bfloat16
assert not {"torch", "transformers", "iree.compiler"} & set(sys.modules)
np.save("y.npy", y.astype(np.float32))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), model(x).float(), atol=float(ml_dtypes.finfo("bfloat16").eps)
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = mlp(64, 256, 64), tmp_path_factory.mktemp("saved") / "m.vmfb"
    aot.export(model, torch.ones(2, 64), dynamic_shapes=({0: Dim("rows")},)).compile(path)
    return model, path


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_thread_count_and_concurrent_callers(saved, threads):
    model, path = saved
    run, inputs = tte.load(path, threads=threads), [torch.randn(rows, 64) for rows in range(1, 300, 7)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), [model(x) for x in inputs])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_is_the_allowed_cores(saved):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert tte.load(saved[1]).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_module_for_another_cpu_is_refused(saved, tmp_path, monkeypatch):
    other = "aarch64" if machine.architecture() == "x86_64" else "x86-64-v3"
    aot.export(mlp(), torch.ones(8)).compile(tmp_path / "m.vmfb", target=other)
    with pytest.raises(TurbineError, match=f"this machine is {machine.architecture()}"):
        tte.load(tmp_path / "m.vmfb")
    feature = next(name for name, present in machine.cpu_features().items() if present)
    monkeypatch.setitem(machine.cpu_features(), feature, False)
    with pytest.raises(TurbineError, match=f"this machine lacks: {feature}"):
        tte.load(saved[1])


def test_bad_loads_name_their_cause(saved, tmp_path):
    (tmp_path / "text.vmfb").write_text("not a module" * 20)
    for call, message in [
        (lambda: tte.load(tmp_path / "absent.vmfb"), "cannot read .*absent.vmfb': No such file"),
        (lambda: tte.load(tmp_path / "text.vmfb"), "damaged"),
        (lambda: tte.load(saved[1], threads=0), "threads must be"),
        (lambda: tte.load(saved[1], params="m.irpa"), "reads no parameter file"),
    ]:
        with pytest.raises(TurbineError, match=message):
            call()


def test_recompiling_over_a_loaded_module_leaves_it_working(tmp_path):
    model, path = mlp(64, 256, 64), tmp_path / "m.vmfb"
    aot.export(model, torch.ones(64)).compile(path)
    run = tte.load(path)
    aot.export(mlp(), torch.ones(8)).compile(path)
    assert_same(run, model, torch.randn(64))


def test_models_can_be_dropped_while_their_workers_finish(tmp_path):
    model = Call(lambda self, x: self.total.add_(x) + 0, total=torch.arange(64.0))
    for name in ("embedded", "external"):
        aot.export(model, torch.ones(64), external_params=name == "external").compile(tmp_path / f"{name}.vmfb")
    for round in range(1000):
        run = tte.load(tmp_path / ("embedded.vmfb", "external.vmfb")[round % 2], threads=2)
        assert run(torch.ones(64))[5] == 6
        run.reset()
