"""Checks hub models against transformers' own `generate`, which takes minutes: `pytest tests/llm/pretrained.py`."""

import pytest
import torch
import transformers

import turbine_te as tte
from tests.llm.test_generate import greedy
from tests.support import relative_error
from turbine_te import llm

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once", "Three reasons to learn a second language:\n1."]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_64_greedy_tokens_are_transformers_own(tmp_path, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    expected, exported = [greedy(model, prompt, 64) for prompt in prompts], llm.export(model, max_length=128)
    exported.compile(tmp_path / "model.vmfb")
    exported.save_onnx(tmp_path / "model.onnx")
    for file in ("model.vmfb", "model.onnx"):
        run = tte.load(tmp_path / file)
        assert [list(llm.generate(run, prompt, 64)) for prompt in prompts] == expected
        ids = torch.tensor([prompts[1] + expected[1]])
        run.reset()
        *_, last = (run.prefill(piece) for piece in ids.split(9, 1))
        run.reset()
        assert relative_error(last, run.prefill(ids)) < 1e-5
