"""The kernels and their calls, in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim
from torch.nn import functional

import turbine_te as tte
from benchmarks.cuda.trials import worst_error
from tests.cuda.cases import CASES, make
from tests.cuda.interpreter import Interpreted
from tests.support import RECIPES, Call
from turbine_te import aot
from turbine_te.ops.windows import read_window

_MOST_ROWS = 1700  # more would take long, and reach no other code
# Without FP8 instructions, codes are made and read by integer arithmetic.
_WITHOUT_FP8 = ("every code", "dynamic scales", "mixed operands", "transformer layer")


@pytest.mark.parametrize(
    ("name", "architecture"),
    [*((name, "sm_90") for name in CASES), *((name, "sm_80") for name in _WITHOUT_FP8), ("every code", "sm_89")],
)
@pytest.mark.sampled(one_in=2)
def test_cases_agree_with_eager(name, architecture):
    case = make(name)
    run = Interpreted(case.export().program, architecture)
    assert {kernel.name for kernel in run.kernels} == case.kernels
    for trial in case.trials():
        if (trial.rows or 0) <= _MOST_ROWS:
            assert trial.error(run, "cpu") <= trial.tolerance


def test_each_row_count_launches_one_kernel():
    layer = nn.Linear(16, 4200)
    exported = aot.export(layer, torch.ones(2, 16), dynamic_shapes=({0: Dim("rows", min=1)},))
    run, tiles = Interpreted(exported.program, "sm_90"), []
    for rows in (16, 17, 128, 129):
        run.launched.clear()
        x = torch.randn(rows, 16)
        torch.testing.assert_close(run(x)[0], layer(x))
        tiles += [kernel.tile.rows for kernel in run.launched]
    assert tiles == [16, 64, 64, 128]


@settings(max_examples=10)
@given(
    rows=st.integers(1, 90),
    depth=st.integers(1, 300),
    columns=st.integers(1, 140),
    recipe=st.sampled_from(["rowwise", "block", "mx", "weight only"]),
    architecture=st.sampled_from(["sm_80", "sm_89", "sm_90"]),
)
def test_products_of_any_size(rows, depth, columns, recipe, architecture):
    model, x = tte.quantize(nn.Linear(depth, columns), RECIPES[recipe]), torch.randn(rows, depth)
    torch.testing.assert_close(Interpreted(aot.export(model, x).program, architecture)(x)[0], model(x))


_VIEWS = {
    "sliced": lambda x: x[:, :, 3:, 8:],
    "from the end": lambda x: x[:, :, -5:],
    "stepped": lambda x: x[:, 1::2, ::3],
    "heads last": lambda x: x.transpose(1, 2),
    "depth first": lambda x: x.transpose(2, 3),
    "merged": lambda x: x.flatten(1, 2)[:, None],
    "merged after a slice": lambda x: x[:, :, 1:].flatten(1, 2)[:, None],
    "split": lambda x: x[:, -1].unflatten(-1, (2, -1)).transpose(1, 2),
    "repeated": lambda x: x[:, :1].expand(-1, 3, -1, -1),
}


@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(_VIEWS)), min_size=1, max_size=2, unique=True))
def test_attention_reads_through_any_view(names):
    def attend(x):
        for name in names:
            x = _VIEWS[name](x)
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = torch.randn(3, 4, 10, 24)
    exported = aot.export(Call(attend), x[:2], dynamic_shapes=(({0: Dim.DYNAMIC},),))
    assert worst_error(Interpreted(exported.program, "sm_90")(x), [attend(x)]) < 1e-5


def test_a_layer_needs_nothing_but_kernels():
    """No copy stands before or after attention, and a norm's result is never written."""
    layer = tte.quantize(
        tte.nn.TransformerLayer(128, 256, 2, fuse_qkv_params=True, qkv_weight_interleaved=False).eval()
    )
    run = Interpreted(aot.export(layer, torch.randn(20, 2, 128)).program, "sm_90")
    ops = {node.target.__name__ for node in run.function.graph.nodes if node.op == "call_function"}
    assert ops <= {"call_kernel", "getitem", "reshape.default", "view.dtype"}
    assert [kernel.stores_norm for kernel in run.kernels if getattr(kernel, "norm", None)] == [False, False]


def test_products_of_the_same_few_rows_share_a_launch():
    kernels = Interpreted(make("joint products").export().program, "sm_90").kernels
    assert [len(getattr(kernel, "parts", [kernel])) for kernel in kernels if kernel.name == "matmul"] == [3, 1, 1]


def test_only_kernels_at_odd_addresses_give_up_wide_accesses():
    def parts(self, x):
        outputs = [self.layer(x[start : start + 20 * 128].reshape(-1, 128)).flatten() for start in (4, 1, 8)]
        return torch.cat([x[:4], outputs[0]]), outputs[1], torch.cat([x[:3], outputs[2]])

    exported = aot.export(Call(parts, layer=nn.Linear(128, 8)), torch.randn(2600))
    assert [kernel.aligned for kernel in Interpreted(exported.program, "sm_90").kernels] == [True, False, False]


@pytest.mark.parametrize("passed_on", [lambda x: x[None], lambda x: x * 1, lambda x: x.repeat(1)])
def test_an_odd_address_survives_ops_that_change_nothing(passed_on):
    model = Call(lambda self, x: self.layer(passed_on(x[1:])), layer=nn.Linear(64, 8))
    assert [kernel.aligned for kernel in Interpreted(aot.export(model, torch.randn(65)).program, "sm_90").kernels] == [
        False
    ]


def _window(self, x, start):
    return self.layer(read_window(x, [start], [64]))


def _run_time_slice(self, x, start):
    torch._check((first := start.item()) >= 0)
    torch._check(first + 64 <= len(x))
    return self.layer(x[first : first + 64])


def _branches(self, x, start):
    return torch.cond(start > 0, self.layer, lambda x: x[:8].cos(), (x[1:65],))


@pytest.mark.parametrize(
    ("forward", "start", "aligned"),
    [
        (_window, 4, True),
        (_window, 3, False),
        (_run_time_slice, torch.tensor(4), False),
        (_branches, torch.tensor(1), False),
    ],
)
def test_an_odd_address_is_seen_in_windows_run_time_slices_and_branches(forward, start, aligned):
    program = aot.export(Call(forward, layer=nn.Linear(64, 8)), torch.randn(80), start).program
    assert [kernel.aligned for kernel in Interpreted(program, "sm_90").kernels] == [aligned]
