"""The commands and their options."""

import argparse
import math
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

# The class of each in `turbine_te.recipe`, which imports torch.
RECIPES = {
    "rowwise": "Float8RowwiseScaling",
    "weight-only": "Float8WeightOnly",
    "current": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "block": "Float8BlockScaling",
    "mx": "MXFP8BlockScaling",
}
DEFAULT_CACHE_LENGTH = 2048
_INPUTS = "x.npy in order, NAME=x.npy, NAME=3, or an .npz file of arrays by name"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"turbine-te: error: {message}; see {self.prog} --help\n")


class _CommandParser(_Parser):
    """Takes options between the positional arguments too."""

    _is_parsing = False

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if self._is_parsing:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        return self.parse_known_intermixed_args(args, namespace)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="turbine-te", description="Compiles PyTorch models ahead of time, and runs them.")
    top.add_argument("--version", action="version", version=version("turbine-te"))
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND", parser_class=_CommandParser)
    for name, add_options, summary in (
        ("export", _export, "compile a model, and compare the result with eager"),
        ("run", _run, "call an artifact on .npy and .npz files"),
        ("generate", _generate, "stream text from a language model"),
        ("bench", _bench, "time an artifact"),
        ("inspect", _inspect, "describe an artifact, without running it"),
    ):
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        add_options(command.add_argument)
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return top


def _export(add: Callable[..., Any]) -> None:
    add("source", metavar="SOURCE", help="a Hugging Face name or folder, a .pt2 file, or package.module:factory")
    add("-o", "--output", required=True, type=_path, metavar="OUT", help="a .vmfb or .onnx file")
    recipes = f"quantize the linear layers: {', '.join(RECIPES)}; by default rowwise, or delayed with --calibrate"
    add("--fp8", nargs="?", const="", type=_recipe, metavar="RECIPE", help=recipes)
    add("--skip", nargs="*", action="extend", metavar="PATTERN", help="layers to leave alone; by default the head")
    add("--calibrate", nargs="+", action="extend", metavar="FILE", help="typical inputs, a call in each file")
    add("--target", help="host (the default), x86-64-v3, x86-64-v4, aarch64, an LLVM CPU name, cuda:sm_90, ...")
    add("--external-params", action="store_true", help="keep the weights in a file beside OUT")
    add("--input", nargs="+", action="extend", default=[], help=f"example inputs: {_INPUTS}")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of a Hugging Face model; float32 by default")
    lengths = f"the most tokens; by default the model's limit, and at most {DEFAULT_CACHE_LENGTH} for a cache"
    add("--max-length", type=_at_least(2), metavar="N", help=lengths)
    add("--no-compare", dest="compare", action="store_false", help="do not compare the result with eager")
    add("--tolerance", type=_at_least(0, float), help="of the comparison's relative error")
    add("--plot", type=_path, metavar="FILE", help="with --fp8, find and draw what each layer loses")
    add("--trust", action="store_true", help="load a .pt2 file even if that may run code in it")


def _run(add: Callable[..., Any]) -> None:
    _call(add)
    add("-o", "--output", type=_path, metavar="OUT", help="an .npz file, or .npy for one result; by default, print")


def _generate(add: Callable[..., Any]) -> None:
    _load(add)
    add("prompt", nargs="?", metavar="PROMPT", help="by default, standard input")
    add("--system", metavar="TEXT", help="the system message")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("-n", "--max-new-tokens", type=_at_least(0), default=256, metavar="N", help="256 by default")
    add("--temperature", type=_at_least(0, float), default=0.0, help="0, the default, takes the likeliest token")
    add("--top-k", type=_at_least(1), metavar="K", help="sample among so many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest that add up to this")
    add("--seed", type=_at_least(0), help="makes sampling repeatable")
    add("--evict", nargs=2, type=int, metavar=("FIRST", "LAST"), help="when the cache is full, keep so many tokens")
    add("--tokenizer", metavar="SOURCE", help="a Hugging Face name or folder; by default the one beside ARTIFACT")


def _bench(add: Callable[..., Any]) -> None:
    _call(add)
    add("--size", action="append", default=[], metavar="NAME=N", help="a dynamic size of the inputs that are made up")
    add("--tokens", type=_at_least(1), metavar="N", help="in a language model's prompt; 128 by default")
    add("--seconds", type=_at_least(0, float), default=3.0, help="how long to measure; 3 by default")


def _inspect(add: Callable[..., Any]) -> None:
    add("artifact", type=_path, metavar="ARTIFACT", help="a .vmfb or .onnx file")
    add("--json", action="store_true", help="print the manifest")


def _load(add: Callable[..., Any]) -> None:
    add("artifact", type=_path, metavar="ARTIFACT", help="a .vmfb file, which is native code, or an .onnx file")
    add("--params", action="append", metavar="[SCOPE=]FILE", help=".irpa or .safetensors; by default beside ARTIFACT")
    add("--threads", type=_at_least(1), metavar="N", help="by default, all the cores allowed")


def _call(add: Callable[..., Any]) -> None:
    _load(add)
    add("inputs", nargs="*", default=[], metavar="INPUT", help=_INPUTS)
    add("--function", metavar="NAME", help="the entry point; by default the first")
    add("--round", action="store_true", help="round floating-point inputs to the model's narrower type")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _recipe(text: str) -> str:
    if text and text not in RECIPES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of the recipes {', '.join(RECIPES)}; put SOURCE before it")
    return text


def _at_least(least: int, kind: type[int | float] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but is {text}")
        return value

    return number
