import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import Call, assert_same
from turbine_te import TurbineError, aot


def accumulate(self, x):
    self.total.add_(x)
    return self.total * 2


def overwrite(self, x):
    before = self.total.clone()
    self.total.copy_(x)
    return before


def reassign(self, x):
    old = self.total
    self.total = old + x
    return self.total + 1


def swap(self, x):
    kept = self.total.clone()
    self.total.copy_(self.other + x)
    self.other.copy_(kept)
    return self.total - self.other


def write_views(self, x):
    self.total[1:].mul_(2)
    self.total[0, -1] = x.sum()
    self.other.t()[0].add_(x[:, 1])
    return self.total + self.other


def shift(self, x):
    self.total[1:] = self.total[:-1].clone()
    self.total[0] = x[0]
    return self.total.sum(1)


def read_around_a_write(self, x):
    before = self.total @ x
    self.total[1] = x[0]
    return before, self.total @ x


def train_parameter(self, x):
    with torch.no_grad():
        self.weight.sub_(0.1 * x)
    return x @ self.weight


def toggle(self, x):
    self.flag.logical_not_()
    self.count += 1
    return torch.where(self.flag, x, -x) * self.count


def stateful(forward):
    parts = {"total": torch.randn(3, 3), "other": torch.zeros(3, 3), "weight": nn.Parameter(torch.randn(3, 3))}
    return Call(forward, flag=torch.tensor([True, False, True]), count=torch.tensor(0), **parts)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    "forward", [accumulate, overwrite, reassign, swap, write_views, shift, read_around_a_write, train_parameter, toggle]
)
def test_state_persists_as_in_eager_and_resets(deploy, forward, external):
    model = stateful(forward)
    run = deploy(model, torch.ones(3, 3), external_params=external)
    for _ in range(2):
        eager = copy.deepcopy(model)
        for _ in range(4):
            assert_same(run, eager, torch.randn(3, 3))
        run.reset()


@pytest.mark.parametrize("functional", [False, True])
def test_state_of_an_exported_program(deploy, functional):
    model = stateful(write_views)
    program = torch.export.export(copy.deepcopy(model), (torch.ones(3, 3),))
    run = deploy(program.run_decompositions() if functional else program)
    for _ in range(3):
        assert_same(run, model, torch.randn(3, 3))


def test_batch_norm_in_training_mode(deploy):
    model = nn.BatchNorm1d(3)
    wrapped = Call(lambda self, x: (self.norm(x), self.norm.running_var.clone()), norm=model)
    run = deploy(wrapped, torch.randn(5, 3))
    for _ in range(3):
        assert_same(run, wrapped, torch.randn(5, 3) * 3)


def test_returned_state_is_a_snapshot(deploy):
    def forward(self, x):
        self.total[0] = x
        return self.total, self.fixed

    run = deploy(Call(forward, total=torch.zeros(2, 40), fixed=torch.arange(40.0)), torch.ones(40))
    first, fixed = run(torch.ones(40))
    first[1], fixed[:] = 7, -1
    second, fixed = run(torch.full((40,), 2.0))
    assert (first[0, 0], second[0, 0], second[1, 0], fixed[5]) == (1, 2, 0, 5)


def test_a_buffer_under_two_names_is_one_state(deploy):
    shared = torch.zeros(2)
    model = Call(lambda self, x: (self.a.add_(x), self.b + 0)[1], a=shared, b=shared)
    run = deploy(model, torch.ones(2))
    assert [run(torch.ones(2))[0].item() for _ in range(3)] == [1, 2, 3]


def test_overlapping_buffers_are_refused():
    base = torch.zeros(4)
    model = Call(lambda self, x: (self.a.add_(x), self.b + 0)[1], a=base[:2], b=base[1:3])
    with pytest.raises(TurbineError, match="shares memory"):
        aot.export(model, torch.ones(2))


def mutate_input(x, y):
    before = x * 2
    x.copy_(x.flip(0) + y)
    x[0] = 5
    return before


def test_a_mutated_input_is_updated_for_the_caller(deploy):
    rows = {0: Dim("rows", min=1)}
    run = deploy(Call(mutate_input), torch.ones(4, 50), torch.ones(4, 50), dynamic_shapes=((rows, rows),))
    for count in (1, 4, 700):
        assert_same(run, mutate_input, torch.randn(count, 50), torch.randn(count, 50))
    for x in (torch.randn(50, 4).T, torch.randn(201)[1:].view(4, 50), torch.randn(4, 50).numpy()):
        expected, y = torch.as_tensor(x).clone(), torch.ones(4, 50)
        mutate_input(expected, y)
        run(x, y)
        np.testing.assert_allclose(x, expected)
    with pytest.raises(TurbineError, match="shares memory"):
        run(y, y)
    with pytest.raises(TurbineError, match="read-only"):
        run(np.broadcast_to(np.float32(0), (4, 50)), y)


def test_a_function_with_no_result(deploy):
    run = deploy(Call(lambda x: x.mul_(2) is None or None), torch.ones(3))
    x = torch.ones(3)
    assert run(x) is None
    assert x.tolist() == [2, 2, 2]


