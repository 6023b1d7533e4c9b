"""What the attention kernels of every processor have in common."""

from dataclasses import dataclass

from turbine_te.kernels.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Kernel):
    heads: int
    key_heads: int
    depth: int
    value_depth: int
    scale: float
    window: int = 0  # if causal, a query sees only so many keys, its own included
    soft_cap: float = 0.0  # scores are squashed to within it

    @property
    def group(self) -> int:
        """How many heads of the query share a key head."""
        return self.heads // self.key_heads
