"""`.pt2` files: plain ones export, and none runs code unasked."""

import io
import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import turbine_te as tte
from tests.support import assert_same, mlp

TOUCH = "open('touched', 'w')"


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tte.quantize(mlp())

    def forward(self, x, *, mode):
        y = torch.einsum("ij->ji", self.layers(x)) * torch.tensor(2.0)
        return {mode: y[:, : x.shape[0] // 2] if x.shape[0] % 2 else y}


@pytest.fixture(scope="module")
def saved():
    model, file = Model(), io.BytesIO()
    shapes = {"x": {0: torch.export.Dim.AUTO}, "mode": None}
    torch.export.save(torch.export.export(model, (torch.randn(5, 8),), {"mode": "a"}, dynamic_shapes=shapes), file)
    with zipfile.ZipFile(file) as archive:
        return model, {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write(files):
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in files.items():
            archive.writestr(f"archive/{name}", content)


def test_a_saved_program_is_exported(cli, saved):
    write(saved[1])
    assert "output['a']" in cli("export m.pt2 -o m.onnx").out
    assert_same(tte.load("m.onnx"), saved[0], torch.randn(7, 8), mode="a")
    cli("export m.pt2 -o m.onnx --fp8", error="traced already")
    Path("m.pt2").write_bytes(Path("m.pt2").read_bytes()[:500])
    cli("export m.pt2 -o m.onnx", error="is damaged")


def pickled():
    torch.save(Touch(), file := io.BytesIO())
    return file.getvalue()


def as_constant(files, name, content):
    entry = {"path_name": name, "is_param": False, "use_pickle": True, "tensor_meta": None}
    table = json.dumps({"config": {"c": entry}})
    return files | {"data/constants/model_constants_config.json": table, f"data/constants/{name}": content}


def in_graph(files, old, new):
    text = files["models/model.json"].decode()
    assert old in text
    return files | {"models/model.json": text.replace(old, new)}


ALTERED = {
    "examples": lambda files: files | {"data/sample_inputs/model.pt": pickled()},
    "old weights": lambda files: files | {"data/weights/model.pt": pickled()},
    "tensor": lambda files: as_constant(files, "tensor_9", pickled()),
    "object": lambda files: as_constant(files, "opaque_obj_0", pickle.dumps(Touch())),
    "formula": lambda files: in_graph(files, '"expr_str": "', f'"expr_str": "({TOUCH} and 0) + '),
    "guard": lambda files: in_graph(files, '"guards_code": [', f'"guards_code": ["{TOUCH}", '),
    "keyword": lambda files: in_graph(files, '"forward_arg_names": ["x"', f'"forward_arg_names": ["x={TOUCH}"'),
}


@pytest.mark.parametrize("kind", ALTERED)
def test_a_file_that_would_run_code_is_refused(cli, saved, kind):
    write(ALTERED[kind](saved[1]))
    cli("export m.pt2 -o m.onnx", error="pass --trust")
    assert not Path("touched").exists()
    if kind not in ("guard", "keyword"):  # for these, export fails before torch would run them
        with suppress(Exception):
            cli("export m.pt2 -o m.onnx --trust")
        assert Path("touched").exists()


def test_compiled_code_other_functions_and_imports_are_refused(cli, saved):
    enum = json.dumps(json.dumps(json.dumps([{"__enum__": True, "fqn": "this:s", "name": "a"}])))[3:-3]
    for files in (
        saved[1] | {"data/aotinductor/model/model.so": b""},
        in_graph(saved[1], '"expr_str": "', "\"expr_str\": \"Add('eval')('1') * "),
        in_graph(saved[1], "torch.ops.aten.gelu.default", "torch.load"),
        in_graph(saved[1], json.dumps(json.dumps('["a"]'))[1:-1], f'\\"{enum}\\"'),
    ):
        write(files)
        cli("export m.pt2 -o m.onnx", error="pass --trust")
