"""Whole models on tiny random configurations, exported with dynamic sizes and masks, and run at other sizes."""

import warnings
from functools import partial

import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import turbine_te as tte
from tests.support import relative_error
from tests.sweeps.outcomes import NOT_CAPTURED, REFUSED, on_each_backend
from turbine_te import aot

WIDTH, WORDS, PIXELS, MELS = 32, 64, 32, 8
BATCH, LENGTH, TARGET = Dim.DYNAMIC, Dim.DYNAMIC(min=2, max=48), Dim.DYNAMIC(min=2, max=48)
# Each setting applies to the configurations that have it.
_TINY = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim", "projection_dim"), WIDTH),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim", "patch_size", "sliding_window"), 8),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "vocab_size": WORDS,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "image_size": PIXELS,
    "num_mel_bins": MELS,
    "use_cache": False,
    "initializer_range": 0.15,
}


def _tokens(batch, length, prefix=""):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return {f"{prefix}input_ids": torch.randint(2, WORDS, (batch, length)), f"{prefix}attention_mask": mask.long()}


def _text(batch, length):
    return {name: (value, {0: BATCH, 1: LENGTH}) for name, value in _tokens(batch, length).items()}


def _target(batch, length):
    return {name: (value, {0: BATCH, 1: TARGET}) for name, value in _tokens(batch, length - 3, "decoder_").items()}


def _text_pair(batch, length):
    return _text(batch, length) | _target(batch, length)


def _image(batch, _length):
    return {"pixel_values": (torch.randn(batch, 3, PIXELS, PIXELS), {0: BATCH})}


def _image_of_any_size(batch, length):
    return {"pixel_values": (torch.randn(batch, 3, 8 * length, 8 * length + 5), {0: BATCH, 2: BATCH, 3: BATCH})}


def _waveform(batch, length):
    shape, mask = {0: BATCH, 1: Dim.DYNAMIC}, _tokens(batch, 40 * length)["attention_mask"]
    return {"input_values": (torch.randn(batch, 40 * length), shape), "attention_mask": (mask, shape)}


def _spectrogram(batch, _length):
    return {"input_values": (torch.randn(batch, 24, MELS), {0: BATCH})}


def _speech(batch, length):
    return {"input_features": (torch.randn(batch, MELS, 24), {0: BATCH})} | _target(batch, length)


def _family(auto_class, inputs, plain, **special):
    return {name: (auto_class, inputs, special.get(name, {})) for name in (*plain.split(), *special)}


