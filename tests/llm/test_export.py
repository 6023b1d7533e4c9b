import copy
import inspect
from functools import cache

import pytest
import torch
import transformers

import turbine_te as tte
from tests.support import relative_error
from turbine_te import llm
from turbine_te.errors import InputError

VOCABULARY, CAPACITY = 50, 48
SMALL = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = SMALL | {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 3, "long_factor": [4.0] * 3, "partial_rotary_factor": 0.5}
MODELS = {
    "llama": DECODER,
    "qwen2": DECODER | MIXED | {"use_sliding_window": True},
    "qwen3": DECODER | {"head_dim": 20},
    "mistral": DECODER | {"sliding_window": 19},
    "gemma": DECODER | {"head_dim": 32, "num_key_value_heads": 1},
    "gemma2": DECODER | MIXED | {"head_dim": 16, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": DECODER | MIXED | {"head_dim": 16},
    "phi3": DECODER | {"original_max_position_embeddings": 64, "max_position_embeddings": 256, "rope_parameters": LONG},
    "cohere": DECODER,
    "gpt2": SMALL | {"n_embd": 32, "n_head": 2, "n_positions": CAPACITY, "scale_attn_by_inverse_layer_idx": True},
}


def make(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(MODELS.get(kind, {})) | options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@cache
def exported(kind):
    return llm.export(make(kind), max_length=CAPACITY)


@pytest.fixture(params=["vmfb", "onnx"])
def save(request, artifacts):
    def run(output, **options):
        path = next(artifacts).with_suffix(f".{request.param}")
        output.compile(path, **options) if request.param == "vmfb" else output.save_onnx(path)
        return tte.load(path)

    return run


def feed(run, ids, pieces):
    """The logits at the end of each piece."""
    return torch.cat([(run.decode if piece.shape[1] == 1 else run.prefill)(piece) for piece in ids.split(pieces, 1)])


def evicted(model, ids, keep_first, keep_last):
    """Eager's own cache, with its middle cut out and the later keys turned back by the model's own rotary code."""
    layers, dropped = (
        model(ids, use_cache=True, cache=transformers.DynamicCache())[1],
        ids.shape[1] - keep_first - keep_last,
    )
    module, rotary = inspect.getmodule(model), model.model.rotary_emb
    for number, layer in enumerate(layers.layers):
        kind = [model.config.layer_types[number]] if isinstance(rotary.rope_type, dict) else []
        cos, sin = (
            each / getattr(rotary, "attention_scaling", 1)
            for each in rotary(layer.keys, torch.tensor([[-dropped]]), *kind)
        )
        moved = layer.keys[:, :, keep_first + dropped :]
        layer.keys = torch.cat(
            [layer.keys[:, :, :keep_first], module.apply_rotary_pos_emb(moved, moved, cos, sin)[1]], 2
        )
        layer.values = torch.cat([layer.values[:, :, :keep_first], layer.values[:, :, keep_first + dropped :]], 2)
    return layers


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sampled(one_in=2)
def test_pieces_and_evictions_match_eager(save, kind):
    model, run, ids = make(kind), save(exported(kind)), torch.randint(VOCABULARY, (1, CAPACITY))
    pieces = [3, 1, 1, 35, 1, 6, 1]
    expected = model(ids).logits[0, torch.tensor(pieces).cumsum(0) - 1]
    assert relative_error(feed(run, ids, pieces), expected) < 1e-5
    run.reset()
    assert relative_error(torch.cat([run.prefill(ids[:, :1]), run.prefill(ids[:, 1:])])[1], expected[-1]) < 1e-5
    if kind == "gpt2":
        with pytest.raises(InputError, match="no rotary positions"):
            run.evict(4, 8)
        return
    assert run.manifest.runtime != "iree" or run.manifest.kernels["decoding"] == 2
    for keep_first, keep_last in ((4, 40), (0, 3), (5, 0)):
        run.reset()
        run.prefill(ids)
        run.evict(keep_first, keep_last)
        assert run.length() == keep_first + keep_last
        wanted = model(ids[:, :3], cache=evicted(model, ids, keep_first, keep_last)).logits[0, 1:]
        assert relative_error(feed(run, ids[:, :3], [2, 1]), wanted) < 1e-4


def test_a_refused_call_leaves_the_cache(save):
    model, run, ids = make("llama"), save(exported("llama")), torch.randint(VOCABULARY, (1, CAPACITY))
    run.prefill(ids[:, :40])
    for call, message in [
        (lambda: run.prefill(ids[:, :9]), f"max_length={CAPACITY}"),
        (lambda: run.prefill(torch.cat([ids, ids], 1)), f"max_length={CAPACITY}"),
        (lambda: run.prefill(ids[:, :0]), "at least one token"),
        (lambda: run.decode(torch.tensor([[VOCABULARY]])), "out of range"),
        (lambda: run.evict(-1, 3), "negative"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    run.evict(30, 30)  # nothing lies between them
    assert relative_error(run.prefill(ids[:, 40:]), model(ids).logits[:, -1]) < 1e-5
    with pytest.raises(InputError, match="max_length"):
        run.decode(ids[:, :1])
    assert run.length() == CAPACITY


def test_the_cache_has_the_model_s_type_and_the_model_is_left_alone(save):
    model, ids = make("mistral").bfloat16(), torch.randint(VOCABULARY, (1, 30))
    before = model.config.to_dict(), model.config._attn_implementation
    run = save(llm.export(model, max_length=CAPACITY, external_params=True))
    assert (model.config.to_dict(), model.config._attn_implementation) == before
    assert {each.dtype for each in run.manifest.tensors if each.mutable and each.shape} == {"bfloat16"}
    assert {each.names[0] for each in run.manifest.tensors if each.external} == set(model.state_dict())
    exact, rounded = (each(ids).logits[0, [24, 28, 29]] for each in (copy.deepcopy(model).float(), model))
    assert relative_error(feed(run, ids, [25, 4, 1]), exact) < 1.5 * relative_error(rounded, exact)


@pytest.mark.parametrize(
    ("model", "length", "message"),
    [
        (lambda: make("phi3"), 65, "max_length=64 or less"),
        (
            lambda: make("llama", max_position_embeddings=32, rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
            33,
            "32 or less",
        ),
        (lambda: make("gpt2"), CAPACITY + 1, f"only {CAPACITY} positions"),
        (lambda: make("bloom", **SMALL), 8, "Bloom"),
        (lambda: make("llama").model, 8, "causal language model"),
        (lambda: make("llama"), 0, "max_length"),
    ],
)
def test_what_the_cache_cannot_reproduce_is_refused(model, length, message):
    with pytest.raises(tte.TurbineError, match=message):
        llm.export(model(), max_length=length)
