"""The quantization configs of published FP8 checkpoints. Each field is applied, or refused by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turbine_te.errors import ArtifactError
from turbine_te.quantization.names import matches
from turbine_te.recipe import CheckpointRecipe, Scaling

_WHOLE, _PER_ROW, _MX = Scaling(None, "static"), Scaling((0,)), Scaling((32,), power_of_two=True)
_EMPTY: tuple[Any, ...] = (None, {}, [])


@dataclass(frozen=True)
class Layout:
    # A layer's recipe, from its name and its class's name; None if the config leaves it in high precision.
    recipe_of: Callable[[str, str], CheckpointRecipe | None]
    weight_scale_names: tuple[str, ...] = ("weight_scale",)
    input_scale_names: tuple[str, ...] = ("input_scale",)


class _Fields:
    """Hands out a config's fields, and refuses those that nobody asked for."""

    def __init__(self, fields: Any, path: str) -> None:
        if not isinstance(fields, Mapping):
            raise ArtifactError(f"{path} must be an object, but is {fields!r}")
        self._left, self._path = dict(fields), path

    def take(self, name: str, default: Any = None, allowed: Sequence[Any] | None = None) -> Any:
        value = self._left.pop(name, default)
        if allowed is not None and value not in allowed:
            raise self.refusal(name, value)
        return value

    def names(self, *aliases: str) -> list[str]:
        found = []
        for alias in aliases:
            value = self.take(alias) or []
            if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
                raise self.refusal(alias, value)
            found += value
        return found

    def sizes(self, name: str, count: int) -> tuple[int, ...] | None:
        value = self.take(name)
        sizes = value if isinstance(value, list) else [value]
        if value is not None and (len(sizes) != count or not all(type(size) is int and size > 0 for size in sizes)):
            raise self.refusal(name, value)
        return None if value is None else tuple(sizes)

    def part(self, name: str) -> "_Fields | None":
        value = self.take(name)
        return None if value is None else _Fields(value, f"{self._path}.{name}")

    def parts(self) -> list["_Fields"]:
        return [part for name in list(self._left) if (part := self.part(name))]

    def finish(self, *without_effect: str) -> None:
        """`without_effect` are records of how the checkpoint was made."""
        for name, value in self._left.items():
            if name not in without_effect and value not in _EMPTY:
                raise self.refusal(name, value)

    def refusal(self, name: str, value: Any) -> ArtifactError:
        return ArtifactError(f"{self._path}.{name} = {value!r} is not supported")


def read_layout(config: Any, side_file: Any) -> Layout:
    """`config` is `quantization_config` from config.json, and `side_file` is ModelOpt's hf_quant_config.json."""
    if side_file is not None:
        outer = _Fields(side_file, "hf_quant_config")
        layout = _modelopt(outer.part("quantization") or outer)
        outer.finish("producer")
        if config is None:
            return layout
    fields = _Fields(config, "quantization_config")
    readers = {
        "compressed-tensors": _compressed_tensors,
        "fbgemm_fp8": _fbgemm,
        "fp8": _fine_grained,
        "modelopt": _modelopt,
    }
    return readers[fields.take("quant_method", "modelopt" if side_file else None, list(readers))](fields)


def _all_but(skipped: Sequence[str], recipe: CheckpointRecipe) -> Callable[[str, str], CheckpointRecipe | None]:
    """These lists may give just the last parts of a name."""
    patterns = [*skipped, *(f"*.{pattern}" for pattern in skipped)]
    return lambda name, _: None if any(matches(pattern, name) for pattern in patterns) else recipe


def _fbgemm(fields: _Fields) -> Layout:
    bound = fields.take("activation_scale_ub", 1200.0)
    if bound is not None and not (isinstance(bound, int | float) and bound > 0):
        raise fields.refusal("activation_scale_ub", bound)
    recipe = CheckpointRecipe(_PER_ROW, Scaling((0,), amax_bound=bound and float(bound)))
    layout = Layout(_all_but(fields.names("modules_to_not_convert"), recipe))
    fields.finish()
    return layout


