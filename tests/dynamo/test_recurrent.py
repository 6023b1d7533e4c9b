import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_same

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3, batch_first=True),
    "gru": lambda: nn.GRU(4, 6, bias=False),
    "rnn": lambda: nn.RNN(4, 6, 2, dropout=0.5),
}


@pytest.mark.parametrize("name", LAYERS)
def test_any_length_and_batch(deploy, name):
    model = LAYERS[name]().eval()
    run = deploy(model, torch.ones(2, 5, 4), dynamic_shapes=({0: Dim("first", min=1), 1: Dim("second", min=1)},))
    for shape in [(3, 7), (1, 1), (40, 2)]:
        assert_same(run, model, torch.randn(*shape, 4))


def test_a_given_state_and_no_batch(deploy):
    model, state = nn.LSTM(4, 6), (torch.randn(1, 6), torch.randn(1, 6))
    run = deploy(model, torch.ones(5, 4), state, dynamic_shapes=({0: Dim("length", min=2)}, (None, None)))
    assert_same(run, model, torch.randn(9, 4), state)
