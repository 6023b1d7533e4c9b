"""`run`, `bench` and `inspect`."""

import json
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import mlp
from tests.test_stored_formats import STORED, VERSIONS
from turbine_te import aot
from turbine_te.cli.values import converted
from turbine_te.errors import InputError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.register_buffer("calls", torch.zeros(3, dtype=torch.int32))

    def forward(self, x, more, gain):
        self.calls += 1
        more["counts"].add_(gain)
        return {"file": self.layers(x) * gain, "narrow": more["narrow"] * 2}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model, rows = tmp_path_factory.mktemp("a 'földer'"), Model(), Dim("rows", min=2, max=50)
    more = {"counts": torch.zeros(7, dtype=torch.int64), "narrow": torch.ones(2, dtype=torch.bfloat16)}
    shapes = ({0: rows}, {"counts": {0: 2 * rows + 1}, "narrow": None}, Dim.DYNAMIC)
    exported = aot.export(model, torch.ones(3, 8), more, 5, dynamic_shapes=shapes, external_params=True)
    exported.compile(folder / "m.vmfb")
    exported.save_onnx(folder / "m.onnx")
    return model, folder / "m.vmfb"


@pytest.fixture
def x():
    np.savez("more.npz", **{"more['counts']": np.arange(9, dtype=np.int32), "more['narrow']": np.float32([1, 1.5])})
    np.save("x.npy", x := torch.randn(4, 8).numpy())
    return x


@pytest.mark.parametrize("suffix", [".vmfb", ".onnx"])
def test_run_reads_and_writes_by_name(cli, made, x, suffix):
    model, path = made
    cli("run", path.with_suffix(suffix), "gain=3 -o out.npz more.npz x.npy")
    results = dict(np.load("out.npz"))
    np.testing.assert_allclose(results.pop("file"), model.layers(torch.from_numpy(x)) * 3, atol=1e-5)
    assert {name: each.tolist() for name, each in results.items()} == {
        "narrow": [2, 3],
        "more['counts'].next": list(range(3, 12)),
    }


def test_run_takes_other_parameters_and_prints(cli, made, x):
    (other := Model()).layers[2].weight.zero_()
    other.layers[2].bias.fill_(7)
    save_file(other.state_dict(), "other.safetensors")
    assert "file: float32[4, 4]\n[[14. 14." in cli("run", made[1], "x.npy more.npz 2 --params other.safetensors").out


FORMS = {
    "float64": lambda x: np.save("form.npy", x.astype(np.float64)),
    "big-endian": lambda x: np.save("form.npy", x.astype(">f4")),
    "by columns": lambda x: np.save("form.npy", np.asfortranarray(x)),
    "compressed, without a name": lambda x: np.savez_compressed("form.npz", x),
    "with a name": lambda x: np.savez("form.npz", x=x),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_exact_form_of_an_array_gives_the_same_result(cli, made, x, form):
    FORMS[form](x)
    (file,) = Path().glob("form.*")
    assert cli("run", made[1], file, "more.npz 2").out == cli("run", made[1], "x.npy more.npz 2").out


@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(), 2), st.data()
)
def test_a_conversion_keeps_every_value_or_is_refused(array, data):
    dtype = data.draw(st.sampled_from(["bool", "int8", "uint8", "int64", "bfloat16", "float16", "float32"]))
    with np.errstate(all="ignore"):
        cast = array.astype(getattr(ml_dtypes, dtype, dtype))
    # Python compares integers with floats exactly.
    if all(new == old or (new != new and old != old) for new, old in zip(cast.tolist(), array.tolist(), strict=True)):
        assert converted("x", array, dtype, may_round=False).tobytes() == cast.tobytes()
    else:
        with pytest.raises(InputError, match="cannot hold"):
            converted("x", array, dtype, may_round=False)


def test_bad_inputs_are_named(cli, made, x):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("touched").absolute(),)

    np.save("objects.npy", np.array([Touch()]))
    np.savez("objects.npz", x=np.array([Touch()]))
    np.save("fine.npy", x.astype(np.float64) / 3)
    np.save("huge.npy", x.astype(np.float64) * 1e100)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("empty.npy").touch()
    torch.save(x, "tensor.pt")
    for words, error in {
        "objects.npy": "pickled",
        "objects.npz": "pickled",
        "tensor.pt": "other files than arrays",
        "cut.npy": "cannot read 'cut.npy'",
        "empty.npy": "not an .npy",
        "absent.npy": "No such file",
        "fine.npy": "pass --round",
        "huge.npy --round": "cannot hold",
        "y=x.npy": "there is no input 'y'",
        "x=x.npy x=x.npy": "given twice",
        "x.npy x.npy": "got 5 inputs",
        "": "also needs x: float32[rows, 8]",
        "x.npy -o out.npy": "use .npz",
        "x.npy --function other": "it has main",
        "x.npy --threads 0": "at least 1",
    }.items():
        cli("run", made[1], "more.npz gain=2", words, error=error)
    assert not Path("touched").exists()
    cli("run", made[1], "fine.npy more.npz 2 --round -o out.npz")
    assert zipfile.is_zipfile("out.npz")


def test_bench_makes_up_the_inputs_that_it_is_not_given(cli, made, x):
    def call(words):
        out = cli("bench", made[1], "--seconds 0", words).out
        assert re.search(r"^median +[\d.]+ ms \(80% of 3 took", out, re.MULTILINE)
        return re.search(r"main\((.*)\)", out)[1]

    assert call("gain=2") == "x[2, 8], more['counts'][5], more['narrow'][2], gain=2"
    assert call("gain=2 --size rows=10").startswith("x[10, 8], more['counts'][21]")
    assert call("gain=2 x.npy").startswith("x[4, 8], more['counts'][9]")
    cli("bench", made[1], "gain=2 --size rows=51", error="at most 50")
    cli("bench", made[1], "--size batch=1", error="the dynamic sizes are: rows")
    cli("bench", made[1], error="pass gain=VALUE")


def words_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_inspect_shows_signatures_state_and_external_bytes(cli, made):
    lines = words_of(cli("inspect", made[1]).out)
    expected = ["in x float32[rows, 8]", "in/out more['counts'] int64[2*rows + 1]", "out file float32[rows, 4]"]
    expected += ["size rows from 2 to 50", "calls int32[3]", "external float32 848 B", "state int32 12 B"]
    assert set(expected) <= set(lines)
    assert json.loads(cli("inspect --json", made[1]).out)["entry_points"][0]["name"] == "main"


def test_inspect_shows_kernels_and_embedded_bytes_for_another_machine(cli):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.Softmax(-1), nn.GELU())
    exported = aot.export(tte.quantize(model, skip=["2"]), torch.ones(2, 64))
    exported.compile("m.vmfb", target="aarch64")
    exported.save_onnx("m.onnx")
    lines = words_of(cli("inspect m.vmfb").out)
    assert lines[0].endswith("IREE on aarch64")
    assert {"linear 1 of 1", "scaled_matmul 1 of 1", "gelu 1 of 2"} <= set(lines)
    assert re.search(r"not tuned:.*gelu 1.*CPU features .*neon", " ".join(lines))
    for each in (lines, words_of(cli("inspect m.onnx").out)):
        assert {"embedded float8_e4m3fn 8.2 kB", "embedded float32 34.0 kB"} <= set(each)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["model.vmfb", "model.onnx"])
def test_inspect_opens_every_stored_format(cli, version, name):
    lines = words_of(cli("inspect", STORED / str(version) / name).out)
    assert {"in inputs_0 float32[rows, 8]", "total float32[4]", "external float8_e4m3fn 192 B"} <= set(lines)
