import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_same
from turbine_te import aot
from turbine_te.aot import IREE, AbstractIndex, AbstractTensor, CompiledModule, dynamic_dim, jittable
from turbine_te.errors import InputError

ROWS = AbstractTensor(None, 3)


class Pair(nn.Module):
    def forward(self, x, others):
        return x.sum(0) + others["y"].sum(0)


def pair(rows, other_rows):
    return torch.randn(rows, 3), {"y": torch.randn(other_rows, 3)}


def check_sizes(run, accepted, refused):
    for sizes in accepted:
        assert_same(run, Pair(), *pair(*sizes))
    for sizes in refused:
        with pytest.raises(InputError):
            run(*pair(*sizes))


CASES = {
    "bare": (lambda x, y: [x, y], [(1, 1), (300, 2)], []),
    "strict": (lambda x, y: [x < 6, y > 1], [(5, 2), (1, 90)], [(6, 2), (5, 1)]),
    "loose": (lambda x, y: [x <= 4, 3 <= x, y >= 4], [(3, 4), (4, 9)], [(5, 4), (2, 4), (3, 3)]),  # noqa: SIM300
    "equal": (lambda x, y: [x == y, y < 9], [(1, 1), (8, 8)], [(2, 3), (1, 2), (9, 9)]),
    "pinned": (lambda x, y: [x == 4, y], [(4, 1), (4, 7)], [(3, 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_bounds_on_example_inputs(deploy, case):
    constrain, accepted, refused = CASES[case]
    x, others = pair(4, 4)
    with pytest.warns(DeprecationWarning):
        run = deploy(Pair(), x, others, constraints=constrain(dynamic_dim(x, 0), dynamic_dim(others["y"], 0)))
    check_sizes(run, accepted, refused)


@pytest.mark.parametrize("case", CASES)
def test_bounds_in_a_procedure(deploy, case):
    constrain, accepted, refused = CASES[case]

    class Bounded(CompiledModule):
        def run(self, x=ROWS, others={"y": ROWS}):  # noqa: B006
            first, *rest = constrain(x.dynamic_dim(0), others["y"].dynamic_dim(0))
            return jittable(Pair(), constraints=[first])(x, others=others, constraints=rest)

    with pytest.warns(DeprecationWarning):
        check_sizes(deploy(Bounded), accepted, refused)


def test_bounds_far_from_each_other(deploy):
    class Bounded(CompiledModule):
        def run(self, x=ROWS, others={"y": ROWS}):  # noqa: B006
            shapes = {"arg0_1": {0: Dim("few", max=3)}, "others": {"y": {0: Dim("many", min=1000)}}}
            return jittable(Pair().forward, dynamic_shapes=shapes)(x, others)

    check_sizes(deploy(Bounded), [(1, 1000), (3, 2000)], [(4, 1000), (3, 999)])


def test_a_call_s_dynamic_shapes_win_and_may_be_derived(deploy):
    rows = Dim("rows", max=20)

    class Bounded(CompiledModule):
        def run(self, x=ROWS, others={"y": ROWS}):  # noqa: B006
            function = jittable(Pair().forward, dynamic_shapes={"x": {0: Dim("narrow", max=2)}})
            return function(x, others, dynamic_shapes={"x": {0: rows}, "others": {"y": {0: 2 * rows + 1}}})

    check_sizes(deploy(Bounded), [(1, 3), (20, 41)], [(4, 8), (21, 43)])


def test_bounds_on_a_run_time_length(deploy):
    class Sliced(CompiledModule):
        def run(self, x=AbstractTensor(9, 3), n=AbstractIndex):
            part = IREE.tensor_slice(x, (0, n), (0, 3))
            return jittable(torch.sum)(part, 0, constraints=[part.dynamic_dim(0) > 0, part.dynamic_dim(0) < 5])

    with pytest.warns(DeprecationWarning):
        run = deploy(Sliced)
    for n in (1, 4):
        assert_same(run, lambda x, n: x[:n].sum(0), torch.randn(9, 3), n)
    for n, message in ((0, "at least 1"), (5, "at most 4")):
        with pytest.raises(InputError, match=message):
            run(torch.ones(9, 3), n)


def test_one_warning_points_at_the_line_and_shows_the_equivalent():
    x, others = pair(4, 4)
    bounds = [dynamic_dim(x, 0) < 9, dynamic_dim(x, 0) == dynamic_dim(others["y"], 0)]

    class Looping(CompiledModule):
        def run(self, x=ROWS):
            for _ in range(3):
                x = jittable(lambda x: x + 1)(x, constraints=[x.dynamic_dim(0) < 9])
            return x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        aot.export(Pair(), x, others, constraints=bounds)
        aot.export(Looping)
    lines = [inspect.getsourcelines(inspect.getmodule(Pair))[0][each.lineno - 1] for each in caught]
    assert [(each.category, each.filename) for each in caught] == [(DeprecationWarning, __file__)] * 2
    assert "constraints=bounds" in lines[0] and "x + 1" in lines[1]
    shown = eval(str(caught[0].message).partition("dynamic_shapes=")[2], {"Dim": Dim})
    (variant, *_) = aot.export(Pair(), x, others, dynamic_shapes=shown).program.functions
    assert [(each.lower, each.upper) for each in variant.sizes.dimensions.values()] == [(0, 8)]


def test_no_warning_without_the_keyword():
    class Dynamic(CompiledModule):
        def run(self, x=ROWS):
            return jittable(torch.relu)(x)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert aot.export(Dynamic).program.entry_points


X = torch.ones(4, 3)


def procedure(body):
    return lambda: aot.export(CompiledModule.create_from_dict("M", {"run": lambda self, x=ROWS: body(x)}))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aot.export(nn.ReLU(), X, constraints=[], dynamic_shapes=({0: Dim.AUTO},)), "both"),
        (lambda: jittable(torch.relu, constraints=[], dynamic_shapes={"arg0_1": None}), "both"),
        (procedure(lambda x: jittable(torch.relu, dynamic_shapes={"arg0_1": None})(x, constraints=[])), "both"),
        (lambda: aot.export(nn.ReLU(), X, constraints=[dynamic_dim(X.clone(), 0)]), "not an argument"),
        (lambda: aot.export(nn.ReLU(), X, constraints=[dynamic_dim(X, 0) < 3, dynamic_dim(X, 0) > 5]), "no size"),
        (lambda: aot.export(nn.ReLU(), X, constraints=[5]), "list of what dynamic_dim gives"),
        (lambda: 2 <= dynamic_dim(X, 0) <= 9, "two constraints"),
        (lambda: dynamic_dim(X, 0) < dynamic_dim(X, 1), "=="),
        (lambda: dynamic_dim(X, 2), "no dimension 2"),
        (procedure(lambda x: x.dynamic_dim(1)), "not dynamic"),
        (procedure(lambda x: jittable(torch.relu)(x, dynamic_shapes={"y": None})), "no argument"),
        (lambda: jittable(torch.relu, passes=["other"]), "unknown pass"),
    ],
)
def test_bad_constraints(call, message):
    with pytest.raises(TypeError, match=message):
        call()
