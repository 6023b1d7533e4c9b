"""`llm.export`: a causal language model and its cache, as a `CompiledModule`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turbine_te import aot
from turbine_te.aot import AbstractIndex, AbstractTensor
from turbine_te.errors import ExportError, UsageError
from turbine_te.llm.adapter import AttentionCall, adapted, last_logits
from turbine_te.llm.rotations import Rotation, find_rotations, fix_frequencies, frequency_tables
from turbine_te.ops.cache import attend_to_cache, move_cache, position_for, write_cache
from turbine_te.runtime.manifest import LanguageModel

_PROBE_TOKENS, _PROBE_OFFSET = 4, 59


def export(model: Any, *, max_length: int, external_params: bool = False) -> aot.ExportOutput:
    """Exports a transformers causal language model, quantized or not, with a cache of `max_length` tokens.

    The entry points are `prefill(ids)`, `decode(ids)`, `reset()`, `evict(keep_first, keep_last)` and `length()`.
    """
    if not isinstance(max_length, int) or isinstance(max_length, bool) or max_length < 2:
        raise UsageError(f"max_length must be an integer from 2 up, but got {max_length!r}")
    twin = adapted(model)
    if on_meta := [name for name, each in twin.named_parameters() if each.is_meta]:
        raise UsageError(
            f"'{on_meta[0]}' is on the meta device, and llm.export has to run the model to learn its layers"
        )
    fix_frequencies(twin, max_length)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", max_length)
    if not frequency_tables(twin) and max_length > limit:
        raise UsageError(f"max_length is {max_length}, but the model has only {limit} positions")

    layers, rotations = _probe(twin, 0), None
    if frequency_tables(twin):
        keys = ([each.key for each in calls] for calls in (layers, _probe(twin, _PROBE_OFFSET)))
        rotations = find_rotations(twin, *keys, _PROBE_OFFSET)  # type: ignore[call-arg,arg-type]
    exported = aot.export(_with_cache(twin, layers, rotations, max_length), external_params=external_params)
    exported.program.language_model = LanguageModel(max_length, _end_ids(model), can_evict=rotations is not None)
    return exported


def _probe(model: Any, offset: int) -> list[AttentionCall]:
    """What each layer's attention gets for a short text. Giving each query its own value spares the model a cache."""
    calls: list[AttentionCall] = []

    def attend(call: AttentionCall) -> Tensor:
        calls.append(call)
        return call.value.repeat_interleave(call.query.shape[2] // call.key.shape[2], 2)

    # Scales that follow the data must not learn from this.
    state = {name: each.clone() for name, each in model.named_buffers() if name.endswith(("_scale", "_amax_history"))}
    positions = torch.arange(_PROBE_TOKENS, device=model.device)
    try:
        with torch.no_grad():
            last_logits(model, positions[None] + 1, positions + offset, attend)
    except (TypeError, AttributeError) as error:
        raise ExportError(f"{type(model).__name__} cannot be run with a cache of ours: {error}") from error
    finally:
        for name, value in state.items():
            model.get_buffer(name).copy_(value)
    return calls


def _with_cache(
    model: Any, layers: Sequence[AttentionCall], rotations: Sequence[Rotation] | None, capacity: int
) -> Any:
    def slots(example: Tensor) -> AbstractTensor:
        return AbstractTensor(1, capacity, *example.shape[2:], dtype=example.dtype)

    def append(self: Any, ids: Tensor) -> Tensor:
        if (tokens := ids.shape[1]) == 0:
            raise UsageError("it needs at least one token")
        position: Any = position_for(self.filled.tensor, tokens, capacity).item()
        torch._check(position >= 0)

        def attend(call: AttentionCall) -> Tensor:
            self.keys[call.layer] = keys = write_cache(self.keys[call.layer], call.key, position)
            self.values[call.layer] = values = write_cache(self.values[call.layer], call.value, position)
            return attend_to_cache(call.query, keys, values, position, call.scale, call.window, call.soft_cap)

        logits = last_logits(model, ids, torch.arange(tokens) + position, attend)
        self.filled = position + tokens
        return logits

    class LanguageModule(aot.CompiledModule, export_name="module"):
        keys = aot.export_global_tree([slots(each.key) for each in layers], mutable=True)
        values = aot.export_global_tree([slots(each.value) for each in layers], mutable=True)
        filled = aot.export_global(AbstractIndex, mutable=True)

        def prefill(self: Any, ids: Any = AbstractTensor(1, None, dtype=torch.int64)) -> Tensor:
            return append(self, ids)

        def decode(self: Any, ids: Any = AbstractTensor(1, 1, dtype=torch.int64)) -> Tensor:
            return append(self, ids)

        def reset(self: Any) -> None:
            self.filled = 0

        def length(self: Any) -> Any:
            return self.filled

        def evict(self: Any, keep_first: Any = AbstractIndex, keep_last: Any = AbstractIndex) -> None:
            _evict(self, keep_first, keep_last, rotations)

    return LanguageModule


def _evict(self: Any, keep_first: Any, keep_last: Any, rotations: Sequence[Rotation] | None) -> None:
    counts_fit = (keep_first.tensor >= 0) & (keep_last.tensor >= 0)
    torch._assert_async(counts_fit, "keep_first and keep_last cannot be negative")
    if rotations is None:
        torch._assert_async(~counts_fit, "this model has no rotary positions, so its cache cannot be evicted")
        return
    length = self.filled.tensor
    first = keep_first.tensor.clamp(min=0).minimum(length)
    last = keep_last.tensor.clamp(min=0).minimum(length - first)
    move, steps = torch.stack([first, length - last, last]), (first + last - length).float()
    angles = {each: each.angles(steps) for each in rotations}
    for layer, rotation in enumerate(rotations):
        self.keys[layer] = move_cache(self.keys[layer], move, angles[rotation], rotation.interleaved)
        self.values[layer] = move_cache(self.values[layer], move)
    self.filled = first + last


def _end_ids(model: Any) -> list[int]:
    ids = getattr(model.generation_config, "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
