"""`turbine-te export`."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from turbine_te import aot, llm, recipe
from turbine_te.backends.iree.targets import is_gpu_target, resolve_gpu_target, resolve_target
from turbine_te.cli.checking import check
from turbine_te.cli.options import RECIPES
from turbine_te.cli.sources import Source, open_source
from turbine_te.cli.terminal import note, size_text, step
from turbine_te.comparison.plot import check_can_plot
from turbine_te.dynamo.logs import quietly
from turbine_te.errors import ExportError, UsageError
from turbine_te.quantization import quantize
from turbine_te.runtime.files import replacing
from turbine_te.runtime.onnx_files import refuse_taken_names


def main(options: Namespace) -> None:
    _check_options(options)
    with step(f"Loading {options.source}"):
        original = open_source(options)
    source = _quantized(original, options)
    with step("Tracing"):
        exported = _trace(source, options)
    # An earlier artifact stays until the new one has passed the comparison.
    with replacing(options.output) as scratch:
        if _is_onnx(options):
            with step("Writing ONNX"):
                refuse_taken_names(options.output, len(exported.program.variants))
                exported.save_onnx(scratch)
        else:
            with step(f"Compiling for {options.target or 'host'}"):
                exported.compile(scratch, target=options.target or "host")
        del exported
        outdated = _save_tokenizer(source, scratch, options.output) if source.cache_length else []
        if options.compare:
            check(source, None if source is original else original.model, scratch, options)
        sizes = {options.output.with_name(each.name): each.stat().st_size for each in sorted(scratch.parent.iterdir())}
    for path in outdated:
        path.unlink(missing_ok=True)
    note("Wrote " + ", ".join(f"{path} ({size_text(size)})" for path, size in sizes.items()))


def _is_onnx(options: Namespace) -> bool:
    return bool(options.output.suffix.lower() == ".onnx")


def _check_options(options: Namespace) -> None:
    """Before any long step."""
    if options.output.suffix.lower() not in (".vmfb", ".onnx"):
        raise UsageError(f"the output '{options.output}' must be a .vmfb or an .onnx file")
    for name in ("skip", "calibrate", "plot"):
        if vars(options)[name] is not None and options.fp8 is None:
            raise UsageError(f"--{name} needs --fp8")
    if options.fp8 and (options.fp8 == "delayed") != bool(options.calibrate):
        raise UsageError("--calibrate and --fp8 delayed need each other")
    if not options.compare and (options.plot or options.tolerance is not None):
        raise UsageError("--plot and --tolerance belong to the comparison, which --no-compare drops")
    if options.target and _is_onnx(options):
        raise UsageError("--target applies only to a .vmfb file")
    if options.target:
        (resolve_gpu_target if is_gpu_target(options.target) else resolve_target)(options.target)
    if options.plot:
        check_can_plot(options.plot)
    for path in filter(None, (options.output, options.plot)):
        if not os.access(path.parent, os.W_OK):
            raise UsageError(f"cannot write '{path}': its folder does not exist, or is read-only")


def _quantized(source: Source, options: Namespace) -> Source:
    if not isinstance(source.model, nn.Module) and (options.fp8 is not None or options.input):
        raise UsageError("--fp8 and --input need an nn.Module, and this source is traced already")
    if options.fp8 is None:
        return source
    chosen = getattr(recipe, RECIPES[options.fp8])() if options.fp8 else None
    calls = options.calibrate and [source.call_from([file]) for file in options.calibrate]
    with step("Quantizing"):
        return replace(source, model=quantize(source.model, chosen, calibrate=calls, skip=options.skip))


def _trace(source: Source, options: Namespace) -> aot.ExportOutput:
    model, external = source.model, options.external_params
    if source.cache_length:
        return llm.export(model, max_length=source.cache_length, external_params=external)
    if not isinstance(model, nn.Module):
        return aot.export(model, external_params=external)
    inputs = {"args": source.args, "kwargs": source.kwargs, "external_params": external}
    try:
        with quietly():
            return aot.export(model, dynamic_shapes=source.dynamic_shapes, **inputs)
    except ExportError as error:
        if not source.is_worked_out or "Constraints violated" not in str(error):
            raise
    note("The model does not trace alike at every size, so the artifact will check the conditions that it has.")
    shapes = pytree.tree_map_only(Dim, lambda dim: Dim.AUTO(max=dim.max), source.dynamic_shapes)
    return aot.export(model, dynamic_shapes=shapes, **inputs)


def _save_tokenizer(source: Source, scratch: Path, output: Path) -> list[Path]:
    """Returns the files of an earlier tokenizer that none replaces."""
    from turbine_te.cli.tokenizer import Tokenizer, tokenizer_paths  # its libraries come with transformers

    if tokenizer := Tokenizer.of(source.tokenizer):
        tokenizer.save_beside(scratch)
        return []
    note("The source has no tokenizer to save, so `generate` will need --tokenizer.")
    return list(tokenizer_paths(output))
