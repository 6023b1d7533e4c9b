"""Exports all-MiniLM-L6-v2 in FP8, and compares it with eager PyTorch."""

import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import transformers
from torch.export import Dim

import turbine_te as tte
from turbine_te import aot

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How do I make a neural network run faster on a CPU?"
SENTENCES = [
    "Compiling a model ahead of time speeds up inference.",
    "Eight-bit weights need a quarter of the memory bandwidth.",
    "The processor is the part of a computer that runs programs.",
    "Knead the dough, then let it rise for an hour.",
]

transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
model = transformers.AutoModel.from_pretrained(NAME).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
batch = dict(tokenizer([QUERY, *SENTENCES], padding=True, return_tensors="pt"))
shape = {0: Dim("batch"), 1: Dim("length", max=512)}


def similarities(encoder):
    embeddings = (encoder(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)).sum(1)
    return torch.cosine_similarity(embeddings[:1], embeddings[1:]).tolist()


def milliseconds(encoder):
    return 1e3 * statistics.median(timeit.repeat(lambda: encoder(**batch), number=1, repeat=200))


with tempfile.TemporaryDirectory() as folder:
    print("Exporting and compiling...")
    path = Path(folder, "minilm.vmfb")
    aot.export(tte.quantize(model), kwargs=batch, dynamic_shapes=dict.fromkeys(batch, shape)).compile(path)
    compiled = tte.load(path)

    print(f"\nSimilarity to: {QUERY}\n  eager     FP8")
    for sentence, before, after in zip(SENTENCES, similarities(model), similarities(compiled), strict=True):
        print(f"{before:7.3f} {after:7.3f}  {sentence}")

    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"\nSize:  {weights / 1e6:.0f} MB in float32, {path.stat().st_size / 1e6:.0f} MB compiled in FP8")
    ours, eager = milliseconds(compiled), milliseconds(model)
    print(f"Speed: {eager:.1f} ms eager, {ours:.1f} ms compiled in FP8 ({eager / ours:.1f}x)")
