import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import turbine_te as tte
from tests.support import assert_same, randomized, relative_error
from turbine_te import TurbineError, aot
from turbine_te.recipe import DelayedScaling

DELAYED = DelayedScaling(amax_history_len=4)


def linear():
    return randomized(tte.nn.Linear(32, 16))


def calibrated(layer, *inputs):
    with tte.autocast(calibrating=True):
        for x in inputs:
            torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    return layer


def test_scales_move_on_each_training_step_and_freeze_in_eval():
    layer, x = linear().train(), torch.ones(2, 32)
    with tte.autocast(recipe=DELAYED):
        seen = [(layer(x * size), layer.input_scale.item())[1] for size in (448, 896, 1, 1, 1, 1)]
        assert seen == pytest.approx([1, 2, 2, 2, 2, 1 / 448])
        before = copy.deepcopy(layer.eval().state_dict())
        layer(x * 1000)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.weight_scale == layer.weight.abs().max() / 448


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_used_twice_trains_and_scales_its_gradients(compiled):
    layer = randomized(tte.nn.Linear(32, 32)).train()
    plain, x = copy.deepcopy(layer), torch.randn(64, 32)

    def loss(module):
        return module(module(x)).square().mean()

    torch.compiler.reset()
    step = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    with torch.enable_grad():
        loss(plain).backward()
        for _ in range(3):
            layer.zero_grad()
            with tte.autocast(recipe=DelayedScaling()):
                value = step(layer)
            value.backward()
    assert relative_error(layer.weight.grad, plain.weight.grad) < 0.1
    assert layer.grad_scale == layer.grad_amax_history.max() / 57344 < 1e-6


def test_calibration_covers_all_inputs_without_quantizing():
    layer = calibrated(linear(), torch.full((1, 32), 44.8), *[torch.ones(1, 32)] * 1100)
    assert layer.input_scale.item() == pytest.approx(0.1)


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_no_input_poisons_a_scale(value):
    layer = calibrated(linear(), torch.ones(1, 32)).train()
    with tte.autocast():
        layer(torch.full((2, 32), value))
        assert layer(torch.ones(2, 32)).isfinite().all()
    assert layer.input_scale == 1 / torch.tensor(448.0)


def set_by_hand(layer):
    layer.input_scale.fill_(0.01)
    layer.weight_scale.copy_(torch.tensor(0.002))
    return layer


def set_by_training(layer):
    with tte.autocast(recipe=DELAYED):
        layer.train()(torch.randn(4, 32))
    return layer.eval()


def set_by_loading(layer):
    layer.load_state_dict(set_by_training(linear()).state_dict())
    return layer


@pytest.mark.parametrize(
    "prepare", [set_by_hand, set_by_training, set_by_loading, lambda layer: calibrated(layer, torch.randn(4, 32))]
)
def test_scales_are_used_and_exported_wherever_they_were_set(deploy, tmp_path, prepare):
    layer, x = prepare(linear()), torch.randn(5, 32) * 3
    with tte.autocast():
        exported = aot.export(layer, x)
    with tte.autocast(recipe=DelayedScaling()):
        expected = layer(x)
    with tte.autocast():
        assert torch.equal(layer(x), expected)
    fp8 = tte.quantize(layer)
    assert torch.equal(fp8(x), expected)
    layer.input_scale.fill_(5)
    exported.compile(tmp_path / "m.vmfb")
    for run in (tte.load(tmp_path / "m.vmfb"), deploy(fp8, x)):
        torch.testing.assert_close(run(x), expected)
        assert not run.manifest.tensors


@pytest.mark.parametrize("for_good", [False, True])
def test_a_new_parameter_file_brings_new_scales(tmp_path, for_good):
    prepare = tte.quantize if for_good else lambda layer: layer
    x = torch.randn(5, 32) * 100
    first, second = prepare(calibrated(linear(), x / 100)), prepare(calibrated(linear(), x))
    save_file(second.state_dict(), tmp_path / "second.safetensors")
    with tte.autocast():
        aot.export(first, x, external_params=True).compile(tmp_path / "m.vmfb")
        assert_same(tte.load(tmp_path / "m.vmfb"), first, x)
        torch.testing.assert_close(
            tte.load(tmp_path / "m.vmfb", tmp_path / "second.safetensors")(x), second(x), atol=1e-4, rtol=1e-5
        )
        first.load_state_dict(load_file(tmp_path / "second.safetensors"))
        assert torch.equal(first(x), second(x))


