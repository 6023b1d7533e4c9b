"""The layers in high precision against plain torch, and then under each recipe in each way of running."""

import copy

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import turbine_te as tte
from tests.support import RECIPES, Call, assert_same, randomized, relative_error
from turbine_te import TurbineError, nn


def names(layer):
    return {name: tuple(parameter.shape) for name, parameter in layer.named_parameters()}


def test_parameter_names_and_shapes():
    assert names(nn.Linear(4, 6, parameters_split={"a": 2, "b": 4})) == {
        "a_weight": (2, 4),
        "b_weight": (4, 4),
        "a_bias": (2,),
        "b_bias": (4,),
    }
    assert names(nn.GroupedLinear(2, 4, 6, bias=False)) == {"weight0": (6, 4), "weight1": (6, 4)}
    layer = nn.TransformerLayer(
        8,
        12,
        4,
        2,
        layer_type="decoder",
        activation="swiglu",
        normalization="RMSNorm",
        bias=False,
        qk_norm_type="RMSNorm",
    )
    assert names(layer) == {
        "self_attention.layernorm_qkv.layer_norm_weight": (8,),
        "self_attention.layernorm_qkv.query_weight": (8, 8),
        "self_attention.layernorm_qkv.key_weight": (4, 8),
        "self_attention.layernorm_qkv.value_weight": (4, 8),
        "inter_attention.layernorm_query.layer_norm_weight": (8,),
        "inter_attention.layernorm_query.query_weight": (8, 8),
        "inter_attention.key_value.key_weight": (4, 8),
        "inter_attention.key_value.value_weight": (4, 8),
        **{f"{kind}_attention.{part}_norm.weight": (2,) for kind in ("self", "inter") for part in "qk"},
        **{f"{kind}_attention.proj.weight": (8, 8) for kind in ("self", "inter")},
        "layernorm_mlp.layer_norm_weight": (8,),
        "layernorm_mlp.fc1_weight": (24, 8),
        "layernorm_mlp.fc2_weight": (8, 12),
    }
    assert nn.Linear(300, 300).weight.std().item() == pytest.approx(0.023, rel=0.02)
    with torch.device("meta"):
        assert all(tensor.is_meta for tensor in nn.TransformerLayer(8, 8, 2).state_dict().values())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.Linear(5, 7), torch.nn.Linear(5, 7)),
        (nn.LayerNorm(5), torch.nn.LayerNorm(5)),
        (nn.RMSNorm([3, 5]), torch.nn.RMSNorm([3, 5], 1e-5)),
    ],
)
def test_plain_torch_weights_load_strictly(ours, theirs):
    ours.load_state_dict(randomized(theirs).state_dict(), strict=True)
    assert_same(ours, theirs, torch.randn(2, 3, 5))


def test_layer_norm_linear_returns_its_parts():
    options = {"zero_centered_gamma": True, "return_bias": True, "return_layernorm_output": True}
    layer, x = randomized(nn.LayerNormLinear(6, 4, parameters_split=("a", "b"), **options)), torch.randn(3, 6)
    normalized = functional.layer_norm(x, [6], 1 + layer.layer_norm_weight, layer.layer_norm_bias)
    expected = (
        normalized @ torch.cat([layer.a_weight, layer.b_weight]).T,
        torch.cat([layer.a_bias, layer.b_bias]),
        normalized,
    )
    torch.testing.assert_close(layer(x), expected)


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "gelu": gelu,
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x * (x > 0),
    "srelu": lambda x: x * x * (x > 0),
    "silu": lambda x: x / (1 + torch.exp(-x)),
}
GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
ACTIVATIONS |= {name: lambda x, gate=gate: ACTIVATIONS[gate](x[..., :10]) * x[..., 10:] for name, gate in GATES.items()}
ACTIVATIONS["glu"] = lambda x: x[..., :10].sigmoid() * x[..., 10:]
ACTIVATIONS["clamped_swiglu"] = lambda x: (
    ACTIVATIONS["qgelu"](x[..., :10].clamp(max=0.5)) * (x[..., 10:].clamp(-0.5, 0.5) + 1)
)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.sampled(one_in=2)
def test_each_activation(deploy, name):
    parameters = {"limit": 0.5} if name == "clamped_swiglu" else None
    layer, x = randomized(nn.LayerNormMLP(6, 10, activation=name, activation_params=parameters)), torch.randn(2, 3, 6)
    hidden = (
        functional.layer_norm(x, [6], layer.layer_norm_weight, layer.layer_norm_bias) @ layer.fc1_weight.T
        + layer.fc1_bias
    )
    expected = ACTIVATIONS[name](hidden) @ layer.fc2_weight.T + layer.fc2_bias
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(deploy(layer, x)(x), expected)


