"""Conversations with an `llm.export` model. CI has them with Triton's interpreter, and `benchmarks.cuda` with a GPU."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import turbine_te as tte
from benchmarks.cuda.trials import Trial, worst_error
from tests.llm.test_export import VOCABULARY, evicted, make

CAPACITY = 80


@dataclass
class Conversation:
    model: nn.Module
    reference: nn.Module | None = None  # in float32, if the model is not: it must be about as far from it as eager is

    def export(self):
        return tte.llm.export(self.model, max_length=CAPACITY)

    def trials(self):
        ids = torch.randint(VOCABULARY, (1, CAPACITY))
        exact, rounded = (each(ids).logits[0] for each in (self.reference or self.model, self.model))
        tolerance = 1.5 * worst_error([rounded], [exact]) if self.reference else 2e-5

        def step(start, stop):
            entry = "decode" if stop == start + 1 else "prefill"
            return Trial([ids[:, start:stop]], [exact[stop - 1 : stop]], tolerance, entry=entry)

        def refused(entry, tokens, reason):
            return Trial([tokens], [], 0, entry=entry, refusal=reason)

        trials = [step(0, 1), step(1, 70), step(70, 71), refused("prefill", ids[:, :10], "max_length")]
        trials += [refused("decode", torch.tensor([[VOCABULARY]]), "out of range"), step(71, 79), step(79, 80)]
        trials += [refused("decode", ids[:, :1], "max_length")]
        if hasattr(self.model, "model") and not self.reference:
            # It keeps the last slot, which shows that the refused token was written nowhere.
            after = self.model(ids[:, :1], cache=evicted(self.model, ids, 4, 30)).logits[0]
            trials += [Trial([4, 30], [], 0, entry="evict"), Trial([ids[:, :1]], [after], 1e-4, entry="decode")]
        return [*trials, Trial([], [], 0, entry="reset"), step(0, 1)]


def in_float32(kind, **options):
    return Conversation(make(kind, **options))


def in_fp8():
    model = make("llama", num_hidden_layers=1, hidden_size=64)
    return Conversation(tte.quantize(copy.deepcopy(model).bfloat16()), reference=model)


CONVERSATIONS = {
    "llm FP8 llama": in_fp8,
    "llm gemma2": partial(in_float32, "gemma2"),  # a window and a soft cap
    "llm gpt2": partial(in_float32, "gpt2", n_layer=1, num_hidden_layers=1, n_positions=CAPACITY),  # nothing rotary
}
