import pytest
import torch
from torch.export import Dim

from tests.support import Call, assert_same


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_softmax_and_running_sums_at_any_width(build, dtype):
    def along_rows(x):
        return x.softmax(-1), x.log_softmax(1), x.cumsum(-1)

    shape = {0: Dim("rows", min=2), 1: Dim("width", min=2)}
    run = build(Call(along_rows), torch.ones(2, 3, dtype=dtype), dynamic_shapes=((shape,),))
    assert run.manifest.kernels == {"softmax": 2, "running_sum": 1}
    for width in (2, 16, 37, 1000):
        x = torch.randint(-99, 99, (9, width)).div(8).to(dtype)  # their sums are exact
        x[0, 1], x[1, -1], x[2], x[3, 0], x[4] = torch.nan, torch.inf, -torch.inf, -torch.inf, x[4] * 2.0**90
        for actual, expected in zip(run(x), along_rows(x.double()), strict=True):
            torch.testing.assert_close(actual, expected.to(dtype), equal_nan=True)


def test_a_long_running_sum_does_not_drift(build):
    model, x = Call(lambda x: x.cumsum(-1)), torch.full((400_003,), 0.01)
    torch.testing.assert_close(build(model, x)(x), model(x), rtol=1e-6, atol=0)


def test_the_few_largest_keep_their_order(build):
    model = Call(lambda x: (x.topk(5).indices, x.long().topk(1, largest=False).indices, x.T.topk(3, 0).values))
    run = build(model, torch.ones(3, 9), dynamic_shapes=(({1: Dim("width", min=5)},),))
    for width in (5, 300):
        x = torch.stack([torch.randn(width).mul(3).round(), torch.arange(width), -torch.arange(width)])
        largest, least, values = run(x)
        assert largest.equal(x.argsort(dim=1, descending=True, stable=True)[:, :5])
        assert least.equal(x.argsort(dim=1, stable=True)[:, :1])
        assert values.equal(x.T.topk(3, 0).values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_batched_products(build, dtype):
    def products(left, right):
        return (left @ right / 4).relu(), left[..., :9] @ right[:, :9, :33]

    batch = Dim("batch", min=2)
    examples = torch.ones(2, 9, 70, dtype=dtype), torch.ones(2, 70, 70, dtype=dtype)
    run = build(Call(products), *examples, dynamic_shapes=(({0: batch, 1: Dim("rows", min=2)}, {0: batch}),))
    assert run.manifest.kernels == {"batched": 2}
    for batches, rows in ((2, 2), (3, 151)):
        assert_same(run, Call(products), *(torch.randint(-3, 4, (batches, each, 70)).to(dtype) for each in (rows, 70)))
