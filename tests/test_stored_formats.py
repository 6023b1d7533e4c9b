"""Files of each released format still open. `python -m tests.test_stored_formats` adds those of a new one."""

import platform
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import aot
from turbine_te.runtime.manifest import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")
VERSIONS = range(1, FORMAT_VERSION + 1)


def running_sum():
    def forward(self, x):
        return {"total": self.total.add_(self.layers(x).sum(0)) + 0}

    return tte.quantize(Call(forward, layers=mlp(), total=torch.ones(4)))


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["model.vmfb", "model.onnx"])
def test_an_artifact_matches_the_checkpoint_saved_with_it(version, name):
    if name.endswith(".vmfb") and platform.machine() != "x86_64":
        pytest.skip("the module is x86-64 code")
    model, run = running_sum(), tte.load(STORED / str(version) / name)
    model.load_state_dict(load_file(STORED / str(version) / "model.safetensors"))
    for rows in (3, 1, 5):
        assert_same(run, model, torch.randn(rows, 8))


if __name__ == "__main__":
    (folder := STORED / str(FORMAT_VERSION)).mkdir()
    model, shapes = running_sum(), (({0: torch.export.Dim("rows")},),)
    exported = aot.export(model, torch.ones(2, 8), dynamic_shapes=shapes, external_params=True)
    exported.compile(folder / "model.vmfb", target="x86-64-v3")
    exported.save_onnx(folder / "model.onnx")
    save_file(model.state_dict(), folder / "model.safetensors")
