"""Pretrained models from the hub, unmodified, with dynamic batch and length."""

import pytest
import torch
import transformers
from torch.export import Dim

import turbine_te as tte
from tests.support import relative_error

SENTENCES = [
    "A man is playing a guitar on the street.",
    "The committee postponed its decision until the auditors had finished their report on last year's accounts.",
    "Rain.",
    "How do I reset my password?",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "She missed the last train and had to walk home through the snow.",
    "Two dogs are running across a field.",
    "Interest rates rose for the third time this year, and markets fell sharply on the news.",
]
SHAPE = {0: Dim("batch"), 1: Dim("length", max=512)}


@pytest.fixture(scope="module", params=["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"])
def encoder(request):
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    return transformers.AutoModel.from_pretrained(request.param).eval(), lambda texts: dict(
        tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    )


def export(deploy, model, example, **options):
    run = deploy(model, kwargs=example, dynamic_shapes=dict.fromkeys(example, SHAPE), **options)
    assert len(run.manifest.entry_points[0].variants) == 1
    return run


def pooled(output, batch):
    mask = batch["attention_mask"].unsqueeze(-1)
    return (output.last_hidden_state * mask).sum(1) / mask.sum(1)


@pytest.mark.sampled(one_in=2)
def test_float32_matches_eager(deploy, encoder):
    model, tokenize = encoder
    run = export(deploy, model, tokenize(SENTENCES[:1]))
    batches = [tokenize(SENTENCES), tokenize(SENTENCES[2:3]), tokenize([" ".join(SENTENCES * 9)])]
    batches += [{name: value[:rows, :1] for name, value in batches[0].items()} for rows in (1, 3)]
    for batch in batches:
        actual, expected = run(**batch), model(**batch)
        assert type(actual) is type(expected)
        assert relative_error(actual.last_hidden_state, expected.last_hidden_state) < 1e-4
        assert relative_error(actual.pooler_output, expected.pooler_output) < 1e-4


@pytest.mark.sampled(one_in=2)
def test_fp8_keeps_the_embeddings(deploy, encoder):
    model, tokenize = encoder
    fp8, batch = tte.quantize(model), tokenize(SENTENCES)
    run = export(deploy, fp8, tokenize(SENTENCES[:1]), external_params=True)
    expected = pooled(model(**batch), batch)
    compiled, eager = (pooled(each(**batch), batch) for each in (run, fp8))
    assert torch.cosine_similarity(compiled, expected).mean() >= 0.995
    assert relative_error(compiled, expected) < 1.25 * relative_error(eager, expected)


def test_a_decoder_at_every_small_size(deploy):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=50, num_key_value_heads=2, use_cache=False, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    run = deploy(model, torch.randint(50, (1, 5)), dynamic_shapes=(SHAPE,))
    for shape in [(1, 1), (3, 1), (1, 40), (2, 7)]:
        ids = torch.randint(50, shape)
        assert relative_error(run(ids).logits, model(ids).logits) < 1e-4


@pytest.mark.slow
def test_a_pretrained_decoder_in_float32_and_fp8(deploy):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(SENTENCES), return_tensors="pt").input_ids
    fp8, expected = tte.quantize(model), model(ids).logits
    runs = [deploy(each, ids) for each in (model, fp8)]
    compiled, compiled_fp8 = (run(ids).logits for run in runs)
    for reference in (None, model):
        assert tte.compare(fp8, runs[1], args=(ids,), reference=reference).passed
    assert relative_error(compiled, expected) < 1e-4
    # A last bit can tip a code, so FP8 is held to eager FP8's own distance from float32.
    assert relative_error(compiled_fp8, expected) < 1.25 * relative_error(fp8(ids).logits, expected)
