import copy

import pytest
import torch
from torch._inductor import config

from tests.support import Call
from turbine_te import ops


def test_history_and_scale_follow_the_definition():
    history, scale = torch.zeros(3), torch.ones(())
    used = [
        ops.update_delayed_scale(torch.tensor([amax]), history, scale).item() for amax in (-896.0, 448, 224, 112, 0)
    ]
    assert used == [1, 2, 2, 2, 1]
    assert history.tolist() == [0, 112, 0]
    assert scale.item() == 0.5


def test_margin_and_most_recent():
    history, scale = torch.tensor([0.0, 4480.0]), torch.ones(1)
    ops.update_delayed_scale(torch.tensor([448.0]), history, scale, margin=2, most_recent=True)
    assert scale.item() == 4


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_no_input_poisons_the_scale(value):
    history, scale = torch.zeros(2), torch.tensor(3.0)
    ops.update_delayed_scale(torch.tensor([value]), history, scale)
    assert (scale.item(), history.tolist()) == (3, [0, 0])


LAYOUTS = {
    "whole": lambda self: (self.history, self.scale),
    "slices": lambda self: (self.table[0, 1:], self.scales[1:2]),
    "column": lambda self: (self.table[:, 1], self.scales[2]),
    "one base": lambda self: (self.history[:3], self.history[3]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("version", ["module", "v1", "v2"])
def test_compiled_state_tracks_eager(deploy, version, layout):
    def forward(self, x):
        scale = ops.update_delayed_scale(x, *LAYOUTS[layout](self))
        values = ops.dequantize(ops.quantize(x, scale), scale)
        return values, *(buffer.clone() for buffer in (self.history, self.scale, self.table, self.scales))

    model = Call(forward, history=torch.ones(4), scale=torch.ones(()), table=torch.zeros(4, 4), scales=torch.ones(3))
    x = torch.randn(2, 5)
    if version == "module":
        run = deploy(model, x)
    else:
        with (
            config.patch(enable_auto_functionalized_v2=version == "v2"),
            torch._export.config.patch(enable_auto_functionalized_v2_for_export=version == "v2"),
        ):
            program = torch.export.export(copy.deepcopy(model), (x,)).run_decompositions()
        wrapper = {"v1": "auto_functionalized", "v2": "auto_functionalized_v2"}[version]
        assert wrapper in {getattr(node.target, "__name__", None) for node in program.graph.nodes}
        run = deploy(program)
    for magnitude in (1, 100, 0.01, 0, 5, 1, 1, 1, 1):
        x = torch.randn(2, 5) * magnitude
        torch.testing.assert_close(run(x), model(x), rtol=0, atol=0)
