import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import turbine_te as tte
from tests.llm.test_export import CAPACITY, evicted, make
from tests.support import mlp
from turbine_te import llm
from turbine_te.errors import InputError
from turbine_te.llm.generation import Sampler

PROMPT = [5, 9, 3, 17]


@pytest.fixture(scope="module")
def path(artifacts):
    llm.export(make("llama"), max_length=CAPACITY).compile(path := next(artifacts).with_suffix(".vmfb"))
    return path


def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return tokens[0, len(prompt) :].tolist()


def test_greedy_tokens_are_transformers_own_and_end_where_its_do(path):
    model, run = make("llama"), tte.load(path)
    expected = greedy(model, PROMPT, 30)
    assert run.manifest.language_model.end_ids == [2]
    for prompt in (PROMPT, np.array([PROMPT], np.int32), torch.tensor(PROMPT)):
        assert list(llm.generate(run, prompt, max_new_tokens=30)) == expected
    assert list(llm.generate(run, PROMPT, stop_ids=[expected[5]])) == greedy(
        model, PROMPT, 30, eos_token_id=expected[5]
    )
    first = list(llm.generate(run, PROMPT, 3))
    assert first + list(llm.generate(run, first[-1:], 3, reset=False)) == expected[:6]


def test_it_needs_neither_torch_nor_the_compiler(path):
    code = f"""
import sys
from turbine_te.llm import generate
print(list(generate(sys.argv[1], {PROMPT}, 5)), [name for name in ("torch", "iree.compiler") if name in sys.modules])"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == f"{greedy(make('llama'), PROMPT, 5)} []"


def test_it_evicts_only_when_asked_to(path):
    model, run, tokens = make("llama"), tte.load(path), []
    with pytest.raises(InputError, match="max_length"):
        for token in llm.generate(run, PROMPT, None, stop_ids=[]):
            tokens.append(token)
    assert len(tokens) == CAPACITY - len(PROMPT) + 1
    *same, last = llm.generate(run, PROMPT, len(tokens) + 1, stop_ids=[], evict=(2, 20))
    cache = evicted(model, torch.tensor([PROMPT + tokens[:-1]]), 2, 20)
    assert (same, last) == (tokens, model(torch.tensor([tokens[-1:]]), cache=cache).logits.argmax().item())
    assert len(list(llm.generate(run, PROMPT * 40, 3, stop_ids=[], evict=(2, 20)))) == 3


def test_memory_stays_flat_over_thousands_of_tokens(path):
    stream = llm.generate(path, PROMPT, None, temperature=1.0, seed=0, stop_ids=[], evict=(4, 24))

    def resident_after(count):
        for _ in range(count):
            next(stream)
        with open("/proc/self/statm") as file:  # noqa: PTH123
            return int(file.read().split()[1]) * resource.getpagesize()

    early = resident_after(500)
    assert resident_after(4500) - early < 2**21


def test_a_seed_repeats_its_sample(path):
    run = tte.load(path)
    first, again, other = (
        list(llm.generate(run, PROMPT, 20, temperature=1.0, seed=seed, stop_ids=[])) for seed in (1, 1, 2)
    )
    assert first == again != other


@given(
    st.integers(0, 99),
    st.sampled_from([0.5, 1.0, 2.0]),
    st.sampled_from([None, 1, 3, 20]),
    st.sampled_from([0.3, 0.8, 1.0]),
)
def test_samples_follow_the_distribution_that_transformers_leaves(seed, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).normal(size=8).astype(np.float32)
    scores = torch.from_numpy(logits)[None] / temperature
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 8)(None, scores))
    expected, sampler = scores[0].softmax(0).numpy(), Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
    found = np.bincount([sampler(logits) for _ in range(1500)], minlength=8) / 1500
    assert not found[expected == 0].any()
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": []}, "one sequence"),
        ({"ids": [[1], [2]]}, "one sequence"),
        ({"ids": "text"}, "one sequence"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"evict": (24, 24)}, f"under {CAPACITY}"),
    ],
)
def test_bad_arguments_are_refused_at_once(path, options, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(path, **{"ids": PROMPT} | options)


def test_another_artifact_is_refused(build_onnx):
    with pytest.raises(ValueError, match=r"llm\.export"):
        llm.generate(build_onnx(mlp(), torch.ones(8)), PROMPT)
