import pytest
import torch
from torch import linalg
from torch.export import Dim

from tests.support import Call
from turbine_te.errors import ExportError, InputError

BATCH = {0: Dim("batch", min=2)}


def test_a_dynamic_batch_of_matrices(deploy):
    def forward(a, b):
        return linalg.inv(a), linalg.solve(a, b), linalg.det(a), linalg.cholesky(a @ a.mT), *linalg.slogdet(a)

    run = deploy(Call(forward), torch.randn(2, 3, 3), torch.randn(2, 3, 2), dynamic_shapes=((BATCH, BATCH),))
    a, b = torch.randn(5, 3, 3) + 4 * torch.eye(3).flip(0), torch.randn(5, 3, 2)
    torch.testing.assert_close(run(a, b), forward(a, b), rtol=1e-5, atol=1e-5)
    with pytest.raises(InputError, match="singular"):
        run(torch.ones(2, 3, 3), b[:2])


def test_a_large_matrix_is_refused(deploy):
    with pytest.raises(ExportError, match="fixed size, of at most 32"):
        deploy(Call(linalg.inv), torch.eye(40))
