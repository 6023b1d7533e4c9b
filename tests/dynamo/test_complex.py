"""Complex tensors between real inputs and real results."""

import pytest
import torch
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te.errors import ExportError


def test_a_rotary_embedding_with_a_stored_table(deploy):
    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2)

    model = Call(forward, turns=torch.polar(torch.ones(16, 4), torch.randn(16, 4)))
    run = deploy(model, torch.randn(2, 3, 8), dynamic_shapes=(({1: Dim("length", min=2, max=15)},),))
    assert_same(run, model, torch.randn(2, 11, 8))


def test_complex_arithmetic(deploy):
    def forward(x, y):
        z = torch.complex(x, y)
        w = torch.polar(x.abs(), y).mT * 0.5 + (1j * x).exp() - 2
        return (z * w.conj()).real, (z @ w).imag, torch.cat([z, x]).sum(0).abs(), (-w).angle(), x.cfloat().real

    inputs = torch.randn(2, 3, 3)
    assert_same(deploy(Call(forward), *inputs.clone()), forward, *inputs)


@pytest.mark.parametrize("forward", [torch.Tensor.cfloat, lambda x: torch.complex(x, x).sqrt().real])
def test_complex_results_and_other_functions_are_refused(deploy, forward):
    with pytest.raises(ExportError, match="cannot be compiled"):
        deploy(Call(forward), torch.ones(3))
