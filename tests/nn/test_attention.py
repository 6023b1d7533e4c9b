import itertools
import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3 import modeling_qwen3

from tests.support import Call, randomized
from turbine_te import TurbineError, nn
from turbine_te.nn.masks import MASK_TYPES

HEADS, GROUPS, DEPTH = 4, 2, 6


def reference(query, key, value, sees, bias=lambda *_: 0, sink=None):
    """One query at a time, batch first."""
    result = torch.zeros(*query.shape[:3], value.shape[-1])
    for b, i, h in itertools.product(*map(range, query.shape[:3])):
        weights = torch.zeros(key.shape[1])
        for j in range(key.shape[1]):
            if sees(b, i, j):
                weights[j] = (query[b, i, h] @ key[b, j, h // 2] / math.sqrt(DEPTH) + bias(b, h, i, j)).exp()
        if weights.any():
            result[b, i, h] = weights @ value[b, :, h // 2] / (weights.sum() + (0 if sink is None else sink[h].exp()))
    return result.flatten(2)


def inputs(queries, keys):
    return torch.randn(2, queries, HEADS, DEPTH), torch.randn(2, keys, GROUPS, DEPTH), torch.randn(2, keys, GROUPS, 5)


def attention(**options):
    return nn.DotProductAttention(HEADS, (DEPTH, 5), GROUPS, **{"qkv_format": "bshd", **options})


def case(mask_type, window, queries, keys):
    lengths = [(queries, keys), (max(1, queries - 1), max(1, keys - 2)) if "padding" in mask_type else (queries, keys)]
    hidden = torch.rand(2, 1, queries, keys) > 0.6

    def sees(b, i, j):
        own = i if mask_type in ("causal", "padding_causal") else i + lengths[b][1] - lengths[b][0]
        left, right = (math.inf if side == -1 else side for side in window or (-1, -1))
        in_window = own - left <= j <= own + (0 if "causal" in mask_type else right)
        return (
            in_window
            and i < lengths[b][0]
            and j < lengths[b][1]
            and not (mask_type == "arbitrary" and hidden[b, 0, i, j])
        )

    counts = torch.tensor(lengths).T
    padding = tuple(
        (torch.arange(size) >= count[:, None])[:, None, None]
        for size, count in zip((queries, keys), counts, strict=True)
    )
    return sees, padding if "padding" in mask_type else hidden if mask_type == "arbitrary" else None, counts


@settings(max_examples=120)
@given(
    mask_type=st.sampled_from(MASK_TYPES),
    window=st.none() | st.tuples(st.integers(-1, 3), st.integers(-1, 2)),
    queries=st.integers(1, 5),
    keys=st.integers(1, 6),
)
def test_masks_and_windows_in_each_layout(mask_type, window, queries, keys):
    sees, mask, counts = case(mask_type, window, queries, keys)
    tensors, layer = inputs(queries, keys), attention(attn_mask_type=mask_type, window_size=window)
    expected = reference(*tensors, sees)
    torch.testing.assert_close(layer(*tensors, mask), expected)
    torch.testing.assert_close(layer(*(x.transpose(0, 1) for x in tensors), mask, "sbhd"), expected.transpose(0, 1))
    if "padding" in mask_type:
        boundaries = torch.nn.functional.pad(counts.cumsum(1), (1, 0)).int()
        torch.testing.assert_close(layer(*tensors, None, "bshd", *boundaries), expected)
        packed = [x[~padding[:, 0, 0]] for x, padding in zip(tensors, (mask[0], mask[1], mask[1]), strict=True)]
        torch.testing.assert_close(layer(*packed, None, "thd", *boundaries), expected[~mask[0][:, 0, 0]])


@pytest.mark.parametrize("mask_type", MASK_TYPES)
def test_masks_compile_to_the_kernel(deploy, mask_type):
    sees, mask, _ = case(mask_type, (2, 1), 4, 6)
    tensors = inputs(4, 6)
    run = deploy(attention(attn_mask_type=mask_type, window_size=(2, 1)), *tensors, mask)
    assert run.manifest.runtime != "iree" or run.manifest.kernels == {"attention": 1}
    torch.testing.assert_close(run(*tensors, mask), reference(*tensors, sees))


def test_packed_sequences_with_rotary_positions(deploy):
    options = {"num_gqa_groups": 2, "attn_mask_type": "padding_causal"}
    packed = randomized(nn.MultiheadAttention(16, 4, qkv_format="thd", **options))
    single = nn.MultiheadAttention(16, 4, num_gqa_groups=2).eval()
    single.load_state_dict(packed.state_dict())
    angles, x = nn.RotaryPositionEmbedding(4)(8), torch.randn(9, 16)
    model = Call(
        lambda self, x, ends: self.layer(x, rotary_pos_emb=angles, cu_seqlens_q=ends, cu_seqlens_kv=ends), layer=packed
    )
    ends = torch.tensor([0, 2, 3, 9], dtype=torch.int32)
    expected = torch.cat([single(part[:, None], rotary_pos_emb=angles)[:, 0] for part in x.split([2, 1, 6])])
    for run in (model, deploy(model, x, ends)):
        torch.testing.assert_close(run(x, ends), expected)


@pytest.mark.parametrize("softmax", ["vanilla", "off-by-one", "learnable"])
@pytest.mark.parametrize("kind", ["no_bias", "pre_scale_bias", "post_scale_bias", "alibi"])
def test_biases_and_softmax_types(deploy, kind, softmax):
    tensors, table = inputs(4, 4), torch.randn(1, HEADS, 4, 4)
    layer = randomized(attention(softmax_type=softmax))
    bias = {
        "no_bias": lambda b, h, i, j: 0,
        "pre_scale_bias": lambda b, h, i, j: table[0, h, i, j] / math.sqrt(DEPTH),
        "post_scale_bias": lambda b, h, i, j: table[0, h, i, j],
        "alibi": lambda b, h, i, j: -(4.0 ** -(h + 1)) * abs(i - j),
    }[kind]
    sink = None if softmax == "vanilla" else layer.softmax_offset if softmax == "learnable" else torch.zeros(HEADS)
    options = {"core_attention_bias_type": kind, "core_attention_bias": table if "scale" in kind else None}
    for run in (layer, deploy(layer, args=tensors, kwargs=options)):
        torch.testing.assert_close(run(*tensors, **options), reference(*tensors, lambda b, i, j: j <= i, bias, sink))


def test_it_is_qwens_attention_with_the_matching_options():
    config = transformers.Qwen3Config(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=2, head_dim=8, attn_implementation="sdpa"
    )
    theirs = randomized(modeling_qwen3.Qwen3Attention(config, 0))
    options = {
        "num_gqa_groups": 2,
        "bias": False,
        "qkv_format": "bshd",
        "qk_norm_type": "RMSNorm",
        "qk_norm_before_rope": True,
    }
    query, key, value = (projection.weight for projection in (theirs.q_proj, theirs.k_proj, theirs.v_proj))
    shared = {
        "proj.weight": theirs.o_proj.weight,
        "q_norm.weight": theirs.q_norm.weight,
        "k_norm.weight": theirs.k_norm.weight,
    }
    by_group = torch.cat([each.reshape(2, -1, 16) for each in (query, key, value)], 1).reshape(-1, 16)
    x = torch.randn(2, 5, 16)
    expected, _ = theirs(x, modeling_qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(3, 8)[None]), None)
    for extra, weights in [
        ({}, {"qkv.query_weight": query, "qkv.key_weight": key, "qkv.value_weight": value}),
        ({"fuse_qkv_params": True}, {"qkv.weight": by_group}),
        ({"fuse_qkv_params": True, "qkv_weight_interleaved": False}, {"qkv.weight": torch.cat([query, key, value])}),
    ]:
        ours = nn.MultiheadAttention(16, 4, 8, **options, **extra).eval()
        ours.load_state_dict(shared | weights)
        torch.testing.assert_close(ours(x, rotary_pos_emb=nn.RotaryPositionEmbedding(8)(9, offset=3)), expected)


def test_interleaved_and_partial_rotation():
    from turbine_te.nn.rotary import rotate

    x = torch.randn(3, 1, 1, 8)
    embedding = nn.RotaryPositionEmbedding(8, rotary_percent=0.5, rotary_base=100, interleaved=True).bfloat16()
    turns = torch.polar(torch.ones(()), torch.arange(3.0)[:, None] * torch.tensor([1, 0.1]))
    turned = torch.view_as_real(torch.view_as_complex(x[..., :4].reshape(3, 2, 2)) * turns).reshape(3, 1, 1, 4)
    torch.testing.assert_close(rotate(x, embedding(3), interleaved=True), torch.cat([turned, x[..., 4:]], -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(2, 1, 1, 3, dtype=torch.bool)}, "takes no attention_mask"),
        ({"attn_mask_type": "padding"}, "needs either attention_mask"),
        ({"attn_mask_type": "padding", "attention_mask": torch.ones(2, 3)}, "must be boolean"),
        ({"attn_mask_type": "diagonal"}, "attn_mask_type must be one of"),
        ({"core_attention_bias": torch.ones(3, 3)}, "core_attention_bias_type"),
        ({"qkv_format": "thd"}, "query_layer must be thd"),
    ],
)
def test_a_mask_is_never_ignored(options, message):
    with pytest.raises(TurbineError, match=message):
        attention()(*inputs(3, 3), **options)


