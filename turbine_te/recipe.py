"""FP8 formats, and recipes: which elements share a scale, and where each scale comes from."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Literal

import torch

from turbine_te.errors import UsageError

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

# Under any larger scale a subnormal input rounds to a zero code, so targets that flush subnormals agree with eager.
MIN_SCALE = 2.0**-109


class Format(Enum):
    E4M3 = "E4M3"
    HYBRID = "HYBRID"  # E4M3 forward, and E5M2 for gradients
    E5M2 = "E5M2"  # too coarse for weights and activations; every recipe refuses it


@dataclass(frozen=True)
class Scaling:
    """How one operand of a product is scaled."""

    block: tuple[int, ...] | None  # as in `turbine_te.ops`; None is one scale for the whole tensor
    source: Literal["dynamic", "delayed", "static"] = "dynamic"
    power_of_two: bool = False
    amax_bound: float | None = None


_PER_ROW = Scaling((0,))


class Recipe:
    fp8_format: Format

    @property
    def activations(self) -> Scaling | None:
        """None leaves them in their own precision. Gradients are scaled as activations are."""
        return _PER_ROW

    @property
    def weights(self) -> Scaling:
        return self.activations or _PER_ROW

    @property
    def gradient_dtype(self) -> torch.dtype:
        return torch.float8_e5m2 if self.fp8_format == Format.HYBRID else torch.float8_e4m3fn

    def _check(self, **allowed: tuple[Any, ...]) -> None:
        for name, values in {"fp8_format": (Format.E4M3, Format.HYBRID), **allowed}.items():
            if getattr(self, name) not in values:
                choices = " or ".join(str(value) if isinstance(value, Enum) else repr(value) for value in values)
                raise UsageError(f"{type(self).__name__} supports {name}={choices}, but got {getattr(self, name)!r}")


@dataclass(frozen=True)
class _Fp8Recipe(Recipe):
    _: KW_ONLY
    # Transformer Engine's switches for attention in FP8, which stays in the model's precision here.
    fp8_dpa: bool = False
    fp8_mha: bool = False

    def __post_init__(self) -> None:
        self._check(fp8_dpa=(False,), fp8_mha=(False,))


@dataclass(frozen=True)
class Float8RowwiseScaling(_Fp8Recipe):
    """A scale for each token and each output channel, computed from the values. This is the default."""

    fp8_format: Format = Format.E4M3


@dataclass(frozen=True)
class Float8WeightOnly(_Fp8Recipe):
    """FP8 weights with a scale for each output channel. Activations and gradients keep their precision."""

    fp8_format: Format = Format.E4M3

    @property
    def activations(self) -> None:
        return None


@dataclass(frozen=True)
class Float8CurrentScaling(_Fp8Recipe):
    """One scale for each tensor, computed from its values; so a row's result depends on the other rows."""

    fp8_format: Format = Format.HYBRID
    use_power_2_scales: bool = False

    @property
    def activations(self) -> Scaling:
        return Scaling(None, power_of_two=self.use_power_2_scales)


@dataclass(frozen=True)
class Float8BlockScaling(_Fp8Recipe):
    """A scale for each 128 values of a row (`dim` 1) or each tile of 128 by 128 (`dim` 2)."""

    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    use_f32_scales: bool = False  # otherwise scales are powers of two

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(x_block_scaling_dim=(1, 2), w_block_scaling_dim=(1,) if self.x_block_scaling_dim == 2 else (1, 2))

    @property
    def activations(self) -> Scaling:
        return Scaling((128,) * self.x_block_scaling_dim, power_of_two=not self.use_f32_scales)

    @property
    def weights(self) -> Scaling:
        return Scaling((128,) * self.w_block_scaling_dim, power_of_two=not self.use_f32_scales)


@dataclass(frozen=True)
class MXFP8BlockScaling(_Fp8Recipe):
    """A power-of-two scale for each 32 values of a row."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    enable_2d_quantization: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(margin=(0,), enable_2d_quantization=(False,))

    @property
    def activations(self) -> Scaling:
        return Scaling((32,), power_of_two=True)


@dataclass(frozen=True)
class DelayedScaling(_Fp8Recipe):
    """One scale for each tensor, from the magnitudes of earlier steps.

    Scales move on every step in training mode. In eval mode they are frozen, unless `update_in_eval` is set.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    scaling_factor_compute_algo: None = None
    reduce_amax: bool = True  # across devices; on one there is nothing to reduce
    update_in_eval: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(amax_compute_algo=("max", "most_recent"), scaling_factor_compute_algo=(None,))
        if not isinstance(self.amax_history_len, int) or self.amax_history_len < 1:
            raise UsageError(f"amax_history_len must be a positive integer, but got {self.amax_history_len!r}")
        if not isinstance(self.margin, int) or not -16 <= self.margin <= 16:
            raise UsageError(f"margin must be an integer from -16 to 16, but got {self.margin!r}")

    @property
    def activations(self) -> Scaling:
        return Scaling(None, "delayed")


@dataclass(frozen=True)
class CheckpointRecipe(Recipe):
    """The scaling that a published checkpoint prescribes for one layer."""

    weight_scaling: Scaling
    input_scaling: Scaling | None
    fp8_format: Format = Format.E4M3

    @property
    def activations(self) -> Scaling | None:
        return self.input_scaling

    @property
    def weights(self) -> Scaling:
        return self.weight_scaling


def check_recipe(recipe: object) -> None:
    if not isinstance(recipe, Recipe | None):
        shown = f"the class {recipe.__name__}; call it" if isinstance(recipe, type) else repr(recipe)
        raise UsageError(f"recipe must be one of those in turbine_te.recipe, but got {shown}")
