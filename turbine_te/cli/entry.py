"""Runs a command, and turns what goes wrong into one line and an exit status."""

import importlib
import os
import re
import signal
import sys
from collections.abc import Sequence

from turbine_te.cli.options import parser
from turbine_te.errors import TurbineError

_EXTRAS = {"transformers": "hf", "tokenizers": "hf", "jinja2": "hf", "onnxruntime": "onnx"}
# The library's messages name its own arguments.
_SPELLINGS = {
    r"(?<![\w-])(params|max_length|target|skip)=": lambda found: f"--{found[1].replace('_', '-')} ",
    r"external_params=True": lambda _: "--external-params",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    try:
        importlib.import_module(f"{__package__}.{options.command}").main(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return 1
    except Exception as error:
        if options.debug:
            raise
        print(f"turbine-te: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        extra = f", which turbine-te[{_EXTRAS[package]}] installs" if package in _EXTRAS else ""
        return f"this needs the package {package}{extra}"
    text = str(error)
    if not isinstance(error, TurbineError):
        text = f"{type(error).__name__}: {text}\n--debug shows the traceback"
    for pattern, spelling in _SPELLINGS.items():
        text = re.sub(pattern, spelling, text)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    return " ".join(line if line.endswith((":", ".", ",")) else f"{line};" for line in lines).removesuffix(";")
