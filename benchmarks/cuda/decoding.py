"""Times greedy decoding by turns. Each token reaches the host before the next is begun, as when text is streamed."""

import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cuda.llama import Llama, PlainLlama, RoundedLlama
from benchmarks.cuda.speed import OURS, load_with, report
from benchmarks.cuda.trials import worst_error
from benchmarks.cuda.workloads import in_fp8

FILE = "llama.vmfb"
_CHECKED_TOKENS = 4
_WARM_ROUNDS = 1  # in which torch compiles and records its graphs
_MOST_ERROR = 1.5  # times that of the same rounding in torch


def time_decoding(folder: Path, rounds: int) -> bool:
    shape = Llama()
    weights = shape.weights("cuda")
    return compare(shape, weights, load_with(folder / FILE, in_fp8(weights, shape.products)), rounds, compiled=True)


def compare(shape: Llama, weights: Mapping[str, torch.Tensor], ours: Any, rounds: int, *, compiled: bool) -> bool:
    """Returns whether our logits are about as close to those of float32 as FP8 allows."""
    exact, passed = {name: each.float() for name, each in weights.items()}, True
    for context in shape.contexts:
        capacity = context + shape.tokens
        ids = torch.randint(shape.vocabulary, (1, context + _CHECKED_TOKENS), device=exact["model.norm.weight"].device)
        engines = {OURS: ours, "eager, bfloat16": PlainLlama(shape, weights, capacity, compiled=False)}
        if compiled:
            engines["torch.compile, bfloat16, graphs"] = PlainLlama(shape, weights, capacity, compiled=True)
        expected = _logits(PlainLlama(shape, exact, capacity, compiled=False), ids)
        floor = _logits(RoundedLlama(shape, weights, capacity, compiled=False), ids)
        errors = {key: worst_error([_logits(engine, ids)], [expected]) for key, engine in engines.items()}
        if not errors[OURS] <= (allowed := _MOST_ERROR * worst_error([floor], [expected])):
            print(f"FAILED decoding: the logits err by {errors[OURS]:.1e}, and may by {allowed:.1e}")
            passed = False

        turns = {key: (engine, ids[:, :context]) for key, engine in engines.items()}
        turns[f"{OURS}, NumPy as in generate"] = ours, ids[:, :context].numpy(force=True)
        times = [
            {key: _round(*turn, shape.tokens) for key, turn in turns.items()} for _ in range(_WARM_ROUNDS + rounds)
        ]
        medians = {key: statistics.median(each[key] for each in times[_WARM_ROUNDS:]) for key in turns}
        notes = {key: f"{1 / each:5.0f} tokens/s" for key, each in medians.items()}
        notes |= {key: f"{notes[key]}, error {error:.1e}" for key, error in errors.items()}
        report(f"FP8 Llama, a token after {context}", medians, notes)
    return passed


def _logits(engine: Any, ids: torch.Tensor) -> torch.Tensor:
    """After the prompt, and after each of the last tokens."""
    engine.reset()
    first = engine.prefill(ids[:, :-_CHECKED_TOKENS]).cpu()
    tokens = [ids.new_tensor([[token]]) for token in ids[0, -_CHECKED_TOKENS:].tolist()]
    return torch.cat([first, *(engine.decode(token).cpu() for token in tokens)])


def _round(engine: Any, prompt: Any, tokens: int) -> float:
    """The median seconds for a token."""
    engine.reset()
    logits, times = engine.prefill(prompt), []
    for _ in range(tokens):
        token = (logits.astype(np.float32) if isinstance(logits, np.ndarray) else logits).argmax(-1)[None]
        token.item()
        times.append(time.perf_counter())
        logits = engine.decode(token)
    return float(np.median(np.diff(times)))