def test_grouped_linear_with_an_empty_group():
    layer, x = randomized(nn.GroupedLinear(3, 4, 5)), torch.randn(5, 4)
    expected = torch.cat([x[:2] @ layer.weight0.T + layer.bias0, x[2:] @ layer.weight2.T + layer.bias2])
    torch.testing.assert_close(layer(x, [2, 0, 3]), expected)
    for chosen in RECIPES.values():
        with torch.enable_grad(), tte.autocast(recipe=chosen):
            result = layer.train()(x, torch.tensor([2, 0, 3]))
            result.sum().backward()
        assert relative_error(result, expected) < 0.1
        assert not layer.weight1.grad.any()


@pytest.mark.parametrize("decoder", [False, True])
def test_transformer_layer_is_torchs_pre_norm_layer(decoder):
    kind = torch.nn.TransformerDecoderLayer if decoder else torch.nn.TransformerEncoderLayer
    theirs = randomized(kind(16, 4, 24, activation=gelu, norm_first=True))
    ours = nn.TransformerLayer(
        16, 24, 4, layer_type="decoder" if decoder else "encoder", fuse_qkv_params=True, qkv_weight_interleaved=False
    ).eval()
    state = {}
    for part in ("weight", "bias"):
        mapping = {
            f"self_attention.layernorm_qkv.layer_norm_{part}": f"norm1.{part}",
            f"self_attention.layernorm_qkv.{part}": f"self_attn.in_proj_{part}",
            f"self_attention.proj.{part}": f"self_attn.out_proj.{part}",
            f"layernorm_mlp.layer_norm_{part}": f"norm{3 if decoder else 2}.{part}",
            f"layernorm_mlp.fc1_{part}": f"linear1.{part}",
            f"layernorm_mlp.fc2_{part}": f"linear2.{part}",
        }
        state |= {new: theirs.get_parameter(old) for new, old in mapping.items()}
        if decoder:
            query, key_value = theirs.get_parameter(f"multihead_attn.in_proj_{part}").split([16, 32])
            state |= {f"inter_attention.layernorm_query.{part}": query, f"inter_attention.key_value.{part}": key_value}
            state[f"inter_attention.layernorm_query.layer_norm_{part}"] = theirs.get_parameter(f"norm2.{part}")
            state[f"inter_attention.proj.{part}"] = theirs.get_parameter(f"multihead_attn.out_proj.{part}")
    ours.load_state_dict(state, strict=True)
    x, memory, causal = torch.randn(5, 2, 16), torch.randn(7, 2, 16), torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected = theirs(x, memory, causal) if decoder else theirs(x, causal)
    torch.testing.assert_close(ours(x, encoder_output=memory if decoder else None), expected)


@pytest.mark.parametrize(
    "option", ["apply_residual_connection_post_layernorm", "output_layernorm", "parallel_attention_mlp"]
)
def test_residual_arrangements(option):
    layer, x = randomized(nn.TransformerLayer(16, 24, 4, **{option: True})), torch.randn(5, 2, 16)
    attend, mlp = layer.self_attention, layer.layernorm_mlp
    if option == "parallel_attention_mlp":
        expected = x + attend(x) + mlp(x)
    elif option == "output_layernorm":
        assert "qkv.query_weight" in names(attend)
        expected = layer.layernorm(x + attend(x) + mlp(x + attend(x)))
    else:
        norm = attend.layernorm_qkv
        middle = attend(x)[0] + functional.layer_norm(x, [16], norm.layer_norm_weight, norm.layer_norm_bias)
        expected = mlp(middle)[0] + functional.layer_norm(middle, [16], mlp.layer_norm_weight, mlp.layer_norm_bias)
    torch.testing.assert_close(layer(x), expected)


def test_drop_path_drops_whole_samples():
    layer = randomized(nn.TransformerLayer(8, 8, 2, hidden_dropout=0, attention_dropout=0, drop_path_rate=0.5)).train()
    x = torch.randn(3, 200, 8)
    unchanged = (layer(x) == x).all(2)
    assert torch.equal(unchanged.all(0), unchanged.any(0))
    assert 25 < unchanged.all(0).sum() < 75


