import pytest
import torch
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.support import TARGETS, Call


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms(build, target, dtype):
    norms = nn.ModuleList(
        [
            nn.LayerNorm(75),
            nn.LayerNorm([3, 75], bias=False),
            nn.LayerNorm(75, elementwise_affine=False),
            nn.RMSNorm(75),
        ]
    )
    for parameter in norms.parameters():
        parameter.normal_()
    model = Call(lambda self, x: [norm(x) for norm in self.norms], norms=norms).to(dtype)
    run = build(model, torch.ones(2, 3, 75, dtype=dtype), dynamic_shapes=(({0: Dim("rows")},),), target=target)
    assert run.manifest.kernels == {"rows": 4}
    for x in (
        torch.randn(1, 3, 75),
        torch.randn(200, 3, 75) * 50 + 20,
        torch.zeros(2, 3, 75),
        torch.randn(2, 3, 75) * 1e-3,
    ):
        torch.testing.assert_close(run(x.to(dtype)), model(x.to(dtype)))


def test_a_norm_and_its_quantization_share_a_kernel(build):
    layer = tte.quantize(nn.Linear(48, 10))
    model = Call(lambda self, x: (self.norm(x), self.layer(self.norm(x))), norm=nn.LayerNorm(48), layer=layer)
    x = torch.randn(2, 100, 48)
    run = build(model, x)
    assert run.manifest.kernels == {"rows": 1, "matmul": 1}
    normalized, result = run(x)
    torch.testing.assert_close(normalized, model.norm(x))
    torch.testing.assert_close(result, layer(normalized))
