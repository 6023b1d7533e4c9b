"""Times a language model's prompt and its next tokens, beside llama.cpp: `python -m benchmarks.decoding [MODEL]`."""

import argparse
import itertools
import mmap
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import turbine_te as tte
from benchmarks.limits import measure_limits
from benchmarks.llama_cpp_peer import LlamaCpp
from turbine_te.runtime import machine

TOKENS = 32  # decoded in each round
_STRETCH = 1000


def ours(model: Any, path: Path, max_length: int, threads: int) -> tuple[Any, int]:
    """Also the bytes of weights that a token reads: all but the embedding table, of which the head has its own copy."""
    started = time.perf_counter()
    tte.llm.export(model, max_length=max_length).compile(path)
    print(f"{path.name} took {time.perf_counter() - started:.0f} s to export and compile", flush=True)
    return tte.load(path, threads=threads), path.stat().st_size - model.get_input_embeddings().weight.nbytes


def one_round(engine: Any, ids: Any) -> tuple[float, float]:
    """The seconds for the prompt, and the median for a token after it."""
    time.sleep(0.15)  # for the last engine's workers to stop spinning
    engine.reset()
    times = [time.perf_counter()]
    engine.prefill(ids[:, :-TOKENS])
    for token in np.split(ids[:, -TOKENS:], TOKENS, axis=1):
        times.append(time.perf_counter())
        engine.decode(token)
    times.append(time.perf_counter())
    return times[1] - times[0], float(np.median(np.diff(times[1:])))


def logits(engine: Any, ids: Any) -> Any:
    """Of many tokens, since the error of any one varies tenfold."""
    engine.reset()
    engine.prefill(ids[:, :TOKENS])
    return np.concatenate([engine.decode(ids[:, [place]]).copy() for place in range(TOKENS, 2 * TOKENS)])


def endless(run: Any, ids: Any, tokens: int) -> None:
    """Generates far past the cache's end, and shows the speed and the resident memory as it goes."""
    keep_last = run.manifest.language_model.max_length // 2
    stream = tte.llm.generate(
        run, ids, max_new_tokens=tokens, temperature=1.0, seed=0, evict=(4, keep_last), stop_ids=()
    )
    print(f"{'tokens':>8}{'tokens/s':>10}{'resident MB':>13}")
    for done in range(_STRETCH, tokens + 1, _STRETCH):
        started = time.perf_counter()
        count = len(list(itertools.islice(stream, _STRETCH)))
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        print(f"{done:8}{count / (time.perf_counter() - started):10.0f}{pages * mmap.PAGESIZE / 1e6:13.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=machine.allowed_cores())
    parser.add_argument("--float32", action="store_true", help="also time our module with no FP8")
    parser.add_argument("--endless", type=int, metavar="TOKENS", help="instead, generate so many with a cache of 512")
    options = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(options.model)(argparse.__doc__, return_tensors="np").input_ids
    max_length = max(options.contexts) + TOKENS
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        folder = Path(name)
        if options.endless:
            run, _ = ours(tte.quantize(model), folder / "fp8.vmfb", 512, options.threads)
            endless(run, text[0, :64], options.endless)
            return
        engines = {"turbine_te FP8": ours(tte.quantize(model), folder / "fp8.vmfb", max_length, options.threads)}
        if options.float32:
            engines["turbine_te float32"] = ours(model, folder / "float32.vmfb", max_length, options.threads)
        for kind in ("Q8_0", "F32"):
            peer = LlamaCpp(model, kind, folder, max_length, options.threads)
            engines[f"llama.cpp {kind}"] = peer, peer.weight_bytes

        limit = measure_limits(options.threads, "host").bytes_per_second
        print(f"memory is read at {limit / 1e9:.1f} GB/s")
        exact = model(torch.from_numpy(text[:, : 2 * TOKENS])).logits[0, TOKENS:].numpy()
        print(f"{'engine':20}{'context':>8}{'prompt ms':>11}{'token ms':>10}{'tokens/s':>10}{'GB/s':>7}{'error':>9}")
        for context in options.contexts:
            ids = np.resize(text, (1, context + TOKENS))
            rounds = [
                {label: one_round(each[0], ids) for label, each in engines.items()} for _ in range(options.rounds)
            ]
            for label, (engine, weight_bytes) in engines.items():
                prompt, token = map(statistics.median, zip(*(each[label] for each in rounds), strict=True))
                error = np.linalg.norm(logits(engine, text) - exact) / np.linalg.norm(exact)
                figures = f"{prompt * 1e3:11.1f}{token * 1e3:10.2f}{1 / token:10.0f}{weight_bytes / token / 1e9:7.1f}"
                print(f"{label:20}{context:8}{figures}{error:9.1e}", flush=True)


if __name__ == "__main__":
    main()