WIDTH = 40
LAYERS = {
    "Linear": lambda: nn.Linear(WIDTH, 33),
    "norms": lambda: torch.nn.Sequential(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 8)),
    "LayerNormLinear": lambda: nn.LayerNormLinear(WIDTH, 48, parameters_split=("a", "b"), zero_centered_gamma=True),
    "LayerNormMLP": lambda: nn.LayerNormMLP(WIDTH, 150, activation="swiglu", normalization="RMSNorm"),
    "GroupedLinear": lambda: Call(
        lambda self, x: self.layer(x.transpose(0, 1), [x.shape[0]] * 2), layer=nn.GroupedLinear(2, WIDTH, 9)
    ),
    "MultiheadAttention": lambda: Call(
        lambda self, x: self.layer(x, rotary_pos_emb=self.rotary(x.shape[0])),
        layer=nn.MultiheadAttention(
            WIDTH, 4, attention_dropout=0, num_gqa_groups=2, qk_norm_type="RMSNorm", window_size=(2, 0)
        ),
        rotary=nn.RotaryPositionEmbedding(10),
    ),
    "TransformerLayer": lambda: Call(
        lambda self, x: self.layer(x, encoder_output=x.flip(0)),
        layer=nn.TransformerLayer(WIDTH, 64, 4, hidden_dropout=0, attention_dropout=0, layer_type="decoder"),
    ),
}


def prepared(layer, recipe):
    model = randomized(LAYERS[layer]())
    with tte.autocast(calibrating=True, recipe=RECIPES[recipe]):
        model(torch.randn(64, 2, WIDTH))
    return model


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.sampled(one_in=3)
def test_every_layer_and_recipe_compiles(deploy, layer, recipe):
    model = prepared(layer, recipe)
    fp8 = tte.quantize(model, RECIPES[recipe])
    with tte.autocast(recipe=RECIPES[recipe]):
        run = deploy(model, torch.ones(5, 2, WIDTH), dynamic_shapes=_dynamic(model))
    assert run.manifest.runtime != "iree" or run.manifest.kernels["matmul"] >= 1
    close = []
    for length in (1, 2, 3, 4, 5, 6, 7):
        x = torch.randn(length, 2, WIDTH)
        with tte.autocast(recipe=RECIPES[recipe]):
            eager = model(x)
        assert torch.equal(fp8(x), eager)
        assert 0 < relative_error(eager, model(x)) < 0.15
        assert relative_error(run(x), model(x)) < 1.5 * relative_error(eager, model(x))
        close.append(relative_error(run(x), eager) < 1e-5)
    assert sum(close) >= 6  # an input on the edge between two codes may round either way


def _dynamic(model):
    shape = {0: Dim("length", min=1, max=64)}
    return ((shape,),) if isinstance(model, Call) else (shape,)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("layer", ["GroupedLinear", "MultiheadAttention", "TransformerLayer"])
@pytest.mark.sampled(one_in=2)
def test_training_under_torch_compile_and_strict_export(layer, recipe):
    model, x = prepared(layer, recipe), torch.randn(5, 2, WIDTH)
    twin = copy.deepcopy(model).train()
    torch.compiler.reset()
    with torch.enable_grad(), tte.autocast(recipe=RECIPES[recipe]):
        for strict in (False, True):
            assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
        model.train()(x).square().sum().backward()
        torch.compile(twin, fullgraph=True, backend="aot_eager")(x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    torch.testing.assert_close([each.grad for each in twin.parameters()], [each.grad for each in model.parameters()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(4, 4, True), "sequence_parallel"),
        (lambda: nn.Linear(4, 4, tp_size=2), "tp_size"),
        (lambda: nn.LayerNormLinear(4, 4, typo=1), "no argument 'typo'"),
        (lambda: nn.Linear(4, 5, parameters_split=("a", "b")), "does not divide"),
        (lambda: nn.LayerNormMLP(4, 4, activation="elu"), "activation must be one of"),
        (lambda: nn.LayerNormMLP(4, 4, activation_params={"limit": 1}), "no parameter 'limit'"),
        (lambda: nn.TransformerLayer(8, 8, 2, set_parallel_mode=True), "set_parallel_mode"),
        (
            lambda: nn.TransformerLayer(8, 8, 2, layer_type="decoder", parallel_attention_mlp=True),
            "parallel_attention_mlp",
        ),
        (lambda: nn.TransformerLayer(8, 8, 2)(torch.ones(1, 1, 8), inference_params=object()), "inference_params"),
        (lambda: nn.MultiheadAttention(8, 4, num_gqa_groups=3), "does not divide"),
        (lambda: nn.Linear(4, 4)(torch.ones(5)), "takes 4 features"),
    ],
)
def test_what_is_not_supported_is_an_error(make, message):
    with pytest.raises(TurbineError, match=message):
        make()
