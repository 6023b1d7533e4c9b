"""Lowers a `Program` and writes its ONNX files."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir
import torch
from torch.fx import Node

from turbine_te.backends.inventory import embedded_bytes
from turbine_te.backends.onnx import serialize, tensorrt
from turbine_te.backends.onnx.graph import GraphBuilder
from turbine_te.backends.onnx.lowerings import lowerings
from turbine_te.backends.onnx.values import onnx_dtype
from turbine_te.dynamo.describe import describe, portable_requirements
from turbine_te.dynamo.nodes import arguments
from turbine_te.dynamo.overrides import choose_overrides
from turbine_te.dynamo.passes.fold_constants import FOLD, fold_constants
from turbine_te.dynamo.passes.simplify import simplify
from turbine_te.dynamo.program import Function, Program
from turbine_te.dynamo.rewrite import apply_rules
from turbine_te.dynamo.tensors import TensorTable
from turbine_te.errors import ExportError, UsageError
from turbine_te.ops.cache import ATTEND_TO_CACHE
from turbine_te.ops.registry import BODIES
from turbine_te.recipe import FP8_DTYPES
from turbine_te.runtime import arrays
from turbine_te.runtime.files import replacing
from turbine_te.runtime.manifest import MANIFEST_KEY, onnx_paths

# The opsets that each runtime's spelling is valid in, and the default.
_OPSETS = {"onnxruntime": (range(19, 25), 24), "tensorrt": (range(21, 25), 21)}
EMBEDDED_LIMIT = 2**31 - 2**26  # protobuf's limit, less room for the graph
_ALIGNMENT = 64
_SMALLEST_EXTERNAL_CONSTANT = 1024  # shape inference reads smaller ones, and cannot read external data


def save_onnx(program: Program, path: Path, runtime: str, opset: int | None) -> None:
    if runtime not in _OPSETS:
        raise UsageError(f"runtime must be 'onnxruntime' or 'tensorrt', but got {runtime!r}")
    allowed, default = _OPSETS[runtime]
    if (opset := default if opset is None else opset) not in allowed:
        raise UsageError(f"for {runtime}, opset must be from {allowed[0]} to {allowed[-1]}, but got {opset!r}")
    if not program.entry_points:
        raise ExportError("the module has no public function, so there is no ONNX graph to write")
    if meta := [key for key in program.keys_read() if program.tensors[key].value.is_meta]:
        raise ExportError(f"an ONNX file holds its weights, but '{min(meta)}' is on the meta device")

    program, folded = _lower(program, opset, for_tensorrt=runtime == "tensorrt")
    held = (node.meta["val"] for each in program.variants for node in each.graph.find_nodes(op="placeholder"))
    for dtype in {each.dtype for each in held if isinstance(each, torch.Tensor)}:
        if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 1 and dtype not in FP8_DTYPES):
            raise ExportError(f"ONNX runtimes cannot hold {dtype}", remedy="store or pass it in another type")

    manifest = describe(program)
    manifest.embedded_bytes = embedded_bytes(program)
    manifest.runtime, manifest.folded = runtime, folded
    variants = [variant for entry in manifest.entry_points for variant in entry.variants]
    paths = onnx_paths(path, len(variants))
    size = sum(program.tensors[key].value.nbytes for key in program.keys_read())
    data_path = path.with_name(f"{path.name}.data")
    # No file replaces an earlier one until all are complete.
    with ExitStack() as files:
        scratches = [files.enter_context(replacing(each)) for each in paths]
        data = None
        is_external = program.tensors.external or any(map(program.tensors.is_external, program.tensors))
        if size and (is_external or len(paths) > 1 or size > EMBEDDED_LIMIT):
            data = files.enter_context(files.enter_context(replacing(data_path)).open("wb"))
        store, models = _Store(program.tensors, data, data_path.name), []
        for function, variant in zip(program.variants, variants, strict=True):
            variant.requirements = portable_requirements(function)
            builder = GraphBuilder(function, program.tensors, store.content, opset, for_tensorrt=runtime == "tensorrt")
            models.append(builder.build(variant))
        for model, scratch in zip(models, scratches, strict=True):
            model.metadata_props[MANIFEST_KEY] = manifest.to_json()
            serialize.save(model, scratch)


def _lower(program: Program, opset: int, *, for_tensorrt: bool) -> tuple[Program, list[str]]:
    """Also returns the external parameters that were folded into other tensors."""
    program = program.copy()
    before = program.keys_read()
    for function in program.functions:
        choose_overrides(function, "onnx")
        if for_tensorrt:
            tensorrt.refuse_other_recipes(function)
        _mark_codes_and_scales(function)
    _, _, sources = fold_constants(program, at_load=False)
    for function in program.functions:
        apply_rules(function, {ATTEND_TO_CACHE: BODIES[ATTEND_TO_CACHE]})
        apply_rules(function, lowerings(opset, for_tensorrt=for_tensorrt))
        simplify(function)
    return program, [key for key in sorted(before & sources) if program.tensors.is_external(key)]


def _mark_codes_and_scales(function: Function) -> None:
    """Constant ones are computed now, so that a weight takes one byte and a scale is an initializer."""
    for node in function.graph.nodes:
        if getattr(node.target, "namespace", None) == "turbine_te":
            for name, operand in arguments(node).items():
                if isinstance(operand, Node) and (name.endswith("scale") or operand.meta["val"].dtype in FP8_DTYPES):
                    operand.meta[FOLD] = True


class _Store:
    """Hands out tensors, from memory or from a data file in which each is written once."""

    def __init__(self, tensors: TensorTable, file: BinaryIO | None, location: str) -> None:
        self._tensors, self._file, self._location = tensors, file, location
        self._offsets: dict[str, int] = {}

    def content(self, key: str, shape: Any) -> ir.TensorProtocol:
        value: torch.Tensor = self._tensors[key].value
        dtype, is_small = onnx_dtype(value.dtype), value.nbytes < _SMALLEST_EXTERNAL_CONSTANT
        if self._file is None or not value.nbytes or (is_small and not self._tensors.is_external(key)):
            return ir.Tensor(arrays.from_torch(self._tensors[key].content()).reshape(shape), dtype)
        if key not in self._offsets:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[key] = self._file.tell()
            self._file.write(arrays.as_bytes(arrays.from_torch(self._tensors[key].content())).data)
        return ir.ExternalTensor(
            self._location, self._offsets[key], value.nbytes, dtype, shape=ir.Shape(shape), name=key
        )
