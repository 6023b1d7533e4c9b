import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim

import turbine_te as tte
from tests.support import Call, assert_same, mlp
from turbine_te import aot
from turbine_te.errors import InputError

ROWS = (({0: Dim("rows", min=1)},),)


def two_layers(width=8):
    return Call(
        lambda self, x: torch.cond(x.sum() > 0, self.a, self.b, (x,)), a=nn.Linear(width, 4), b=nn.Linear(width, 4)
    )


@pytest.mark.parametrize("external", [False, True])
def test_cond_with_two_linear_layers(deploy, external):
    model = two_layers()
    run = deploy(model, torch.ones(2, 8), dynamic_shapes=ROWS, external_params=external)
    assert len(run.manifest.entry_points[0].variants) == 1
    for rows, sign in ((3, 1), (1, -1), (5, -1)):
        assert_same(run, model, sign * torch.rand(rows, 8))


def test_fp8_layers_in_branches_get_the_tuned_kernels(build, build_onnx):
    model, x = tte.quantize(two_layers(64)), torch.rand(3, 64)
    runs = build(model, x), build_onnx(model, x)
    assert runs[0].manifest.kernels["matmul"] == 2
    for run in runs:
        for sign in (1, -1):
            assert_same(run, model, sign * x)


def nested(x):
    def inner(x):
        return torch.cond(x[0, 0] > 0, lambda y: (y.sin(), y.sum(0)), lambda y: (y * 2, y[0].clone()), (x,))

    return torch.cond(x.shape[0] > 3, inner, lambda y: (y + 100, y.amax(0)), (x,))


def halving(x):
    return torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (x.clone(),))


def counting(x):
    return torch.while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * 0.5 + x * i), (0, x.clone()))


def loops_in_loops(x):
    def step(count, y):
        return count + 1, torch.cond(count % 2 == 0, lambda z: halving(z)[0] * 3, lambda z: z + x, (y,))

    return torch.while_loop(lambda count, y: count < 4, step, (torch.zeros((), dtype=torch.int64), x.clone()))


PROGRAMS = {
    "nested": nested,
    "other shapes": lambda x: torch.cond(x.sum() > 0, lambda y: y[:, :2] * 2, lambda y: y + 1, (x,)).cumsum(1),
    "integers": lambda x: x * torch.cond(x.sum() > 0, lambda: 3, lambda: 5, ()),
    "constants and inputs": lambda x: torch.cond(
        x.sum() > 0, lambda: (x.clone(), torch.ones(4)), lambda: (torch.zeros_like(x), x[0].clone()), ()
    ),
    "a data-dependent size": lambda x: torch.cond(
        x.sum() > 0, lambda: (x > 0.5).nonzero().sum(), lambda: x.argmax(), ()
    ),
    "in place": lambda x: torch.cond(x.sum() > 0, lambda y: y.clone().relu_(), lambda y: y.neg().add_(1), (x,)),
    "one carried value": halving,
    "a counter and a captured tensor": counting,
    "no iteration": lambda x: halving(x * 0),
    "loops in loops": loops_in_loops,
    "scan": lambda x: scan(lambda total, row: (total + row, (total * row, row.sum())), torch.zeros(4), x, reverse=True),
    "scan of columns": lambda x: scan(lambda last, column: (column * 1, last - column), x[:, 0] * 0, x, dim=1),
    "a map of scans": lambda x: map_rows(
        lambda row: scan(lambda sum, one: (sum + one, sum * 2), row[0] * 0, row)[1], x
    ),
    "map": lambda x: map_rows(lambda row, other: row * other.sum(0), x, x + 1),
}


@pytest.mark.filterwarnings("ignore:Pred is a Python constant")
@pytest.mark.parametrize("name", PROGRAMS)
def test_control_flow_matches_eager(deploy, name):
    model = Call(PROGRAMS[name])
    run = deploy(model, torch.ones(5, 4), dynamic_shapes=ROWS)
    for rows, sign in ((6, 1), (1, 1), (2, -1), (4, -1)):
        assert_same(run, model, sign * torch.rand(rows, 4))


def test_a_recurrent_scan_with_weights_in_bfloat16(deploy):
    def forward(self, x):
        return scan(lambda state, row: (new := self.layers(state + row), new.clone()), torch.zeros_like(x[0]), x)

    model = Call(forward, layers=mlp(8, 16, 8)).bfloat16()
    x = torch.randn(7, 8).bfloat16()
    torch.testing.assert_close(deploy(model, x)(x), model(x), atol=0.02, rtol=0.02)


def looked_up(self, ids):
    return torch.cond(ids.sum() > 0, lambda: self.table[ids].sum(), lambda: self.total.sum() - 1, ())


def chased(self, ids):
    """Follows links to the end, which the stand-in for a bad index never reaches."""
    _, last = torch.while_loop(lambda at, _: at.sum() != 3, lambda at, _: (self.links[at], at * 1), (ids * 1, ids * 0))
    return last.sum()


def mapped(self, ids):
    return map_rows(lambda each: self.table[each.reshape(1)], ids).sum()


def sliced(self, ids):
    def read():
        n = ids.sum().item()
        torch._check(n >= 0)
        torch._check(n < 4)
        return self.table[:n].sum()

    return torch.cond(ids.sum() > 0, read, lambda: self.table.sum(), ())


@pytest.mark.parametrize("body", [looked_up, chased, mapped, sliced])
def test_a_check_inside_fails_the_call_and_leaves_state(deploy, body):
    def forward(self, ids):
        self.total += 1
        return body(self, ids) + self.total

    model = Call(forward, table=torch.randn(4), links=torch.tensor([0, 2, 3, 3]), total=torch.zeros(2))
    run = deploy(model, torch.tensor([1]))
    assert_same(run, model, torch.tensor([1]))
    with pytest.raises(InputError):
        run(torch.tensor([9]))
    assert_same(run, model, torch.tensor([2]))
    if body is looked_up:  # the branch that is not taken checks nothing
        assert_same(run, model, torch.tensor([-9]))


def test_control_flow_in_programs_and_procedures(deploy):
    model = two_layers()

    class Branching(aot.CompiledModule):
        program = torch.export.export(model, (torch.ones(2, 8),), dynamic_shapes=ROWS)
        state = aot.export_global(torch.ones(4), mutable=True)

        def run(self, x=aot.AbstractTensor(None, 8), flag=aot.AbstractBool):
            y = (self.program(x) + model(-x)).sum(0)
            self.state = torch.cond(flag.tensor, torch.add, torch.mul, (self.state, y))
            return self.state

    run, state = deploy(Branching), torch.ones(4)
    for rows, flag in ((1, True), (3, False), (2, True)):
        assert_same(run.program, model, x := torch.randn(rows, 8))
        state = (torch.add if flag else torch.mul)(state, (model(x) + model(-x)).sum(0))
        torch.testing.assert_close(run.run(x, flag), state)
