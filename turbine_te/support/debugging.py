"""What eager PyTorch does with a traced tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from turbine_te.runtime.files import replacing


@dataclass
class Flags:
    runtime_trace_dir: str | Path | None = None


flags = Flags()


def trace_tensor_to_npy(key: str, tensor: Any) -> None:
    """Saves `<key>.npy` in `flags.runtime_trace_dir`, if that is set. Types that NumPy lacks become float32."""
    if flags.runtime_trace_dir is not None:
        is_foreign = tensor.is_floating_point() and tensor.itemsize < 4 and not str(tensor.dtype).endswith(".float16")
        path = Path(flags.runtime_trace_dir, f"{quote(key, safe=' ')}.npy")
        with replacing(path) as scratch:
            np.save(scratch, (tensor.float() if is_foreign else tensor).numpy(force=True))


trace_tensor_callback: Callable[[str, Any], None] = trace_tensor_to_npy  # assign another to replace it
