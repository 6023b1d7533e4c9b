"""Sizes that depend on the values of tensors, which may be 0 or 1 from call to call."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te.errors import InputError

ROWS = {0: Dim("rows", min=2)}
NONE, ONE = -torch.ones(4, 3), torch.tensor([[-1.0, -2, -3], [4, -5, -6]])


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def selections(x):
    mask = x > 0
    rows, (first, second) = x[mask[:, 0]], mask.nonzero(as_tuple=True)
    return x[mask], rows, x[:, mask[0]], x.masked_select(mask[0]), x.nonzero(), x[first, second], x[mask[:, 0], 1]


def computations(self, x):
    rows = x[x[:, 0] > 0]
    hidden = self.linear(rows).softmax(-1)
    return hidden, torch.cat([rows, x]).sum(0), rows.mean(), rows.shape[0], x[x > 0].cumsum(0), x[x > 0].sort()[0]


def assignments(x):
    mask = x > 0
    grown = assigned(x, mask, x[mask] * 2), assigned(x, mask[:, 0], x[mask[:, 0]].flip(1))
    return *grown, assigned(x, (mask[:, 0], 1), x[mask[:, 0], 2]), x.masked_scatter(mask, x.flip(0))


def counts(x):
    whole = (x * 2).long().clamp(min=0)
    return (
        whole.unique(return_inverse=True, return_counts=True),
        whole.unique(dim=0, return_inverse=True),
        whole.unique_consecutive(return_counts=True),
        x.repeat_interleave(whole[:, 0], 0),
        whole.flatten().bincount(),
    )


@pytest.mark.parametrize("forward", [selections, computations, assignments, counts])
def test_any_number_of_selected_elements(deploy, forward):
    model = Call(forward, linear=nn.Linear(3, 5)) if forward is computations else Call(forward)
    run = deploy(model, torch.randn(5, 3), dynamic_shapes=((ROWS,),))
    for x in (torch.randn(9, 3), NONE, ONE, torch.ones(2, 3), torch.randn(700, 3)):
        assert_same(run, model, x)


def test_masked_assignment_of_integers_to_an_input(deploy):
    def forward(a, b):
        a[b > 4] = b[b > 4]
        return a

    run = deploy(Call(forward), torch.zeros(3, 4, dtype=torch.int64), torch.arange(12).view(3, 4))
    for limit in (10, 5, 2**62):
        assert_same(run, forward, torch.randint(100, (3, 4)), torch.randint(limit, (3, 4)))


def test_values_that_do_not_fit_a_mask_change_nothing(deploy):
    def forward(self, mask, values):
        self.table[mask] = values
        return self.table.clone()

    model, values = Call(forward, table=torch.zeros(4)), torch.tensor([1.0, 2.0])
    run = deploy(model, torch.tensor([True, False, True, False]), values)
    with pytest.raises(InputError, match="not as many as it selects"):
        run(torch.tensor([True, True, True, False]), values + 5)
    assert_same(run, model, torch.tensor([False, True, False, True]), values)


@pytest.mark.parametrize(
    "select",
    [lambda x: x[x > 0], lambda x: x.unique(), lambda x: x.nonzero()[:, 0], lambda x: x[: x[-1].long().item()]],
    ids=["mask", "unique", "nonzero", "slice"],
)
def test_a_size_that_the_model_assumes_is_checked(deploy, select):
    def forward(x, y):
        return select(x) + y

    run = deploy(Call(forward), torch.tensor([0.0, 1, 2, 0]), torch.ones(3))
    fitting = next(x for x in torch.tensor([[1.0, 0, 2, 3], [1, 1, 2, 3]]) if len(select(x)) == 3)
    assert_same(run, forward, fitting, torch.randn(3))
    for x in (torch.tensor([1.0, 2, 3, 4]), torch.tensor([0.0, 0, 1, 1])):
        with pytest.raises(InputError):
            run(x, torch.ones(3))


def test_a_value_as_a_size(deploy):
    def forward(x, at):
        n = at.item()
        torch._check(n >= 0)
        return x[:n], x[n:].sum(0), torch.arange(n), x.new_ones(n, 2), x.topk(torch.sym_min(n, 3))[0]

    run = deploy(Call(forward), torch.randn(5, 3), torch.tensor(2))
    for n in (0, 1, 3, 9):
        assert_same(run, forward, torch.randn(5, 3), torch.tensor(n))


def test_a_value_that_the_model_assumes_is_checked(deploy):
    def forward(x, at):
        n = at.item()
        torch._check(n == x.shape[0])
        return torch.arange(n) + x

    run = deploy(Call(forward), torch.ones(3), torch.tensor(3), dynamic_shapes=((ROWS, None),))
    assert_same(run, forward, torch.randn(5), torch.tensor(5))
    with pytest.raises(InputError, match="known only at run time must be"):
        run(torch.ones(5), torch.tensor(4))


@pytest.mark.parametrize("selects", [False, True])
def test_choosing_among_too_few_elements(deploy, selects):
    def forward(*inputs):
        a, b, c, d = (x[x > 0] if selects else x for x in inputs)
        return a.max(), b.topk(2)[0], c.mode()[0], d.median()

    full, shapes = [torch.rand(4) + 1 for _ in range(4)], (({0: Dim.DYNAMIC(min=0)},) * 4,)
    run = deploy(Call(forward), *full, dynamic_shapes=None if selects else shapes)

    def shortened(place, count):
        short = assigned(full[place], slice(count, None), -1) if selects else full[place][:count]
        return [*full[:place], short, *full[place + 1 :]]

    assert_same(run, forward, *shortened(3, 0))
    for place, count in enumerate((0, 1, 0)):
        with pytest.raises(InputError):
            run(*shortened(place, count))