def check_index_after_writing(self, x, position):
    self.cache[0] = x
    self.count += 1
    x += 1
    return self.cache[position] * self.count, self.cache + 0


def write_at_an_index(self, x, position):
    self.count += 1
    self.cache.index_copy_(0, position, x[None])
    return self.cache * self.count


def check_what_was_written(self, x, position):
    self.cache[1] += x * position
    torch._assert_async(self.cache.sum() < 100, "the cache is too large")
    return self.cache + 0


def slice_at_a_value(self, x, position):
    self.cache[0] += x
    start = position.item()
    torch._check(start >= 0)
    torch._check(start <= 3)
    self.cache.narrow(0, start, 1).add_(x)
    return self.cache + 0


@pytest.mark.parametrize(
    "forward", [check_index_after_writing, write_at_an_index, check_what_was_written, slice_at_a_value]
)
def test_a_failed_call_changes_nothing(deploy, forward):
    model = Call(forward, cache=torch.zeros(4, 5), count=torch.zeros(()))
    run = deploy(model, torch.ones(5), torch.tensor([1]))
    for position in (3, 1, 2):
        assert_same(run, model, torch.rand(5), torch.tensor([position]))
        x = torch.ones(5)
        with pytest.raises(TurbineError, match=r"out of range|too large|check in the model failed"):
            run(x, torch.tensor([10**6]))
        assert x.tolist() == [1] * 5
    assert_same(run, model, torch.rand(5), torch.tensor([0]))


ROWS = torch.tensor([1, 3])
OUT_OF_PLACE_WRITES = [
    lambda x: x.index_put((ROWS, ROWS), torch.tensor(7.0)),
    lambda x: x.reshape(-1).index_add(0, ROWS, torch.ones(2)),
    lambda x: x[1:].index_put((ROWS - 1,), x.new_ones(()), accumulate=True),
    lambda x: x.slice_scatter(x.new_ones(4, 1, 20), 1, 2, 3),
    lambda x: x.select_scatter(x.new_ones(4, 20), 0, 1),
    lambda x: x.scatter_add(0, ROWS.reshape(2, 1, 1), x.new_ones(2, 1, 1)),
    lambda x: x.sort(-1).values,
    lambda x: x.cumsum(0),
]


@pytest.mark.parametrize("external", [False, True])
def test_an_out_of_place_write_leaves_inputs_and_weights_alone(deploy, external):
    def forward(self, *inputs):
        *inputs, gain = inputs
        return [
            write(each) * gain
            for write, *sources in zip(OUT_OF_PLACE_WRITES, inputs, self.weights, strict=True)
            for each in sources
        ]

    def tensors():
        return [torch.randn(4, 4, 20) for _ in OUT_OF_PLACE_WRITES]

    model = Call(forward, weights=nn.ParameterList(tensors()))
    run = deploy(model, *tensors(), torch.ones(()), external_params=external)
    for _ in range(2):
        assert_same(run, model, *tensors(), torch.randn(()))


@pytest.mark.parametrize("external", [False, True])
def test_a_write_at_a_given_index_leaves_the_weight_alone(deploy, external):
    model = Call(lambda self, i, x: self.table.index_put((i, i), x, accumulate=True), table=torch.randn(4, 4, 20))
    run = deploy(model, ROWS, torch.ones(20), external_params=external)
    for _ in range(3):
        assert_same(run, model, torch.randperm(4)[:2], torch.randn(20))


def test_equal_tensors_that_are_written_stay_apart(deploy):
    def forward(x):
        parts = [x.new_zeros(3, x.shape[0]) for _ in range(3)]
        for row, part in enumerate(parts):
            part[row] = x * (row + 1)
        return parts, sum(parts)

    run = deploy(Call(forward), torch.ones(4), dynamic_shapes=(({0: torch.export.Dim("n")},),))
    assert_same(run, forward, torch.randn(5))


def test_a_copy_of_an_input_does_not_show_a_later_write(deploy):
    def forward(x):
        before = x.clone()
        x.add_(1)
        return before, before * 1

    assert_same(deploy(Call(forward), torch.ones(4)), forward, torch.randn(4))


def test_two_buffers_that_end_with_one_value(deploy):
    def forward(self, x):
        self.a.add_(x)
        difference = self.a - self.b
        self.b.copy_(self.a)
        self.a[0] = 7
        return difference

    model = Call(forward, a=torch.zeros(4), b=torch.zeros(4))
    run = deploy(model, torch.ones(4))
    for _ in range(3):
        assert_same(run, model, torch.randn(4))


@pytest.mark.parametrize(
    "view", [lambda a: a[1:], lambda a: a.to(torch.float32), torch.nn.Dropout().eval(), torch.clone]
)
def test_a_view_from_before_a_store_shows_it_and_a_copy_does_not(deploy, view):
    def forward(self, x):
        earlier = view(self.a)
        self.a.copy_(x).copy_(self.a * 2)
        return earlier + 0, self.a + 0

    model = Call(forward, a=torch.zeros(4))
    run = deploy(model, torch.ones(4))
    for _ in range(2):
        assert_same(run, model, torch.randn(4))
