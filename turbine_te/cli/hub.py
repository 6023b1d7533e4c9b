"""Works out example inputs and dynamic sizes for a transformers model."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

# Real words keep activations in their usual range, which matters to the comparison in FP8.
_TEXTS = (
    "The committee postponed its decision until the auditors had finished their report on last year's accounts.",
    "She missed the last train, and had to walk home through the snow.",
)
_ROWS, _TOKENS, _IMAGE_SIDE, _SAMPLES = 2, 16, 224, 16_000
_NO_LIMIT = 10**6  # tokenizers state a huge length when they know of none

Example = tuple[str, Tensor, dict[int, Any]]  # an argument's name, value and dynamic axes


def is_causal(model: Any) -> bool:
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def token_limit(model: Any, tokenizer: Any) -> int | None:
    """Relative positions set no limit, whatever the tokenizer says."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    return min(limit, getattr(tokenizer, "model_max_length", limit)) if limit and 0 < limit < _NO_LIMIT else None


def token_ids(model: Any, tokenizer: Any, limit: int | None) -> Tensor:
    """`[rows, tokens]`, of which each row is the start of a text."""
    if tokenizer is None:
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        ids = torch.randint(vocabulary, (_ROWS, _TOKENS), generator=torch.Generator().manual_seed(0))
    else:
        rows = [tokenizer(text, verbose=False).input_ids for text in _TEXTS]
        ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
    return ids[:, :limit].contiguous()


def prompt_ids(model: Any, tokenizer: Any, limit: int) -> Tensor:
    if tokenizer is None:
        return token_ids(model, None, None).reshape(1, -1)[:, :limit]
    return torch.tensor([tokenizer(" ".join(_TEXTS), verbose=False).input_ids[:limit]])


def examples(model: Any, tokenizer: Any, source: str, limit: int | None) -> list[Example]:
    """Empty if the model's main input is of a kind that is not known."""
    takes, main, batch = inspect.signature(model.forward).parameters, model.main_input_name, Dim("batch")
    found = list(_inputs(main, model, tokenizer, source, limit, batch))
    if not found:
        return []
    if main != "pixel_values" and "pixel_values" in takes and hasattr(model.config, "vision_config"):
        found += _inputs("pixel_values", model, tokenizer, source, limit, Dim("images"))
    if "decoder_input_ids" in takes:
        ids = token_ids(model, tokenizer, limit)
        found.append(("decoder_input_ids", ids, {0: batch, 1: Dim("decoder_length", max=limit)}))
    return sorted((each for each in found if each[0] in takes), key=lambda each: list(takes).index(each[0]))


def _inputs(kind: str, model: Any, tokenizer: Any, source: str, limit: int | None, batch: Any) -> Iterator[Example]:
    config, random = model.config, torch.Generator().manual_seed(0)
    if kind == "input_ids":
        ids, axes = token_ids(model, tokenizer, limit), {0: batch, 1: Dim("length", max=limit)}
        (mask := torch.ones_like(ids))[-1, -(ids.shape[1] // 4 + 1) :] = 0
        yield from ((kind, ids, axes), ("attention_mask", mask, axes))
        if "token_type_ids" in getattr(tokenizer, "model_input_names", ()):
            yield "token_type_ids", torch.zeros_like(ids), axes
    elif kind == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        coarse = torch.randn(_ROWS, getattr(vision, "num_channels", 3), 14, 14, generator=random)
        pixels = torch.nn.functional.interpolate(coarse, _image_size(vision, source), mode="bilinear")
        yield kind, pixels.to(model.dtype), {0: batch}
    elif kind == "input_values":
        sound = torch.randn(_ROWS, _SAMPLES, generator=random)
        yield kind, sound.to(model.dtype), {0: batch, 1: Dim.AUTO}
    elif kind == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        spectra = torch.randn(_ROWS, config.num_mel_bins, 2 * config.max_source_positions, generator=random) / 2
        yield kind, spectra.to(model.dtype), {0: batch}


def _image_size(config: Any, source: str) -> tuple[int, int]:
    """That of what the model's own preprocessor makes, if that has one size."""
    from transformers.utils.hub import cached_file

    path = source and cached_file(source, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False)
    settings = json.loads(Path(path).read_bytes()) if path else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    for size in (crop, settings.get("size"), getattr(config, "image_size", None)):
        if isinstance(size, dict) and "height" in size:
            return size["height"], size["width"]
        if isinstance(size, int | list | tuple):
            return (size, size) if isinstance(size, int) else (size[0], size[1])
    return _IMAGE_SIDE, _IMAGE_SIDE