def test_padding_on_the_left():
    query, key, value = inputs(1, 5)
    masks = torch.zeros(2, 1, 1, 1, dtype=torch.bool), (torch.arange(5) < 2).expand(2, 1, 1, 5)
    actual = attention(attn_mask_type="padding_causal_bottom_right")(query, key, value, masks)
    torch.testing.assert_close(actual, reference(query, key, value, lambda b, i, j: j >= 2))


def test_rotary_positions_follow_a_layout_given_to_forward():
    layer, x, angles = randomized(nn.MultiheadAttention(16, 4)), torch.randn(3, 2, 16), nn.RotaryPositionEmbedding(4)(3)
    actual = layer(x.transpose(0, 1), qkv_format="bshd", rotary_pos_emb=[angles, angles])
    torch.testing.assert_close(actual.transpose(0, 1), layer(x, rotary_pos_emb=angles))


def test_a_packed_decoder_with_any_number_of_sequences(deploy):
    options = {"self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding", "attn_input_format": "thd"}
    packed, single = (nn.TransformerLayer(8, 8, 2, layer_type="decoder", **each).eval() for each in (options, {}))
    single.load_state_dict(randomized(packed).state_dict())
    model = Call(
        lambda self, x, y, a, b: self.layer(x, encoder_output=y, cu_seqlens_q=a, cu_seqlens_kv=b), layer=packed
    )
    x, y, count = torch.randn(6, 8), torch.randn(7, 8), {0: torch.export.Dim("boundaries", min=2)}
    run = deploy(model, x, y, torch.arange(4), torch.arange(4), dynamic_shapes=((None, None, count, count),))
    for lengths in ([[6], [7]], [[2, 4], [5, 2]]):
        pairs = zip(x.split(lengths[0]), y.split(lengths[1]), strict=True)
        expected = torch.cat([single(a[:, None], encoder_output=b[:, None])[:, 0] for a, b in pairs])
        torch.testing.assert_close(run(x, y, *(torch.tensor([0, *each]).cumsum(0) for each in lengths)), expected)
