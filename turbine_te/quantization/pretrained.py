"""`from_pretrained`: a Hugging Face model, with the codes and scales of an FP8 checkpoint kept as they are."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from turbine_te.errors import ArtifactError, UsageError
from turbine_te.nn.product import E4M3
from turbine_te.ops.blocks import scale_shape
from turbine_te.quantization.layouts import Layout, read_layout
from turbine_te.quantization.linear import QuantizedLinear, linear_weight
from turbine_te.recipe import CheckpointRecipe

_INDEX = "model.safetensors.index.json"
_LAYER_PARTS = ("weight", "bias")


def from_pretrained(name_or_folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None) -> Any:
    """Loads a model as the class that its config names, in eval mode. No code from the repository is run.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder.
        dtype: The type of all that is not FP8. By default, the checkpoint's own.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise UsageError("from_pretrained needs transformers", remedy="install turbine-te[hf]") from error

    source = os.fspath(name_or_folder)
    config = _load(f"the config of '{source}'", transformers.AutoConfig, source)
    # A config may name a kernel on the hub for these, which transformers would download and run.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if model_class is None or (config.architectures and not is_model):
        raise ArtifactError(f"'{source}' is a {config.architectures[0]}, which is not one of transformers' models")
    settings, side_file = vars(config).pop("quantization_config", None), _read_json(source, "hf_quant_config.json")
    if settings is None and side_file is None:
        has_safetensors = _find(source, "model.safetensors") or _find(source, _INDEX)
        if has_safetensors and any(tensor.dtype == E4M3 for tensor in _read_tensors(source).values()):
            raise ArtifactError(
                f"'{source}' has FP8 weights, but no quantization config that says how they are scaled",
                remedy="if turbine_te saved it, build and quantize the model in the same way, and call load_state_dict",
            )
        return _load(f"'{source}'", model_class, source, config=config, dtype=dtype or "auto").eval()

    layout, tensors = read_layout(settings, side_file), _read_tensors(source)
    dtype = dtype or config.dtype or torch.float32
    layers = _take_fp8_layers(tensors, dtype)
    by_address = {tensors[f"{name}.weight"].data_ptr(): name for name in layers}
    model, report = _load(
        f"'{source}'", model_class, None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ArtifactError(f"'{source}' lacks the tensors {', '.join(sorted(report['missing_keys']))}")
    if unused := sorted(key for key in report["unexpected_keys"] if "scale" in key):
        raise ArtifactError(f"'{source}' has scales that are not supported: {', '.join(unused[:4])}")
    # transformers renames the tensors of some models, so each placeholder is followed to its layer.
    homes = {
        by_address.get(layer.weight.data_ptr()): name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    }
    for name, parts in layers.items():
        _install(model, name, homes.get(name, name), parts, layout)
    if model.can_generate() and (generation := _read_json(source, "generation_config.json")) is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    model.config.name_or_path = source
    return model.eval()


def _load(what: str, kind: Any, source: str | None, **options: Any) -> Any:
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # transformers refuses a file or a setting in any number of ways
        problem = f"transformers does not know {error}" if isinstance(error, KeyError) else error
        raise ArtifactError(f"cannot load {what}: {problem}") from error


def _find(source: str, name: str) -> Path | None:
    from transformers.utils.hub import cached_file

    found = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return None if found is None else Path(found)


def _read_json(source: str, name: str) -> Any:
    path = _find(source, name)
    try:
        return path and json.loads(path.read_bytes())
    except ValueError as error:
        raise ArtifactError(f"'{path}' is not valid JSON: {error}") from error


def _read_tensors(source: str) -> dict[str, Tensor]:
    index = _read_json(source, _INDEX)
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]:
        path = _find(source, name)
        if path is None:
            raise ArtifactError(f"'{source}' has no file {name}")
        try:
            tensors.update(load_file(path))
        except safetensors.SafetensorError as error:
            raise ArtifactError(f"'{path}' is damaged: {error}") from error
    return tensors


def _take_fp8_layers(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, dict[str, Tensor]]:
    """Moves each FP8 layer's codes and scales out, and leaves transformers a weight that takes no memory."""
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.dtype == E4M3:
            layers[key.removesuffix(".weight")] = {"weight": tensor}
            tensors[key] = torch.zeros((), dtype=dtype).expand(tensor.shape)
    for key, tensor in list(tensors.items()):
        name, _, part = key.rpartition(".")
        if name in layers and part not in _LAYER_PARTS:
            layers[name][part] = tensors.pop(key)
        elif tensor.is_floating_point() and tensor.itemsize == 1:
            raise ArtifactError(f"'{key}' is {tensor.dtype}; only the E4M3 weights of linear layers are supported")
    if not layers:
        raise ArtifactError("the config says that the checkpoint is quantized, but it has no E4M3 weight")
    return layers


def _install(model: nn.Module, name: str, home: str, parts: dict[str, Tensor], layout: Layout) -> None:
    try:
        layer = model.get_submodule(home)
    except AttributeError:
        layer = nn.Identity()
    weight, kind = linear_weight(layer), type(layer).__name__
    if weight is None or not isinstance(layer, nn.Linear):
        raise ArtifactError(
            f"'{name}' is FP8 in the checkpoint, but {type(model).__name__} has no nn.Linear of that name"
        )
    recipe = layout.recipe_of(name, kind) or layout.recipe_of(home, kind)
    if recipe is None:
        raise ArtifactError(f"'{name}' is FP8 in the checkpoint, but its quantization config leaves that layer out")

    codes = parts.pop("weight")
    scale = _scale(name, parts, layout.weight_scale_names, _weight_scale_shape(codes, recipe))
    is_static = recipe.activations is not None and recipe.activations.source == "static"
    input_scale = _scale(name, parts, layout.input_scale_names, None) if is_static else None
    for part, tensor in parts.items():
        if not part.endswith("zero_point") or tensor.float().any():
            raise ArtifactError(f"'{name}.{part}' has no place under the checkpoint's quantization config")
    new = QuantizedLinear.around(weight, layer.bias)
    new.hold_codes(new.products[0], recipe, codes, scale, input_scale)
    model.set_submodule(home, new)


def _weight_scale_shape(codes: Tensor, recipe: CheckpointRecipe) -> list[int] | None:
    return None if recipe.weights.block is None else scale_shape(codes.shape, recipe.weights.block)


def _scale(layer: str, parts: dict[str, Tensor], names: tuple[str, ...], shape: list[int] | None) -> Tensor:
    """A scale of that shape, or a single one. Whatever its name, it is what the codes are multiplied by."""
    name = next((name for name in names if name in parts), None)
    if name is None:
        raise ArtifactError(f"the checkpoint lacks '{layer}.{names[0]}'")
    scale = parts.pop(name)
    if [size for size in scale.shape if size != 1] != [size for size in shape or () if size != 1]:
        raise ArtifactError(f"'{layer}.{name}' has shape {list(scale.shape)}, but the config implies {shape or []}")
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale = scale.view(torch.float8_e8m0fnu).float()
    if (
        not scale.is_floating_point()
        or not (scale.float().isfinite() & (scale.float() > 0 if shape is None else scale.float() >= 0)).all()
    ):
        raise ArtifactError(f"'{layer}.{name}' is not a finite, positive scale")
    return scale if shape is None and scale.ndim < 2 else scale.reshape(shape or ())
