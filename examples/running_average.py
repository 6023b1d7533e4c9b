"""A buffer that the model writes to is state: the artifact carries it from call to call."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import turbine_te as tte
from turbine_te import aot


class RunningAverage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, values):
        self.total += values.sum()
        self.count += values.shape[0]
        return self.total / self.count


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "average.vmfb")
    aot.export(RunningAverage(), torch.ones(1), dynamic_shapes=({0: torch.export.Dim("n", min=1)},)).compile(path)

    average = tte.load(path)
    print(average(np.float32([1, 2, 3])))  # 2.0
    print(average(np.float32([10])))  # 4.0
    average.reset()
    print(average(np.float32([10])))  # 10.0
