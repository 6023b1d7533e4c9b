"""Times models and layers that no kernel was tuned on, in float32, beside eager PyTorch."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn, randint, randn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import turbine_te as tte
from benchmarks.timing import time_interleaved
from turbine_te.runtime.machine import allowed_cores


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*self.parts, *inputs)


def _random(kind: str, **options: Any) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


def _with_statistics(model: nn.Module) -> nn.Module:
    """Batch norms that have seen no images would let the values dwindle to nothing."""
    for layer in model.modules():
        layer.momentum = 1.0
    model.train()(randn(4, 3, 224, 224))
    return model


def _translate(model: Any, source: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return model(source, decoder_input_ids=ids, use_cache=False).last_hidden_state


def _plain_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return (query @ key.mT / 8).softmax(-1) @ value


# Each makes a model and its inputs. Speed does not depend on the weights, so they are random.
CASES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "whisper-tiny": lambda: (Call(_translate, _random("whisper")), randn(1, 80, 3000), randint(999, (1, 20))),
    "t5-small": lambda: (Call(_translate, _random("t5")), randint(999, (1, 77)), randint(999, (1, 33))),
    "gpt2, 77 tokens": lambda: (_random("gpt2", use_cache=False), randint(999, (1, 77))),
    "mobilenet-v2": lambda: (_with_statistics(_random("mobilenet_v2")), randn(1, 3, 224, 224)),
    "convnext-tiny": lambda: (_random("convnext"), randn(1, 3, 224, 224)),
    "encoder layer, width 1000": lambda: (nn.TransformerEncoderLayer(1000, 8, batch_first=True), randn(3, 77, 1000)),
    "lstm": lambda: (nn.LSTM(256, 256), randn(50, 8, 256)),
    "depthwise 5x5": lambda: (nn.Conv2d(96, 96, 5, padding=2, groups=96), randn(2, 96, 56, 56)),
    "grouped 3x3": lambda: (nn.Conv2d(256, 256, 3, padding=1, groups=32), randn(1, 256, 28, 28)),
    "transposed 4x4": lambda: (nn.ConvTranspose2d(128, 64, 4, 2, 1), randn(1, 128, 32, 32)),
    "group norm block": lambda: (
        nn.Sequential(nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 128, 3, padding=1)),
        randn(1, 128, 64, 64),
    ),
    "attention, spelled out": lambda: (Call(_plain_attention), *randn(3, 2, 8, 300, 64)),
    "product of two inputs": lambda: (Call(torch.matmul), randn(500, 1000), randn(1000, 700)),
    "log-softmax": lambda: (nn.LogSoftmax(-1), randn(77, 32000)),
    "bilinear upsampling": lambda: (
        Call(partial(functional.interpolate, scale_factor=2, mode="bilinear")),
        randn(1, 64, 96, 96),
    ),
    "top 50": lambda: (Call(lambda x: x.topk(50).values), randn(8, 50000)),
    "sort": lambda: (Call(lambda x: x.sort().values), randn(16, 4096)),
    "cumulative sum": lambda: (Call(lambda x: x.cumsum(-1)), randn(512, 4096)),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.untuned", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(allowed_cores())
    print(f"{'':28}{'eager ms':>10}{'our ms':>10}{'speed':>8}{'error':>10}")
    for name in options.only:
        model, *inputs = CASES[name]()
        with tempfile.TemporaryDirectory() as folder:
            tte.aot.export(model.eval(), *inputs).compile(path := Path(folder, "model.vmfb"))
            runs = {"eager": partial(model, *inputs), "ours": partial(tte.load(path), *inputs)}
            expected, actual = (tree_leaves(run())[0] for run in runs.values())
            eager, ours = time_interleaved(runs, options.rounds).values()
        error = (actual - expected).norm() / expected.norm()
        print(f"{name:28}{eager * 1e3:10.2f}{ours * 1e3:10.2f}{eager / ours:7.2f}x{error:10.1e}", flush=True)


if __name__ == "__main__":
    main()
