import copy

import pytest
import torch
import transformers
from torch import nn

import turbine_te as tte
from tests.support import Call, assert_same_bits, mlp, reference_codes, reference_scale, relative_error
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


def test_torch_compile_takes_it_whole():
    model, x = tte.quantize(mlp()), torch.randn(3, 8)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