_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
TRANSFORMERS = {
    **_family(
        "AutoModel",
        _text,
        "bert roberta distilbert albert electra mpnet roformer convbert",
        **{"deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}},
        modernbert={"local_attention": 8, "cls_token_id": 1, "sep_token_id": 1},
    ),
    **_family(
        "AutoModelForCausalLM",
        _text,
        "gpt2 gptj gpt_neox gpt_bigcode opt bloom llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 "
        "olmo2 stablelm starcoder2 cohere granite mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss",
        falcon={"head_dim": None},
        deepseek_v3={**_LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    ),
    **_family("AutoModelForSeq2SeqLM", _text_pair, "t5 bart marian pegasus m2m_100"),
    **_family(
        "AutoModel",
        _image,
        "vit deit dinov2 clip_vision_model siglip_vision_model",
        beit={"use_relative_position_bias": True},
        swin={"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 4},
    ),
    **_family(
        "AutoModelForImageClassification",
        _image_of_any_size,
        "",
        resnet={**_STAGES, "embedding_size": 8, "num_labels": 16},
        convnext={**_STAGES, "num_stages": 2, "patch_size": 4, "num_labels": 16},
    ),
    **_family("AutoModel", _waveform, "", wav2vec2=_WAVES, hubert=_WAVES, wavlm=_WAVES),
    **_family("AutoModel", _spectrogram, "", **{"audio-spectrogram-transformer": {"max_length": 24}}),
    **_family("AutoModelForSpeechSeq2Seq", _speech, "", whisper={"max_source_positions": 12}),
}


def _transformers_model(name):
    auto_class, _, special = TRANSFORMERS[name]
    defaults = transformers.AutoConfig.for_model(name)
    settings = {defaults.attribute_map.get(key, key): value for key, value in _TINY.items() if hasattr(defaults, key)}
    settings = {key: value for key, value in (settings | special).items() if value is not None}
    settings = {key: value for key, value in settings.items() if not _is_derived(defaults, key)}
    return getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(name, **settings))


def _is_derived(config, key):
    return isinstance(getattr(type(config), key, None), property)


class _Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layers, self.head = kind(WIDTH, 16, num_layers=2, batch_first=True, **options), nn.LazyLinear(8)
        self(torch.zeros(1, 1, WIDTH))

    def forward(self, x):
        outputs, state = self.layers(x)
        return self.head(outputs), state


def _steps(batch, length):
    return {"x": (torch.randn(batch, length, WIDTH), {0: BATCH, 1: LENGTH})}


def _vectors(*names, padding):
    def inputs(batch, length):
        given = {name: torch.randn(batch, length, WIDTH) for name in names}
        given[padding] = _tokens(batch, length)["attention_mask"] == 0
        return {name: (value, {0: BATCH, 1: LENGTH}) for name, value in given.items()}

    return inputs


_LAYER = {"d_model": WIDTH, "nhead": 4, "dim_feedforward": 48, "batch_first": True}
TORCH_LAYERS = {
    "nn.MultiheadAttention": (
        partial(nn.MultiheadAttention, WIDTH, 4, batch_first=True),
        _vectors("query", "key", "value", padding="key_padding_mask"),
    ),
    "nn.TransformerEncoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(**_LAYER, norm_first=True), 2),
        _vectors("src", padding="src_key_padding_mask"),
    ),
    "nn.Transformer": (
        partial(nn.Transformer, **_LAYER, num_encoder_layers=1, num_decoder_layers=1),
        _vectors("src", "tgt", padding="memory_key_padding_mask"),
    ),
    "nn.RNN": (partial(_Recurrent, nn.RNN, nonlinearity="relu"), _steps),
    "nn.GRU": (partial(_Recurrent, nn.GRU), _steps),
    "nn.LSTM": (partial(_Recurrent, nn.LSTM, bidirectional=True), _steps),
}
NAMES = (*TRANSFORMERS, *TORCH_LAYERS)


def examine(name, precision, backends):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        build, inputs = TORCH_LAYERS.get(name) or (partial(_transformers_model, name), TRANSFORMERS[name][1])
        return examine_model(build(), [inputs(*sizes) for sizes in ((2, 9), (3, 21), (1, 6))], precision, backends)


@torch.no_grad()
def examine_model(model, batches, precision, backends):
    """Each batch maps names to a tensor and its dynamic sizes. The first is the example, and the others are run."""
    deployed = tte.quantize(model.eval()) if precision == "fp8" else model.eval()
    shapes = {name: shape for name, (_, shape) in batches[0].items()}
    example, *others = map(_values, batches)
    export = partial(aot.export, deployed, kwargs=example, dynamic_shapes=shapes)
    outcomes = on_each_backend(export, partial(_check, model, deployed, others), backends)
    # Unlike an operator's sample, a model that is not captured is a failure.
    return {key: each._replace(kind=REFUSED) if each.kind == NOT_CAPTURED else each for key, each in outcomes.items()}


def _values(inputs):
    return {name: value for name, (value, _) in inputs.items()}


def _check(model, deployed, batches, run):
    """A last bit can tip an FP8 code, so a quantized model is held to eager FP8's own distance from float32."""
    for batch in batches:
        actual, eager, exact = (each(**batch) for each in (run, deployed, model))
        assert pytree.tree_structure(actual) == pytree.tree_structure(exact), "the results differ in structure"
        for got, same, wanted in zip(*map(pytree.tree_leaves, (actual, eager, exact)), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), "a result differs in shape or type"
            error, allowed = relative_error(got, wanted), 1e-4 + 1.25 * relative_error(same, wanted)
            assert error < allowed, f"the relative error is {error:.2g}, and {allowed:.2g} is allowed"
