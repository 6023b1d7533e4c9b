import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import turbine_te as tte
from tests.support import (
    RECIPES,
    Call,
    assert_same,
    assert_same_bits,
    mlp,
    randomized,
    reference_codes,
    reference_scale,
    reference_values,
    relative_error,
)
from turbine_te import TurbineError, aot
from turbine_te.quantization import QuantizedLinear


def test_codes_and_scales_match_the_reference_and_the_original_is_untouched():
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    state = tte.quantize(model).half().state_dict()
    weight = model[0].weight.numpy()
    assert_same_bits(state["0.weight_scale"], reference_scale(weight))
    assert_same_bits(state["0.weight"], reference_codes(weight, reference_scale(weight)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, nn.Module.double, lambda model: model.to("cpu", torch.float16)])
def test_casting_leaves_codes_and_scales(cast):
    model = tte.quantize(mlp())
    before = copy.deepcopy(model.state_dict())
    after, dtype = cast(model).state_dict(), cast(nn.Linear(1, 1)).weight.dtype
    for name in ("0.weight", "0.weight_scale"):
        assert after[name].dtype == before[name].dtype
        assert_same_bits(after[name], before[name])
    assert after["0.bias"].dtype == model[0].weight.dtype == model(torch.ones(8, dtype=dtype)).dtype == dtype


def test_state_dict_round_trip():
    first, second, x = tte.quantize(mlp()), tte.quantize(mlp()), torch.randn(3, 8)
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second(x))


def test_float_weights_are_not_loaded_as_codes():
    with pytest.raises(RuntimeError, match="quantize"):
        tte.quantize(mlp()).load_state_dict(mlp().state_dict(), strict=False)


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_takes_one_byte_in_the_file(tmp_path, external):
    aot.export(tte.quantize(mlp(512, 1024, 512)), torch.ones(512), external_params=external).compile(
        tmp_path / "m.vmfb"
    )
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * 2 * 512 * 1024


def test_shared_layers_tied_weights_and_hooks():
    shared, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    tied.register_forward_hook(lambda module, args, output: output + 100)
    model, x = nn.Sequential(shared, shared, tied), torch.randn(2, 4)
    result = tte.quantize(model)
    assert result[0] is result[1]
    assert result[0].codes is result[2].codes
    assert relative_error(result(x), model(x)) < 0.01


def test_a_layer_with_its_own_forward_is_kept():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    assert [type(layer) for layer in tte.quantize(nn.Sequential(Doubled(2, 2), nn.Linear(2, 2)))] == [
        Doubled,
        QuantizedLinear,
    ]
    with pytest.raises(TurbineError, match="no linear layer"):
        tte.quantize(nn.ReLU())


def test_a_model_that_reads_the_weight_gets_its_values(build):
    model = Call(
        lambda self, x: self.layer((x * 1000).to(self.layer.weight.dtype)) + x @ self.layer.weight.T,
        layer=nn.Linear(64, 8),
    )
    x, fp8 = torch.randn(5, 64), tte.quantize(model)
    assert relative_error(fp8(x), model(x)) < 0.06
    torch.testing.assert_close(build(fp8, x)(x), fp8(x), rtol=1e-5, atol=1e-3)


def test_gpt2_layers_are_quantized_and_its_head_is_not():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50)).eval()
    fp8, ids = tte.quantize(model), torch.randint(50, (2, 7))
    assert sum(isinstance(layer, QuantizedLinear) for layer in fp8.modules()) == 4
    assert fp8.lm_head.weight is fp8.transformer.wte.weight
    assert 0 < relative_error(fp8(ids).logits, model(ids).logits) < 0.06


def test_falcon_layers_are_quantized():
    config = transformers.FalconConfig(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, vocab_size=50)
    model, ids = transformers.FalconModel(config).eval(), torch.randint(50, (2, 7))
    fp8 = tte.quantize(model)
    assert sum(isinstance(layer, QuantizedLinear) for layer in fp8.modules()) == 4
    assert 0 < relative_error(fp8(ids)[0], model(ids)[0]) < 0.06


def test_torch_compile_takes_it_whole():
    model, x = tte.quantize(mlp()), torch.randn(3, 8)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_forward_set_on_the_instance_and_extra_attributes_survive():
    patched, tagged = nn.Linear(2, 2), nn.Linear(2, 2)
    patched.forward, tagged.role = torch.neg, "head"
    with pytest.warns(FutureWarning), torch.enable_grad():
        normed = nn.utils.weight_norm(nn.Conv1d(1, 1, 1))
    result = tte.quantize(nn.ModuleList([patched, tagged, normed]))
    assert (result[0](torch.ones(())), result[1].role, type(result[1])) == (-1, "head", QuantizedLinear)


def quantized_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]


