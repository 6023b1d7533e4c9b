"""Rotary position embeddings."""

import torch
from torch import Tensor

from turbine_te.errors import UsageError
from turbine_te.nn.layer import Device, Layer


class RotaryPositionEmbedding(Layer):
    """Gives the angles, `[length, 1, 1, rotated channels]`, that attention layers take as `rotary_pos_emb`."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
        *,
        device: Device = None,
    ) -> None:
        super().__init__()
        channels = int(dim * rotary_percent)
        if channels < 2 or channels % 2 or channels > dim:
            raise UsageError(f"dim * rotary_percent must be an even number of channels up to dim, but is {channels}")
        if seq_len_interpolation_factor is not None or pretrained_max_position_embeddings is not None:
            raise UsageError(
                "seq_len_interpolation_factor and pretrained_max_position_embeddings are not supported",
                remedy="divide inv_freq by the factor",
            )
        self.interleaved = interleaved
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device=device) / channels
        self.register_buffer("inv_freq", 1.0 / rotary_base**exponents)

    def forward(self, max_seq_len: int, offset: int | Tensor = 0) -> Tensor:
        positions = torch.arange(max_seq_len, device=self.inv_freq.device) + offset
        angles = positions.float()[:, None] * self.inv_freq
        angles = angles.repeat_interleave(2, -1) if self.interleaved else torch.cat([angles, angles], -1)
        return angles[:, None, None]


def rotate(x: Tensor, angles: Tensor, *, interleaved: bool) -> Tensor:
    """Rotates the first channels of x by angles that broadcast against it."""
    channels = angles.shape[-1]
    turned = x[..., :channels].to(torch.promote_types(x.dtype, torch.float32))
    if interleaved:
        partners = torch.stack([-turned[..., 1::2], turned[..., 0::2]], -1).flatten(-2)
    else:
        partners = torch.cat([-turned[..., channels // 2 :], turned[..., : channels // 2]], -1)
    result = (turned * angles.cos() + partners * angles.sin()).to(x.dtype)
    return result if channels == x.shape[-1] else torch.cat([result, x[..., channels:]], -1)
