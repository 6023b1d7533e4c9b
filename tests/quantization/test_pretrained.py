import json

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

import turbine_te as tte
from tests.support import assert_same_bits, reference_codes, reference_scale, reference_values, relative_error
from turbine_te import TurbineError
from turbine_te.quantization import QuantizedLinear

IDS = torch.arange(3, 15).reshape(2, 6)
LAYER = "model.layers.0.mlp.down_proj"


def llama(width=128, inner=256):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, use_cache=False, initializer_range=0.1, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def write_with_compressed_tensors(folder, preset, **saving):
    model, scheme = llama(), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            tiles = layer.weight.reshape(rows, -1, columns, layer.in_features // columns)
            scale, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            layer.weight_scale.copy_(scale.reshape(layer.weight_scale.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP8A16"])
def test_checkpoints_of_the_compressed_tensors_library(deploy, tmp_path, preset):
    write_with_compressed_tensors(tmp_path, preset, max_shard_size="100KB" if preset == "FP8" else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == (preset == "FP8")
    model, saved = tte.from_pretrained(tmp_path), tensors_in(tmp_path)
    assert type(model) is transformers.LlamaForCausalLM
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, tensor in saved.items():
        assert_same_bits(
            model.state_dict()[name], 2.0 ** (tensor.float() - 127) if tensor.dtype == torch.uint8 else tensor
        )
    assert model.state_dict()[f"{LAYER}.weight"].dtype == torch.float8_e4m3fn

    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    # The library decompresses MX weights to bfloat16, which holds them exactly.
    theirs.model.register_forward_pre_hook(lambda module, _: module.float() and None)
    expected = theirs(IDS).logits
    run = deploy(model, IDS)
    assert run.manifest.runtime != "iree" or run.manifest.tuned_ops["scaled_matmul"] == 7
    for each in (model, run):
        assert relative_error(each(IDS).logits, expected) < 1e-3


def test_a_checkpoint_generates_from_its_own_cache(tmp_path):
    write_with_compressed_tensors(tmp_path, "FP8_DYNAMIC")
    model = tte.from_pretrained(tmp_path)
    expected = model.generate(IDS[:1], max_new_tokens=12, do_sample=False)[0, IDS.shape[1] :].tolist()
    exported = tte.llm.export(model, max_length=32)
    exported.compile(tmp_path / "model.vmfb")
    exported.save_onnx(tmp_path / "model.onnx")
    for name in ("model.vmfb", "model.onnx"):
        assert list(tte.llm.generate(tmp_path / name, IDS[:1], 12)) == expected


def scale_per_tile(weight, height, width):
    rows = [row.split(width or weight.shape[1], 1) for row in weight.split(height or weight.shape[0])]
    return torch.tensor([[reference_scale(tile.numpy().reshape(-1))[0] for tile in row] for row in rows])


def write_by_hand(
    folder, config, tile, scale_name="weight_scale", extra=None, store=lambda scale: scale, side_file=False
):
    """Returns the values that one layer's codes stand for."""
    llama(160, 200).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[f"{name}.weight"]
        scale = scale_per_tile(weight, *tile)
        scale = scale.log2().ceil().exp2() if store(scale).itemsize == 1 else scale
        spread = scale.repeat_interleave(tile[0] or 999, 0).repeat_interleave(tile[1] or 999, 1)[
            : len(weight), : weight.shape[1]
        ]
        codes = torch.from_numpy(reference_codes(weight.numpy(), spread.numpy()).astype("float32"))
        tensors |= {f"{name}.weight": codes.to(torch.float8_e4m3fn), f"{name}.{scale_name}": store(scale)}
        tensors |= {f"{name}.{part}": value.clone() for part, value in (extra or {}).items()}
        if name == LAYER:
            values = codes * spread
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if side_file:
        (folder / "hf_quant_config.json").write_text(
            json.dumps({"producer": {"name": "modelopt"}, "quantization": config})
        )
    else:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**settings, "quantization_config": config}))
    return values


def with_scale(scale):
    return lambda x: torch.from_numpy(reference_codes(x.numpy(), scale(x.numpy())).astype("float32") * scale(x.numpy()))


SCALE = torch.tensor(0.004)
STATIC = with_scale(lambda x: SCALE.numpy())
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELOPT = {"kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
# How each layout is written, and what it does to a layer's input.
LAYOUTS = {
    "fbgemm": (
        {
            "config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1.5, "modules_to_not_convert": ["lm_head"]},
            "tile": (1, 0),
        },
        with_scale(lambda x: reference_scale(x.clip(-1.5, 1.5))),
    ),
    "fine-grained": (
        {"config": BLOCKS, "tile": (128, 128), "scale_name": "weight_scale_inv"},
        lambda x: reference_values(x, (128,)),
    ),
    "fine-grained, powers of two": (
        {
            "config": {**BLOCKS, "scale_fmt": "ue8m0"},
            "tile": (128, 128),
            "scale_name": "weight_scale_inv",
            "store": lambda scale: scale.to(torch.float8_e8m0fnu),
        },
        lambda x: reference_values(x, (128,), power_of_two=True),
    ),
    "static": (
        {
            "config": {"quant_method": "fp8", "activation_scheme": "static"},
            "tile": (0, 0),
            "scale_name": "weight_scale_inv",
            "extra": {"activation_scale": SCALE},
            "store": torch.squeeze,
        },
        STATIC,
    ),
    "modelopt": (
        {
            "config": {**MODELOPT, "quant_algo": "FP8"},
            "tile": (0, 0),
            "extra": {"input_scale": SCALE},
            "store": torch.squeeze,
            "side_file": True,
        },
        STATIC,
    ),
    "modelopt rows": (
        {
            "config": {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
            "tile": (1, 0),
            "store": torch.squeeze,
        },
        lambda x: reference_values(x, (0,)),
    ),
    "modelopt tiles": (
        {
            "config": {**MODELOPT, "quant_algo": "FP8_PB_WO"},
            "tile": (128, 128),
            "store": lambda scale: scale[:, None, :, None],
            "side_file": True,
        },
        torch.clone,
    ),
    "modelopt mx": (
        {
            "config": {**MODELOPT, "quant_algo": "MXFP8"},
            "tile": (1, 32),
            "store": lambda scale: (scale.log2() + 127).byte(),
            "side_file": True,
        },
        lambda x: reference_values(x, (32,), power_of_two=True),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts(deploy, tmp_path, name):
    options, rounded = LAYOUTS[name]
    values = write_by_hand(tmp_path, **options)
    model = tte.from_pretrained(tmp_path)
    assert sum(isinstance(layer, QuantizedLinear) for layer in model.modules()) == 7
    layer, x = model.get_submodule(LAYER), torch.randn(7, 200)
    assert_same_bits(layer.weight, values)
    run = deploy(layer, x)
    assert run.manifest.runtime != "iree" or run.manifest.kernels["matmul"] == 1
    for each in (layer, run, layer.train(), layer):
        assert relative_error(each(x), rounded(x).double() @ values.double().T) < 1e-6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {**BLOCKS, "kv_cache_scheme": {"num_bits": 8}}}, "kv_cache_scheme"),
        ({"config": {**BLOCKS, "fmt": "e5m2"}}, "fmt = 'e5m2'"),
        ({"config": {**BLOCKS, "new_idea": 3}}, "new_idea"),
        ({"config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
        ({"config": {**MODELOPT, "quant_algo": "NVFP4"}, "side_file": True}, "NVFP4"),
        (
            {"config": {**MODELOPT, "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, "side_file": True},
            "kv_cache_quant_algo",
        ),
        ({"config": {**BLOCKS, "activation_scheme": "static"}}, "lacks .*activation_scale"),
        ({"config": {**BLOCKS, "modules_to_not_convert": ["down_proj"]}}, "leaves that layer out"),
        ({"tile": (64, 64)}, "the config implies"),
        ({"extra": {"k_scale": SCALE}}, "k_scale' has no place"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, change, message):
    write_by_hand(tmp_path, **{**LAYOUTS["fine-grained"][0], **change})
    with pytest.raises(TurbineError, match=message):
        tte.from_pretrained(tmp_path)


def test_an_ordinary_model_from_the_hub():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert torch.equal(tte.from_pretrained(name)(IDS)[0], transformers.AutoModel.from_pretrained(name)(IDS)[0])


def test_codes_without_a_config_are_never_read_as_values(tmp_path):
    tte.quantize(llama()).save_pretrained(tmp_path)
    with pytest.raises(TurbineError, match="no quantization config"):
        tte.from_pretrained(tmp_path)


def test_a_checkpoint_whose_names_transformers_changes(tmp_path):
    values = write_by_hand(tmp_path, **LAYOUTS["fine-grained"][0])
    tensors = {name.removeprefix("model."): tensor.clone() for name, tensor in tensors_in(tmp_path).items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_bits(tte.from_pretrained(tmp_path).get_submodule(LAYER).weight, values)
