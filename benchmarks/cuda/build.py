"""Compiles the GPU checks and benchmarks into a folder, together with the code that runs them."""

import argparse
import shutil
import tempfile
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim

import turbine_te as tte
from benchmarks.cuda import decoding, stock, workloads
from benchmarks.cuda.llama import EPSILON, ROPE_BASE, Llama
from benchmarks.cuda.workloads import HEADS, KERNELS, STACKED, TOKENS, WIDTH, Attentions, Products
from tests.cuda.cases import CASES, make
from tests.cuda.language_models import CONVERSATIONS
from tests.cuda.models import MODELS
from tests.support import Call
from turbine_te import aot, ops
from turbine_te.kernels.cuda.gpu import GPUS

_ROOT = Path(__file__).parents[2]
_RUNNER = ("turbine_te/__init__.py", "turbine_te/errors.py", "turbine_te/runtime/*.py", "benchmarks/**/*.py")


def build_checks(folder: Path, architectures: list[str], only: str) -> None:
    cases = CASES | MODELS | CONVERSATIONS
    for name in (name for name in cases if only in name):
        print(name, flush=True)
        case, place = make(name, cases), folder / "checks" / name
        place.mkdir(parents=True, exist_ok=True)
        exported = case.export()
        for architecture in architectures:
            exported.compile(place / f"{architecture}.vmfb", target=f"cuda:{architecture}")
        torch.save([vars(trial) for trial in case.trials()], place / "trials.pt")


def build_behaviour(folder: Path, target: str) -> None:
    def step(self: Any, x: torch.Tensor, ids: torch.Tensor, total: torch.Tensor) -> tuple[Any, ...]:
        y = self.layer(x) + self.table(ids)
        self.calls.add_(1)
        total.add_(y.sum(0))
        return y, x, y > 0, self.calls, x.shape[0]

    layer, table = torch.nn.Linear(32, 32, bias=False), torch.nn.Embedding(10, 32)
    layer.weight.copy_(2 * torch.eye(32))
    table.weight.copy_(torch.arange(10.0)[:, None])
    model, rows = Call(step, layer=layer, table=table, calls=torch.zeros(())), {0: Dim("rows", min=0)}
    inputs = torch.ones(3, 32), torch.zeros(3, dtype=torch.int64), torch.zeros(32)
    aot.export(model, *inputs, dynamic_shapes=((rows, rows, None),)).compile(folder / "behaviour.vmfb", target=target)


def kernel_model(work: Products | Attentions) -> Call:
    if isinstance(work, Attentions):
        return Call(lambda *operands: reduce(torch.add, work.attend(*operands)))
    block = (work.block or 0,)
    blocks = block, (128, 128) if work.block == 128 else block

    def multiply(xs: Any, weights: Any, *scales: Any) -> torch.Tensor:
        def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return ops.scaled_matmul(x, weight, *scales, None, *blocks, torch.bfloat16)

        return reduce(torch.add, workloads.each_pair(product, xs, weights))

    return Call(multiply)


def build_benchmarks(folder: Path, target: str) -> None:
    for name, work in KERNELS.items():
        print(name, flush=True)
        operands = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: torch.empty_like(each, device="cpu"), work.operands("meta")
        )
        aot.export(kernel_model(work), *operands).compile(folder / f"{name}.vmfb", target=target)
    options = {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "attn_input_format": "bshd"}
    layer = tte.nn.TransformerLayer(WIDTH, 4 * WIDTH, HEADS, params_dtype=torch.bfloat16, **options)
    x = torch.empty(1, TOKENS, WIDTH, dtype=torch.bfloat16)
    # The weights are made where the benchmark runs.
    fp8 = tte.quantize(layer.eval())
    for name, model in {"layer": fp8, "layers": torch.nn.Sequential(*[fp8] * STACKED), "bfloat16 layer": layer}.items():
        aot.export(model.to("meta"), x, external_params=True).compile(folder / f"{name}.vmfb", target=target)
    try:
        stock.build(folder)
    except ModuleNotFoundError as error:
        print(f"stock IREE is left out: {error.name} is not installed")


def transformers_llama(shape: Llama) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        rms_norm_eps=EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
        tie_word_embeddings=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def export_llama(shape: Llama) -> aot.ExportOutput:
    fp8 = tte.quantize(transformers_llama(shape))
    return tte.llm.export(fp8, max_length=max(shape.contexts) + shape.tokens, external_params=True)


def build_decoding(folder: Path, target: str) -> None:
    """Export needs real weights, but only the module is kept: those that are timed are made on the GPU."""
    with tempfile.TemporaryDirectory() as name:
        export_llama(Llama()).compile(module := Path(name, decoding.FILE), target=target)
        shutil.move(module, folder / decoding.FILE)


@torch.no_grad()
def main() -> None:
    parts = ["checks", "benchmarks", "decoding"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda.build", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--architectures", nargs="+", choices=list(GPUS), default=list(GPUS), help="the last is timed")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--only", default="", help="builds the checks whose names contain this")
    options = parser.parse_args()
    folder, target = options.folder, f"cuda:{options.architectures[-1]}"
    for source in (file for pattern in _RUNNER for file in _ROOT.glob(pattern)):
        copy = folder / source.relative_to(_ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    if "checks" in options.parts:
        build_checks(folder, options.architectures, options.only)
        build_behaviour(folder, target)
    (folder / "timed").mkdir(exist_ok=True)
    if "benchmarks" in options.parts:
        build_benchmarks(folder / "timed", target)
    if "decoding" in options.parts:
        build_decoding(folder / "timed", target)


if __name__ == "__main__":
    main()
