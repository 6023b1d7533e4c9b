import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection

from tests.support import Call, assert_same, mlp
from turbine_te import TurbineError, aot

BATCH = Dim("batch", max=64)


class Pair(nn.Module):
    def forward(self, x, extra):
        return x.softmax(0) + extra["y"].mean(0)


def collection(x, y):
    shapes = ShapesCollection()
    shapes[x] = shapes[y] = {0: BATCH}
    return shapes


def additional(x, y):
    inputs = AdditionalInputs()
    for rows in (3, 5):
        inputs.add((torch.ones(rows, 4), {"y": torch.ones(rows, 4)}))
    return inputs


FORMS = {
    "dict": lambda x, y: {"x": {0: BATCH}, "extra": {"y": {0: BATCH}}},
    "tuple": lambda x, y: ((BATCH, None), {"y": [BATCH, Dim.STATIC]}),
    "auto": lambda x, y: ({0: Dim.AUTO}, {"y": {0: Dim.AUTO}}),
    "dynamic": lambda x, y: ({0: Dim.DYNAMIC}, {"y": {0: Dim.DYNAMIC}}),
    "collection": collection,
    "additional": additional,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_with_a_batch_of_one(deploy, form):
    x, y = torch.ones(1, 4), torch.ones(1, 4)
    run = deploy(Pair(), x, {"y": y}, dynamic_shapes=FORMS[form](x, y))
    for rows in (1, 2, 64):
        assert_same(run, Pair(), torch.randn(rows, 4), {"y": torch.randn(rows, 4)})


@pytest.fixture(scope="module")
def reshaper(deploy):
    def forward(x):
        batch, length, _ = x.shape
        flat = x.flip(1).reshape(batch * length, 6)
        return (
            flat.reshape(batch, length, 2, 3).sum((0, 1)) / length,
            x.flatten(1),
            length % 3,
            batch / length,
        )

    return forward, deploy(Call(forward), torch.ones(2, 3, 6), dynamic_shapes=(({0: BATCH, 1: Dim("length")},),))


@given(batch=st.integers(1, 9), length=st.integers(1, 9))
def test_reshapes_and_arithmetic_on_sizes(reshaper, batch, length):
    forward, run = reshaper
    assert_same(run, forward, torch.randn(batch, length, 6))


SIZE_ONE_TRAPS = {
    "branch": lambda x: x * 2 if x.shape[0] == 1 else x + 100,
    "both": lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x + 100,
    "one but not the other": lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 1 else x + 100,
    "constant": lambda x: x * torch.tensor([2.0 if x.shape[1] < 2 else 3.0]),
    "squeeze": lambda x: x.squeeze() + 1,
    "slice": lambda x: x[:2].sum(0),
    "max": lambda x: x / max(x.shape[0], 2),
    "structure": lambda x: (x + 1, None) if x.shape[0] == 1 else (x + 1, x * 2),
}


@pytest.mark.parametrize("name", SIZE_ONE_TRAPS)
def test_size_one_is_right(deploy, name):
    forward = SIZE_ONE_TRAPS[name]
    run = deploy(Call(forward), torch.ones(3, 4), dynamic_shapes=(({0: BATCH, 1: Dim("length")},),))
    for shape in [(1, 1), (1, 5), (5, 1), (2, 2), (6, 5)]:
        assert_same(run, forward, torch.randn(shape))


def test_a_model_that_treats_size_one_alike_is_compiled_once(deploy):
    run = deploy(mlp(), torch.ones(1, 1, 8), dynamic_shapes=({0: BATCH, 1: Dim("length")},))
    assert len(run.manifest.entry_points[0].variants) == 1
    assert run(torch.ones(0, 3, 8)).shape == (0, 3, 4)


def test_paths_for_different_sizes_share_state(deploy):
    def forward(self, x):
        if x.shape[0] > 1:
            self.total[0] += x.sum()
        return self.total.index_put((torch.tensor([1]),), x[0]) + self.total

    model = Call(forward, total=torch.zeros(2))
    run = deploy(model, torch.ones(3), dynamic_shapes=(({0: BATCH},),))
    for size in (3, 1, 1, 2, 1):
        assert_same(run, model, torch.randn(size))


@pytest.mark.parametrize(
    ("forward", "size"), [(lambda x: x[1] + 1, 1), (lambda x: x.sum() + 1 if x.shape[0] else x.new_zeros(()), 0)]
)
def test_a_small_size_that_cannot_be_served_is_refused_by_name(deploy, forward, size):
    run = deploy(Call(forward), torch.ones(3), dynamic_shapes=(({0: BATCH},),))
    with pytest.raises(TurbineError, match=rf"dimension 0 of 'inputs_0' \(batch\) is {size}"):
        run(torch.ones(size))


def test_an_exported_program_at_size_one(deploy):
    model = mlp()
    assert_same(
        deploy(torch.export.export(model, (torch.ones(3, 8),), dynamic_shapes=({0: BATCH},))), model, torch.ones(1, 8)
    )
    run = deploy(torch.export.export(Call(lambda x: x[:2] + 1), (torch.ones(3),), dynamic_shapes=(({0: BATCH},),)))
    with pytest.raises(TurbineError, match="dimension 0 of 'inputs_0' is 1"):
        run(torch.ones(1))


def test_sizes_out_of_range_or_unequal(deploy):
    rows = Dim("rows", min=3, max=8)
    run = deploy(Call(torch.add), torch.ones(4), torch.ones(4), dynamic_shapes=(({0: rows}, {0: rows}),))
    for sizes, message in [
        ((2, 2), r"dimension 0 of 'inputs_0' \(rows\) must be at least 3; got 'inputs_0' of shape \[2\]"),
        ((9, 9), "must be at most 8"),
        ((4, 5), "dimension 0 of 'inputs_1' must equal dimension 0 of 'inputs_0'"),
    ]:
        with pytest.raises(TurbineError, match=message):
            run(*map(torch.ones, sizes))
    assert_same(run, torch.add, torch.randn(8), torch.randn(8))


def test_derived_dimensions(deploy):
    def forward(x, y):
        return x.reshape(-1, 2).sum(1) + y[1:]

    half = Dim("half", min=1)
    run = deploy(Call(forward), torch.ones(2), torch.ones(2), dynamic_shapes=(({0: 2 * half}, {0: half + 1}),))
    for size in (1, 2, 7):
        assert_same(run, forward, torch.randn(2 * size), torch.randn(size + 1))
    for sizes in ((5, 3), (6, 3)):
        with pytest.raises(TurbineError, match="must equal"):
            run(*map(torch.ones, sizes))


@pytest.mark.parametrize("source", ["module", "program", "file"])
def test_what_tracing_assumed_is_checked(deploy, tmp_path, source):
    model = Call(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    example, shapes = torch.ones(6), (({0: Dim.AUTO},),)
    if source == "module":
        run = deploy(model, example, dynamic_shapes=shapes)
    else:
        program = torch.export.export(model, (example,), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / "model.pt2")
        run = deploy(program if source == "program" else torch.export.load(tmp_path / "model.pt2"))
    assert_same(run, model, torch.randn(9))
    with pytest.raises(TurbineError, match="traced only for sizes where"):
        run(torch.ones(7))


def test_an_automatic_axis_that_broadcasts_stays_fixed(deploy):
    auto = {0: Dim.AUTO, 1: Dim.AUTO}
    for rows in (2, 3):
        run = deploy(Call(torch.add), torch.ones(rows, 4), torch.ones(1, 4), dynamic_shapes=((auto, auto),))
        assert_same(run, torch.add, torch.randn(5, 7), torch.randn(1, 7))


def test_a_dynamic_integer(deploy):
    def forward(x, count):
        return x * count + torch.arange(count).sum()

    run = deploy(Call(forward), torch.ones(3), 4, dynamic_shapes=((None, Dim.DYNAMIC),))
    for count in (2, 9):
        assert_same(run, forward, torch.randn(3), count)


def test_an_integer_that_the_model_compares_with_one(deploy):
    def forward(x, count):
        return x * 2 if count == 1 else x + count

    run = deploy(Call(forward), torch.ones(3), 4, dynamic_shapes=((None, Dim.DYNAMIC),))
    assert_same(run, forward, torch.randn(3), 5)
    with pytest.raises(TurbineError, match="inputs_1"):
        run(torch.ones(3), 1)


def test_a_range_that_the_model_cannot_keep_is_an_error():
    with pytest.raises(TurbineError, match="batch"):
        aot.export(Call(lambda x: x + torch.ones(3)), torch.ones(3), dynamic_shapes=(({0: BATCH},),))
    with pytest.raises(TurbineError, match="dynamic_shapes does not fit"):
        aot.export(mlp(), torch.ones(3, 8), dynamic_shapes={"typo": {0: BATCH}})
