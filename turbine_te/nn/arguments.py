"""Checks of the layers' arguments."""

from collections.abc import Collection, Mapping
from typing import Any

from turbine_te.errors import UsageError

# Transformer Engine's arguments for several devices or for its own kernels. Each may be given its default.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        (
            "amax_reduction_group",
            "cp_global_ranks",
            "cp_group",
            "cp_stream",
            "cu_seqlens_kv_padded",
            "cu_seqlens_q_padded",
            "get_rng_state_tracker",
            "inference_params",
            "micro_batch_size",
            "parallel_mode",
            "rng_tracker_name",
            "seq_length",
            "symmetric_ar_type",
            "tp_group",
            "ub_name",
        )
    ),
    **dict.fromkeys(
        (
            "checkpoint_core_attention",
            "delay_wgrad_compute",
            "fp8_grad",
            "fp8_output",
            "fuse_wgrad_accumulation",
            "return_layernorm_output_gathered",
            "return_max_logit",
            "save_original_input",
            "sequence_parallel",
            "set_parallel_mode",
            "single_grouped_weight",
            "ub_bulk_dgrad",
            "ub_bulk_wgrad",
            "ub_overlap_ag",
            "ub_overlap_rs",
            "ub_overlap_rs_dgrad",
            "ub_tp_comm_overlap",
        ),
        False,
    ),
    "fast_zero_fill": True,
    "name": None,
    "tp_size": 1,
}


def refuse_unsupported(owner: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _DEFAULTS:
            raise UsageError(f"{owner} has no argument '{name}'")
        if value is not None and (not isinstance(value, int) or value != _DEFAULTS[name]):
            raise UsageError(f"{owner} does not support '{name}'; leave it at {_DEFAULTS[name]}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, but got {value!r}")


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise UsageError(f"{name} must be a positive integer, but got {size!r}")
