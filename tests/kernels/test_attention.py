import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attention

from tests.support import TARGETS, Call, relative_error
from turbine_te.ops.cache import attend_to_cache


def variants(query, key, value, mask):
    bias = torch.where(mask, query[:, :, :, :1], -torch.inf)
    options = [
        {},
        {"is_causal": True, "scale": 0.7},
        {"attn_mask": mask},
        {"attn_mask": mask[:, :, :1]},
        {"attn_mask": bias},
    ]
    options.append({"attn_mask": mask[0, 0]})
    return [attention(query, key, value, enable_gqa=True, **each) for each in options]


def inputs(batch, queries, keys, depth=20, value_depth=24):
    mask = torch.rand(batch, 1, queries, keys) > 0.4
    mask[0, 0, 0] = False  # a query that sees nothing
    mask[-1, 0, -1, :130] = False  # and one that sees nothing in the first block
    shapes = (batch, 4, queries, depth), (batch, 2, keys, depth), (batch, 2, keys, value_depth)
    return *(torch.randn(shape) * 2 for shape in shapes), mask


def assert_attention(run, query, key, value, mask):
    for actual, expected in zip(
        run(query, key, value, mask), variants(query.double(), key.double(), value.double(), mask), strict=True
    ):
        torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_lengths(build, target):
    batch, queries, keys = (Dim(name, min=1) for name in ("batch", "queries", "keys"))
    shapes = ({0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 2: queries, 3: keys})
    run = build(Call(variants), *inputs(2, 3, 4), dynamic_shapes=(shapes,), target=target)
    assert run.manifest.kernels["attention"] >= 6
    for sizes in [(1, 1, 1), (2, 1, 50), (1, 7, 1), (2, 32, 128), (3, 33, 129), (1, 300, 270)]:
        assert_attention(run, *inputs(*sizes))


@settings(max_examples=4)
@given(queries=st.integers(1, 70), keys=st.integers(1, 140), depth=st.integers(1, 70), value_depth=st.integers(1, 70))
def test_static_sizes(build, queries, keys, depth, value_depth):
    example = inputs(2, queries, keys, depth, value_depth)
    assert_attention(build(Call(variants), *example), *example)


@pytest.mark.parametrize(("depth", "has_kernel"), [(256, True), (257, False)])
def test_the_widest_heads(build, depth, has_kernel):
    query, key, value, mask = inputs(1, 5, 9, depth, depth)
    run = build(Call(variants), query, key, value, mask)
    assert ("attention" in run.manifest.kernels) == has_kernel
    assert_attention(run, query / 4, key / 4, value, mask)


def test_nan_reaches_only_the_queries_that_meet_it(build):
    query, key, value = torch.randn(3, 2, 6, 8)
    query[0, 2, 1] = torch.nan
    actual = build(Call(attention), query, key, value)(query, key, value)
    torch.testing.assert_close(actual, attention(query, key, value), equal_nan=True)
    assert actual.isnan().sum() == 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("depth", "window", "cap", "dtype"), [(20, 0, 0.0, torch.float32), (64, 37, 3.0, torch.bfloat16)]
)
def test_attention_to_a_cache(build, target, depth, window, cap, dtype):
    def attend(one, many, keys, values, position):
        at = position.item()
        torch._check(at >= 0)
        return [attend_to_cache(query, keys, values, at, 0.3, window, cap) for query in (one, many)]

    one, many, keys, values = (torch.randn(1, *size, depth).to(dtype) for size in ((1, 6), (40, 6), (300, 2), (300, 2)))
    run = build(Call(attend), one, many, keys, values, torch.tensor(0), target=target)
    assert run.manifest.kernels == {"decoding": 1, "attention": 1}
    for position in (0, 15, 16, 260):
        unfilled = [each.index_fill(1, torch.arange(position + 40, 300), torch.nan) for each in (keys, values)]
        for query, actual in zip((one, many), run(one, many, *unfilled, torch.tensor(position)), strict=True):
            q, k, v = (
                each.double().transpose(1, 2)
                for each in (query, keys.repeat_interleave(3, 2), values.repeat_interleave(3, 2))
            )
            scores = q @ k.mT * 0.3
            behind = torch.arange(query.shape[1])[:, None] + position - torch.arange(300)
            scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(
                (behind < 0) | (behind >= (window or 300)), -torch.inf
            )
            torch.testing.assert_close(actual, (scores.softmax(-1) @ v).transpose(1, 2).to(dtype))


def test_bfloat16_is_as_accurate_as_torch(build):
    def cases(query, key, value, mask):
        repeated = [each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (key, value)]
        return attention(query, *repeated, mask), attention(query, key, value, is_causal=True, enable_gqa=True)

    def example(*sizes):
        *tensors, mask = inputs(*sizes)
        return *(each.bfloat16() for each in tensors), mask

    queries, keys = Dim("queries"), Dim("keys")
    shapes = ({2: queries}, {2: keys}, {2: keys}, {2: queries, 3: keys})
    run = build(Call(cases), *example(2, 3, 4), dynamic_shapes=(shapes,))
    for sizes in [(2, 7, 3), (2, 33, 129), (2, 140, 270)]:
        *tensors, mask = given = example(*sizes)
        exact = cases(*(each.double() for each in tensors), mask)
        for actual, eager, expected in zip(run(*given), cases(*given), exact, strict=True):
            assert (actual - expected).abs().max() <= tensors[2].abs().max() * 2**-7
            assert relative_error(actual, expected) < 1.5 * relative_error(eager, expected)


def test_hidden_keys_at_the_end_matter_only_if_they_are_not_finite(build):
    query, key, value = torch.randn(3, 4, 2, 70, 8)
    mask = (torch.arange(70) < torch.tensor([70, 50, 9, 0])[:, None])[:, None, None] & torch.ones(70, 70).tril().bool()
    run = build(Call(attention), query, key, value, mask)
    torch.testing.assert_close(run(query, key, value, mask), attention(query, key, value, mask))
    key[1, 0, 60, 7], value[2, 1, 69, 3] = torch.nan, torch.inf
    actual = run(query, key, value, mask)
    assert actual[1, 0].isnan().all() and actual[2, 1, :, 3].isnan().all() and actual.isnan().sum() == 70 * 9
