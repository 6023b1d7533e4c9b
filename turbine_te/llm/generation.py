"""`llm.generate`: streams tokens from an artifact that `llm.export` made."""

import numbers
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from turbine_te.errors import InputError, UsageError
from turbine_te.runtime import arrays
from turbine_te.runtime.arrays import Array
from turbine_te.runtime.manifest import LanguageModel
from turbine_te.runtime.model import LoadedModel, load


def generate(
    artifact: LoadedModel | str | os.PathLike[str],
    ids: Any,
    max_new_tokens: int | None = 256,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop_ids: Sequence[int] | None = None,
    evict: tuple[int, int] | None = None,
    reset: bool = True,
) -> Iterator[int]:
    """Yields each new token, up to and including one that ends the sequence.

    Args:
        artifact: A loaded model, or its path.
        ids: The prompt: a list, an array or a tensor of one sequence.
        max_new_tokens: None for no limit.
        temperature: 0 takes the likeliest token; above that, tokens are sampled.
        top_k: Sample among so many of the likeliest.
        top_p: Sample among the fewest of the likeliest whose probabilities add up to this.
        seed: Makes sampling repeatable.
        stop_ids: Replaces the model's end-of-sequence ids.
        evict: `(keep_first, keep_last)`, to evict with whenever the cache is full. Without it, that is an error.
        reset: Empty the cache first. Otherwise the prompt follows what it holds, which lacks the last token yielded.
    """
    run = load(artifact) if isinstance(artifact, str | os.PathLike) else artifact
    if not isinstance(run, LoadedModel) or (model := run.manifest.language_model) is None:
        raise UsageError("generate needs an artifact that turbine_te.llm.export made")
    if max_new_tokens is not None and not _is_count(max_new_tokens, 0):
        raise UsageError(f"max_new_tokens must be None or an integer from 0 up, but got {max_new_tokens!r}")
    sampler = Sampler(temperature, top_k, top_p, np.random.default_rng(seed))
    prompt, stops = _prompt(ids), set(model.end_ids if stop_ids is None else stop_ids)
    _check_eviction(model, evict)

    def stream() -> Iterator[int]:
        if reset:
            run["reset"]()
        pending, length, count = prompt, run["length"](), 0
        while count != max_new_tokens:
            while pending.size:
                if evict and length == model.max_length:
                    run["evict"](*evict)
                    length = sum(evict)
                piece, pending = np.split(pending, [model.max_length - length if evict else pending.size], axis=1)
                logits = run["decode" if piece.size == 1 else "prefill"](piece)
                length += piece.size
            yield (token := sampler(logits[0]))
            if token in stops:
                return
            pending, count = np.array([[token]], np.int64), count + 1

    return stream()


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float
    random: np.random.Generator

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, numbers.Real) or not 0 <= self.temperature < np.inf:
            raise UsageError(f"temperature must be a number from 0 up, but got {self.temperature!r}")
        if self.top_k is not None and not _is_count(self.top_k, 1):
            raise UsageError(f"top_k must be None or an integer from 1 up, but got {self.top_k!r}")
        if not isinstance(self.top_p, numbers.Real) or not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, but got {self.top_p!r}")

    def __call__(self, logits: Array) -> int:
        best = int((logits := logits.astype(np.float32, copy=False)).argmax())
        if not np.isfinite(logits[best]):
            raise InputError("the model gave logits that are not finite")
        if not self.temperature:
            return best
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k - 1)[: self.top_k]
        if self.top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        with np.errstate(over="ignore"):
            totals = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature).cumsum()
        last = np.searchsorted(totals, self.top_p * totals[-1])
        return int(tokens[np.searchsorted(totals, self.random.random() * totals[last], side="right")])


def _prompt(ids: Any) -> Array:
    array = np.asarray(arrays.from_torch(ids) if arrays.is_torch_tensor(ids) else ids)
    if not array.size or array.dtype.kind not in "iu" or array.shape[:-1] not in ((), (1,)):
        raise UsageError(
            f"ids must be one sequence of one or more integers, but got {array.dtype} of shape {list(array.shape)}"
        )
    return array.astype(np.int64).reshape(1, -1)


def _check_eviction(model: LanguageModel, evict: Any) -> None:
    if evict is None:
        return
    if not model.can_evict:
        raise UsageError("this model has no rotary positions, so its cache cannot be evicted")
    is_pair = isinstance(evict, tuple | list) and len(evict) == 2 and all(_is_count(each, 0) for each in evict)
    if not is_pair or sum(evict) >= model.max_length:
        raise UsageError(
            f"evict must be (keep_first, keep_last), adding up to under {model.max_length}, but got {evict!r}"
        )


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least
