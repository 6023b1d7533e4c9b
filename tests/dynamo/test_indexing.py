import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te import TurbineError

INDEXINGS = {
    "rows": lambda x, i: x[i],
    "middle": lambda x, i: x[:, i],
    "adjacent": lambda x, i: x[:, i[:, None], i],
    "apart": lambda x, i: x[i, :, i],
    "index_select": lambda x, i: x.index_select(-1, i),
    "gather": lambda x, i: x.gather(1, i.expand(4, 2, -1)[:, :, :4]),
    "scatter_add": lambda x, i: x[0, 0].scatter_add(0, i, i.float()),
    "index_put": lambda x, i: x.index_put((i, i), torch.tensor(7.0)),
    "index_add": lambda x, i: x.index_add(1, i, x[:, i]),
    "embedding": lambda x, i: nn.functional.embedding(i, x[0]),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_indices_are_right_or_refused(deploy, name):
    forward, x = INDEXINGS[name], torch.randn(4, 4, 4)
    run = deploy(Call(forward), x, torch.tensor([0, 1, 2]), dynamic_shapes=((None, {0: Dim("count", min=1, max=4)}),))
    for indices in ([3], [2, 0, 2, 1]):
        assert_same(run, forward, x, torch.tensor(indices))
    for index in (4, -5, 2**40):
        with pytest.raises(TurbineError, match="index from 'inputs_1' is out of range"):
            run(x, torch.tensor([0, index]))
    try:
        forward(x, torch.tensor([-1]))
    except (IndexError, RuntimeError):
        with pytest.raises(TurbineError, match="out of range"):
            run(x, torch.tensor([-1]))
    else:
        assert_same(run, forward, x, torch.tensor([-1]))


def test_a_token_past_the_vocabulary_names_the_table(deploy):
    run = deploy(nn.Sequential(nn.Embedding(10, 3)), torch.tensor([1]))
    with pytest.raises(TurbineError, match=r"from 'input' is out of range for '0.weight', whose size there is 10"):
        run(torch.tensor([10]))


def test_assigning_through_a_mask(deploy):
    def forward(x):
        y = x.clone()
        y[x > 0] = 3
        y[:, x[0, :, 0] < 0] = -1
        return y

    assert_same(deploy(Call(forward), torch.ones(3, 4, 2)), forward, torch.randn(3, 4, 2))