def test_skip_patterns():
    model = nn.ModuleDict({"body": nn.Sequential(mlp(), mlp()), "lm_head": nn.Linear(4, 4)})
    assert quantized_names(tte.quantize(model)) == ["body.0.0", "body.0.2", "body.1.0", "body.1.2"]
    assert len(quantized_names(tte.quantize(model, skip=[]))) == 5
    assert quantized_names(tte.quantize(model, skip=["*.2", "body.0"])) == ["body.1.0", "lm_head"]
    assert quantized_names(tte.quantize(model, skip=r"re:body\.\d")) == ["lm_head"]
    with pytest.raises(TurbineError, match="'head' matches no layer"):
        tte.quantize(model, skip=["head"])
    with pytest.raises(TurbineError, match="no linear layer"):
        tte.quantize(model, skip=["*"])


def test_calibration_takes_tensors_tuples_and_keywords(capsys):
    model = nn.Sequential(nn.Dropout(0.9), nn.Linear(4, 4))
    batches = [torch.ones(2, 4), (torch.full((1, 4), 8.96),), {"input": torch.ones(3, 4)}]
    result = tte.quantize(model, calibrate=iter(batches))
    assert result[1].input_scale.item() == pytest.approx(0.02)
    assert result[0].training
    assert "Calibrating" in capsys.readouterr().err
    for options, message in [
        ({"calibrate": []}, "no input"),
        ({"calibrate": batches, "recipe": RECIPES["mx"]}, "no scale"),
    ]:
        with pytest.raises(TurbineError, match=message):
            tte.quantize(model, **options)


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_saves_and_reloads(tmp_path, name):
    def make(**options):
        layers = nn.TransformerEncoderLayer(8, 2, 16), tte.nn.TransformerLayer(8, 16, 2), tte.nn.Linear(8, 4)
        return tte.quantize(nn.Sequential(*layers).eval(), RECIPES[name], **options)

    x = torch.randn(3, 2, 8)
    first, second = make(calibrate=[x] if name == "delayed" else None), make()
    save_file(first.state_dict(), tmp_path / "m.safetensors")
    second.load_state_dict(load_file(tmp_path / "m.safetensors"), strict=True)
    assert torch.equal(first(x), second(x))
    assert not [name for name, parameter in first.named_parameters() if parameter.ndim == 2]


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "kdim": 6, "vdim": 7, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_torchs_multihead_attention(build, options):
    original = randomized(nn.MultiheadAttention(8, 2, **options))
    for parameter in original.parameters():
        if parameter.ndim == 2:  # weights that FP8 holds exactly, so that the layers must agree closely
            parameter.copy_(reference_values(parameter, (0,)))
    fp8 = tte.quantize(original, RECIPES["weight only"])
    shapes = (4, 8), (5, original.kdim), (5, original.vdim)
    single = [torch.randn(shape) for shape in shapes]
    batched = [torch.stack([x, -x, x * 2], 0 if original.batch_first else 1) for x in single]
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    for inputs, keywords in [
        (single, {"attn_mask": torch.randn(2, 4, 5), "average_attn_weights": False}),
        (batched, {"key_padding_mask": padding, "attn_mask": torch.eye(4, 5, dtype=torch.bool)}),
        (batched, {"attn_mask": torch.randn(6, 4, 5), "need_weights": False}),
    ]:
        assert_same(fp8, original, *inputs, **keywords)
    run = build(fp8, args=batched, kwargs=keywords)
    assert_same(run, original, *batched, **keywords)
    assert run.manifest.kernels == {"matmul": 4, "attention": 1}


def test_a_transformer_encoder_does_not_go_around_its_quantized_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    fp8 = tte.quantize(model)
    with torch.enable_grad():
        slow, reference = (each(x, src_key_padding_mask=padding) for each in (fp8, model))
    assert torch.equal(fp8(x, src_key_padding_mask=padding), slow)
    assert relative_error(slow, reference) < 0.06


def test_gradients_pass_through_fixed_codes():
    layer, x = tte.quantize(nn.Linear(8, 4)), torch.randn(3, 8, requires_grad=True)
    with torch.enable_grad():
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(3, 8))
    assert layer.bias.grad.tolist() == [3] * 4


def test_hooks_and_extra_buffers_belong_to_the_copy():
    class Watching(nn.Sequential):
        def note(self, *_):
            self.seen = True

    model = Watching(nn.Linear(2, 2))
    model[0].register_forward_hook(model.note)
    model[0].register_buffer("extra", torch.ones(1))
    result = tte.quantize(model)
    result(torch.ones(2))
    assert (hasattr(model, "seen"), result.seen, "0.extra" in result.state_dict()) == (False, True, True)
    with pytest.raises(TurbineError, match="cannot be tied"):
        result[0].weight = model[0].weight