def _fine_grained(fields: _Fields) -> Layout:
    fields.take("fmt", "e4m3", ["e4m3"])
    fields.take("expert_dtype", "fp8", ["fp8"])
    fields.take("dequantize", False, [False])
    block = fields.sizes("weight_block_size", 2)
    power_of_two = fields.take("scale_fmt", None, [None, "float", "ue8m0"]) == "ue8m0"
    is_static = fields.take("activation_scheme", "dynamic", ["dynamic", "static"]) == "static"
    inputs = _WHOLE if is_static else Scaling(block[1:] if block else (0,), power_of_two=power_of_two)
    recipe_of = _all_but(
        fields.names("modules_to_not_convert", "ignored_layers"), CheckpointRecipe(Scaling(block), inputs)
    )
    fields.finish()
    return Layout(recipe_of, ("weight_scale_inv", "weight_scale"), ("activation_scale", "input_scale"))


def _modelopt(fields: _Fields) -> Layout:
    recipes = {
        "FP8": CheckpointRecipe(_WHOLE, _WHOLE),
        "FP8_PER_CHANNEL_PER_TOKEN": CheckpointRecipe(_PER_ROW, _PER_ROW),
        "FP8_PB_WO": CheckpointRecipe(Scaling((128, 128)), None),
        "MXFP8": CheckpointRecipe(_MX, _MX),
    }
    recipe = recipes[fields.take("quant_algo", None, list(recipes))]
    fields.take("group_size", None, [None, *(recipe.weights.block or ())])
    layout = Layout(_all_but(fields.names("exclude_modules", "ignore"), recipe))
    # The groups restate quant_algo for other loaders.
    for group in (fields.part("config_groups") or _Fields({}, "config_groups")).parts():
        if inputs := group.part("input_activations"):
            is_dynamic = recipe.activations is not None and recipe.activations.source == "dynamic"
            inputs.take("dynamic", is_dynamic, [is_dynamic] if recipe.activations is _WHOLE else [False, True])
        group.finish("weights", "targets")
    fields.finish("producer")
    return layout


def _compressed_tensors(fields: _Fields) -> Layout:
    formats = ["float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision", None]
    fields.take("format", None, formats)
    fields.take("quantization_status", "compressed", ["compressed", "frozen"])
    ignored, targets = fields.names("ignore"), {}
    for group in (fields.part("config_groups") or _Fields({}, "config_groups")).parts():
        group.take("format", None, formats)
        weights, inputs = group.part("weights"), group.part("input_activations")
        if weights is None:
            raise group.refusal("weights", None)
        recipe = CheckpointRecipe(
            _operand(weights, is_input=False), _operand(inputs, is_input=True) if inputs else None
        )
        targets.update(dict.fromkeys(group.names("targets"), recipe))
        group.finish()
    fields.finish("version", "global_compression_ratio")

    def selects(pattern: str, name: str, kind: str) -> bool:
        return matches(pattern, name) if pattern.startswith("re:") else pattern in (name, kind)

    def recipe_of(name: str, kind: str) -> CheckpointRecipe | None:
        if any(selects(pattern, name, kind) for pattern in ignored):
            return None
        # A name beats a regular expression, which beats a class.
        found = [pattern for pattern in targets if selects(pattern, name, kind)]
        return targets[min(found, key=lambda each: (each == kind, each != name, each))] if found else None

    return Layout(recipe_of)


def _operand(fields: _Fields, *, is_input: bool) -> Scaling:
    fields.take("num_bits", 8, [8])
    fields.take("type", "int", ["float"])
    fields.take("symmetric", True, [True])
    fields.take("actorder", None, [None, False, "weight", "static"])  # these leave the columns in their order
    is_dynamic = fields.take("dynamic", False, [False, True] if is_input else [False])
    strategies = (
        ["tensor", "channel", "group", "block"]
        if not is_input
        else ["tensor", "token", "group"]
        if is_dynamic
        else ["tensor"]
    )
    strategy = fields.take("strategy", None, strategies)
    setting = {"group": ("group_size", 1), "block": ("block_structure", 2)}.get(strategy)
    block = fields.sizes(*setting) if setting else None if strategy == "tensor" else (0,)
    if setting and block is None:
        raise fields.refusal(setting[0], None)
    scale_dtype = fields.take(
        "scale_dtype", None, [None, "torch.uint8", "torch.float32", "torch.bfloat16", "torch.float16"]
    )
    fields.finish("observer", "observer_kwargs", "zp_dtype")
    return Scaling(block, "dynamic" if is_dynamic else "static", power_of_two=scale_dtype == "torch.uint8")
