import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

from tests.support import Call
from turbine_te import ops
from turbine_te.support import debugging


def forward(self, x):
    ops.iree.trace_tensor("before", self.total)
    self.total.add_(x.sum())
    ops.iree.trace_tensors('un"used\\', [x * 100, x.long() * 7])
    ops.iree.trace_tensor("after", self.total)
    torch.ops.iree.trace_tensor("after", self.total)
    return x + 1


@pytest.mark.parametrize("strict", [False, True])
def test_traces_survive_in_order_with_their_values(deploy, capfd, strict):
    model, shapes = Call(forward, total=torch.tensor([5.0])), (({0: Dim("rows")},),)
    run = deploy(model, torch.ones(3), dynamic_shapes=shapes, strict_export=strict)
    capfd.readouterr()
    torch.testing.assert_close(run(torch.tensor([1.0, 2.0])), torch.tensor([2.0, 3.0]))
    _, *parts = re.split(r"=== (.*) ===", capfd.readouterr().err)
    shown = [[float(each) for each in re.findall(r"\d+", re.sub(r"\S+=", "", text))] for text in parts[1::2]]
    assert parts[::2] == ["before", 'un"used\\', "after", "after"]
    assert shown == [[5], [100, 200, 7, 14], [8], [8]]


def test_eager_traces_go_to_the_callback(monkeypatch):
    seen = []
    monkeypatch.setattr(debugging, "trace_tensor_callback", lambda key, tensor: seen.append((key, tensor.tolist())))
    ops.iree.trace_tensor("one", torch.ones(1))
    ops.iree.trace_tensors("two", [torch.zeros(1), torch.ones(2)])
    assert seen == [("one", [1]), ("two.0", [0]), ("two.1", [1, 1])]


def test_the_default_callback_saves_inside_its_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(debugging.flags, "runtime_trace_dir", str(tmp_path))
    ops.iree.trace_tensor("plain", torch.arange(3))
    ops.iree.trace_tensor("../up", torch.ones(2, dtype=torch.bfloat16))
    assert {path.name: np.load(path).tolist() for path in tmp_path.iterdir()} == {
        "plain.npy": [0, 1, 2],
        "..%2Fup.npy": [1, 1],
    }


@settings(max_examples=4)
@given(st.permutations(range(6)))
def test_order_is_the_program_s_whenever_the_tensors_are_ready(build, capfd, order):
    def forward(x):
        steps = [x]
        for _ in range(5):
            steps.append(steps[-1].softmax(0) @ x)
        for step in order:
            ops.iree.trace_tensor(f"step{step}", steps[step])
        return steps[2]

    run = build(Call(forward), torch.ones(3, 3))
    capfd.readouterr()
    run(torch.randn(3, 3))
    assert re.findall(r"=== step(.) ===", capfd.readouterr().err) == list(map(str, order))
