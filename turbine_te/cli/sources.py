"""Turns the SOURCE of `export` into a model with its example inputs."""

import importlib
import inspect
import operator
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from turbine_te.aot import CompiledModule
from turbine_te.cli import hub
from turbine_te.cli.options import DEFAULT_CACHE_LENGTH
from turbine_te.cli.saved_programs import load_program
from turbine_te.cli.values import Given, converted
from turbine_te.errors import UsageError
from turbine_te.quantization import from_pretrained
from turbine_te.runtime import arrays

_FACTORY = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[\w.]+)")


@dataclass
class Source:
    model: Any  # anything that aot.export takes
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    tokenizer: Any = None
    cache_length: int | None = None  # of a causal language model
    is_worked_out: bool = False  # the dynamic sizes are our guess

    def call_from(self, items: Sequence[str]) -> dict[str, Any]:
        """The arguments in the files, by keyword, in the types of the examples."""
        signature = inspect.signature(self.model.forward)
        examples = signature.bind_partial(*self.args, **self.kwargs).arguments
        starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        names = [name for name, each in signature.parameters.items() if each.kind not in starred]
        values = Given.read(items).bound_to(sorted(names, key=lambda name: name not in examples))
        return {name: _as_argument(name, value, examples.get(name)) for name, value in values.items()}


def open_source(options: Namespace) -> Source:
    text, path = options.source, Path(options.source).expanduser()
    if path.suffix.lower() == ".pt2" and not path.is_dir():
        program = load_program(path, trust=options.trust)
        source = Source(program, *(program.example_inputs or ()))
    elif not path.exists() and (factory := _FACTORY.fullmatch(text)):
        source = _from_factory(factory["module"], factory["name"], options)
    elif path.is_dir() or (not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text)):
        return _from_hub(str(path) if path.is_dir() else text, options)
    else:
        problem = "is a file of another kind" if path.exists() else "does not exist"
        raise UsageError(
            f"'{text}' {problem}", remedy="give a Hugging Face name or folder, a .pt2 file, or package.module:factory"
        )
    if options.dtype:
        raise UsageError("--dtype applies only to a Hugging Face name or folder")
    if options.max_length and not _is_from_transformers(source.model):
        raise UsageError("--max-length applies only to a transformers model")
    return source


def _from_hub(name: str, options: Namespace) -> Source:
    import transformers

    from turbine_te.cli.tokenizer import load_pretrained_tokenizer

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    model = from_pretrained(name, dtype=getattr(torch, options.dtype or "float32"))
    takes_tokens = {"input_ids", "decoder_input_ids"} & inspect.signature(model.forward).parameters.keys()
    return _with_worked_out_inputs(model, load_pretrained_tokenizer(name) if takes_tokens else None, name, options)


def _with_worked_out_inputs(model: Any, tokenizer: Any, name: str, options: Namespace) -> Source:
    limit = hub.token_limit(model, tokenizer)
    if hub.is_causal(model):
        length = options.max_length or min(limit or DEFAULT_CACHE_LENGTH, DEFAULT_CACHE_LENGTH)
        source = Source(model, (hub.prompt_ids(model, tokenizer, length),), tokenizer=tokenizer, cache_length=length)
        if options.input:
            source.args = (source.call_from(options.input).get("input_ids", source.args[0]),)
        return source

    if options.max_length and limit and options.max_length > limit:
        raise UsageError(f"--max-length is {options.max_length}, but the model has only {limit} positions")
    for part in filter(_is_from_transformers, model.modules()):
        part.config.use_cache = False
    found = hub.examples(model, tokenizer, name, options.max_length or limit)
    if not found and not options.input:
        raise UsageError(
            f"cannot make up the '{model.main_input_name}' of {type(model).__name__}", remedy="pass --input"
        )
    source = Source(model, kwargs={key: value for key, value, _ in found}, is_worked_out=True)
    source.kwargs = source.call_from(options.input) if options.input else source.kwargs
    axes = {key: each for key, _, each in found}
    source.dynamic_shapes = {key: axes.get(key) for key in source.kwargs}
    return source


def _from_factory(module: str, name: str, options: Namespace) -> Source:
    made = _find_factory(module, name)()
    model, *rest = made if isinstance(made, tuple) and made else (made,)
    if len(rest) > 2:
        raise UsageError(
            f"{name} must return a model, then its inputs, then dynamic_shapes, but gave {len(made)} items"
        )
    if not isinstance(model, nn.Module):
        if rest:
            raise UsageError(f"{name} returned inputs, but with a {type(model).__name__} rather than an nn.Module")
        has_examples = isinstance(model, torch.export.ExportedProgram)
        return Source(model, *((has_examples and model.example_inputs) or ()))
    model.eval()
    if not rest and _is_from_transformers(model):
        return _with_worked_out_inputs(model, None, "", options)

    inputs, shapes, *_ = *rest, None, None
    if isinstance(inputs, Mapping):
        source = Source(model, kwargs=dict(inputs), dynamic_shapes=shapes)
    else:
        args = () if inputs is None else inputs if isinstance(inputs, tuple | list) else (inputs,)
        source = Source(model, tuple(args), dynamic_shapes=shapes)
    if options.input:
        call = inspect.signature(model.forward).bind_partial(*source.args, **source.kwargs)
        call.arguments.update(source.call_from(options.input))
        source.args, source.kwargs = call.args, call.kwargs
    return source


def _find_factory(module: str, name: str) -> Any:
    """The current folder comes first, as it does for `python -m`."""
    path = Path(module).expanduser()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise UsageError(f"'{module}' does not exist")
    sys.path.insert(0, str((path.parent if is_file else Path()).absolute()))
    try:
        found = importlib.import_module(path.stem if is_file else module)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import '{module}': {error}") from error
    try:
        factory = operator.attrgetter(name)(found)
    except AttributeError:
        raise UsageError(f"'{module}' has no '{name}'") from None
    # Calling a model, or a CompiledModule's class, would not make one.
    is_class_of_functions = isinstance(factory, type) and issubclass(factory, CompiledModule)
    is_model = isinstance(factory, nn.Module) or not callable(factory) or is_class_of_functions
    return (lambda: factory) if is_model else factory


def _is_from_transformers(model: object) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def _as_argument(name: str, value: Any, example: Any) -> Any:
    if isinstance(example, Tensor):
        value = converted(name, value, arrays.dtype_name(example.dtype), may_round=True)
    if not isinstance(value, np.ndarray):
        return value
    return arrays.to_torch(converted(name, value, value.dtype.name, may_round=False), value.dtype.name)
