"""Two exports of one architecture with other weights, which the tests of faults share."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from turbine_te import aot


class Tally(nn.Module):
    """It has weights, state, a check of indices, a path of its own for one row, and results that could share memory."""

    def __init__(self):
        super().__init__()
        self.table, self.offset = nn.Embedding(2048, 16), nn.Parameter(torch.randn(80))
        self.register_buffer("calls", torch.zeros(80))

    def forward(self, ids):
        self.calls[:2] += 1
        rows = self.table(ids)
        return {"rows": rows * 2 if ids.shape[0] == 1 else rows, "calls": self.calls, "offset": self.offset}


@dataclass
class Export:
    model: nn.Module
    output: aot.ExportOutput
    folder: Path

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)


def _export(folder, seed, external):
    torch.manual_seed(seed)
    model, shapes = Tally(), ({0: torch.export.Dim("rows", min=1, max=64)},)
    output = aot.export(model, torch.tensor([1, 2]), dynamic_shapes=shapes, external_params=external)
    output.compile(folder / "m.vmfb")
    output.save_onnx(folder / "m.onnx")
    return Export(model, output, folder)


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    return _export(tmp_path_factory.mktemp("old"), 1, external=True)


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return _export(tmp_path_factory.mktemp("new"), 2, external=True)


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    return _export(tmp_path_factory.mktemp("embedded"), 3, external=False)


@pytest.fixture(params=["m.vmfb", "m.onnx"])
def name(request):
    return request.param