@pytest.mark.parametrize("for_good", [False, True])
@pytest.mark.parametrize("options", [{"amax_history_len": 4}, {}, {"amax_compute_algo": "most_recent", "margin": 1}])
def test_live_scales_keep_updating_in_the_artifact(deploy, for_good, options):
    live = DelayedScaling(update_in_eval=True, **options)
    layer = tte.quantize(linear(), live) if for_good else linear()
    with tte.autocast(recipe=live):
        run = deploy(layer, torch.ones(3, 32))
        for call in range(20):
            x = torch.randn(3, 32) * (100 if call in (3, 4, 12) else 0.01 if call in (9, 10) else 1)
            assert relative_error(run(x), layer(x)) < 1e-6


@pytest.mark.parametrize("export", [aot.export, lambda model, x: torch.export.export(model, (x,))])
def test_scales_that_were_never_set_refuse_a_frozen_export(export):
    x = torch.ones(1, 32)
    with pytest.raises(TurbineError, match=r"never set(.|\n)*calibrating=True"), tte.autocast(recipe=DELAYED):
        export(linear(), x)
    with pytest.raises(TurbineError, match="input scales of a QuantizedLinear were never set"):
        export(tte.quantize(linear(), DELAYED), x)


def test_a_long_history_saves_and_loads():
    layer, fresh = linear().train(), linear()
    with tte.autocast(recipe=DelayedScaling(amax_history_len=2000)):
        layer(torch.ones(1, 32))
    fresh.load_state_dict(layer.state_dict())
    assert fresh.input_amax_history.shape == (2000,)
    assert fresh.input_scale == layer.input_scale


def test_casts_leave_scales_and_plain_weights_clear_them():
    layer = calibrated(linear(), torch.randn(4, 32))
    scale = layer.input_scale.clone()
    torch.testing.assert_close(layer.bfloat16().input_scale, scale, rtol=0, atol=0)
    layer.load_state_dict(torch.nn.Linear(32, 16).state_dict(), strict=True)
    assert (layer.input_scale, layer.weight_scale, layer.input_amax_history.sum()) == (1, 1, 0)


def test_tracers_see_scales_that_were_set_in_place():
    layer, x = set_by_hand(linear()), torch.randn(3, 32) * 9
    torch.compiler.reset()
    with tte.autocast():
        traced = (
            torch.export.export(layer, (x,)).module()(x),
            torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
        )
    with tte.autocast(recipe=DELAYED):
        assert all(torch.equal(each, layer(x)) for each in traced)


def test_the_meta_device_keeps_the_choice_of_scales_and_leaves_none_behind(tmp_path):
    layer, x = calibrated(linear(), torch.randn(4, 32)), torch.randn(3, 32) * 9
    save_file(layer.state_dict(), tmp_path / "m.safetensors")
    empty = copy.deepcopy(layer).to("meta")
    with tte.autocast():
        aot.export(empty, x, external_params=True).compile(tmp_path / "m.vmfb")
        assert_same(tte.load(tmp_path / "m.vmfb", tmp_path / "m.safetensors"), layer, x)
    empty.to_empty(device="cpu")
    assert (empty.input_scale, empty.weight_scale, empty.grad_amax_history.sum()) == (1, 1, 0)


def test_activation_checkpointing_repeats_the_step():
    def block(layer, x):
        with tte.autocast(recipe=DELAYED):
            return layer(x).sin()

    plain = linear().train()
    checkpointed = copy.deepcopy(plain)
    for size in (1, 10, 1):
        x = torch.randn(8, 32) * size
        with torch.enable_grad():
            block(plain, x).sum().backward()
            torch.utils.checkpoint.checkpoint(block, checkpointed, x, use_reentrant=False).sum().backward()
    assert torch.equal(plain.weight.grad, checkpointed.weight.grad)
    torch.testing.assert_close(plain.state_dict(), checkpointed.state_dict(), rtol=0, atol=0)
