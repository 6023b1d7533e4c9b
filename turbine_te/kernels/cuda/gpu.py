"""The GPU architectures that kernels are compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    capability: int  # as in sm_90
    multiprocessors: int  # of the largest chip, for choosing tiles that fill it
    shared_bytes: int  # the most that a workgroup can have on every chip that runs this code

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def is_hopper(self) -> bool:
        """Its asynchronous products and copies exist on no other architecture, earlier or later."""
        return self.capability == 90


GPUS = {gpu.name: gpu for gpu in (Gpu(80, 108, 99 * 1024), Gpu(89, 142, 99 * 1024), Gpu(90, 132, 227 * 1024))}
