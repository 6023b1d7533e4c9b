"""How export's time and memory grow with a Llama's size. Each figure comes from a new process."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from turbine_te import aot

_SMALL = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}
_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
CASES = {
    "3 layers": ("cpu", _SMALL | {"num_hidden_layers": 3}),
    "30 layers": ("cpu", _SMALL | {"num_hidden_layers": 30}),
    "8B on meta": ("meta", _8B),
}


def _peak_megabytes(who: int) -> float:
    return resource.getrusage(who).ru_maxrss / 1e3


def measure(name: str) -> str:
    """The compiler's peak is an upper bound, since a child starts out with its parent's."""
    device, options = CASES[name]
    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **options)).eval()
    if device == "meta":  # the rotary table is no parameter, so it needs values
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    loaded, start = _peak_megabytes(resource.RUSAGE_SELF), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        ids = torch.zeros(1, 128, dtype=torch.int64)
        aot.export(model, ids, external_params=True).compile(Path(folder, "model.vmfb"))
        seconds, peak = time.perf_counter() - start, _peak_megabytes(resource.RUSAGE_SELF)
    return (
        f"{name:12}{seconds:9.1f}{loaded:11.0f}{peak - loaded:10.0f}{_peak_megabytes(resource.RUSAGE_CHILDREN):13.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    options = parser.parse_args()
    print(f"{'':12}{'seconds':>9}{'loaded MB':>11}{'added MB':>10}{'compiler MB':>13}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(measure, options.only):
            print(line, flush=True)


if __name__ == "__main__":
    main()
