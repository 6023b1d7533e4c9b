"""Lowers a `Program` and writes its ONNX files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
from turbine_te.ops.cache import ATTEND_TO_CACHE, MOVE_CACHE
from turbine_te.ops.registry import BODIES
from turbine_te.recipe import FP8_DTYPES
from turbine_te.runtime import arrays
from turbine_te.runtime.files import replacing
from turbine_te.runtime.manifest import EXPORT_ID_MARK, MANIFEST_KEY, onnx_paths
from turbine_te.runtime.onnx_files import refuse_taken_names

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
    paths = onnx_paths(path, len(manifest.variants))
    size = sum(program.tensors[key].value.nbytes for key in program.keys_read())
    is_external = program.tensors.external or any(map(program.tensors.is_external, program.tensors))
    has_data = size > 0 and (is_external or len(paths) > 1 or size > EMBEDDED_LIMIT)
    store, models = _Store(program.tensors, f"{path.name}.data" if has_data else None), []
    for function, variant in zip(program.variants, manifest.variants, strict=True):
        variant.requirements = portable_requirements(function)
        builder = GraphBuilder(function, program.tensors, store.content, opset, for_tensorrt=runtime == "tensorrt")
        models.append(builder.build(variant))
    with replacing(path) as scratch:
        refuse_taken_names(path, len(paths))
        if has_data or len(paths) > 1:
            manifest.export_id = store.write(scratch.parent, models)
        for model, each in zip(models, paths, strict=True):
            model.metadata_props[MANIFEST_KEY] = manifest.to_json()
            serialize.save(model, scratch.with_name(each.name))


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
        apply_rules(function, {op: BODIES[op] for op in (ATTEND_TO_CACHE, MOVE_CACHE)})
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
    """Hands out tensors, from memory or from a data file in which each stands once."""

    def __init__(self, tensors: TensorTable, location: str | None) -> None:
        self._tensors, self._location = tensors, location
        self._offsets: dict[str, int] = {}
        self._end = 0

    def content(self, key: str, shape: Any) -> ir.TensorProtocol:
        value: torch.Tensor = self._tensors[key].value
        dtype, is_small = onnx_dtype(value.dtype), value.nbytes < _SMALLEST_EXTERNAL_CONSTANT
        if self._location is None or not value.nbytes or (is_small and not self._tensors.is_external(key)):
            return ir.Tensor(arrays.from_torch(self._tensors[key].content()).reshape(shape), dtype)
        if key not in self._offsets:
            self._offsets[key] = self._end + -self._end % _ALIGNMENT
            self._end = self._offsets[key] + value.nbytes
        return ir.ExternalTensor(
            self._location, self._offsets[key], value.nbytes, dtype, shape=ir.Shape(shape), name=key
        )

    def write(self, folder: Path, models: Sequence[ir.Model]) -> str:
        """Returns the export's id: a digest of its graphs and its data. The data file ends with it."""
        digest = hashlib.sha256(b"".join(ir.to_proto(model).SerializeToString() for model in models))
        if self._location is None:
            return digest.hexdigest()
        with (folder / self._location).open("wb") as file:
            for key, offset in self._offsets.items():
                digest.update(content := arrays.as_bytes(arrays.from_torch(self._tensors[key].content())).data)
                file.writelines([bytes(offset - file.tell()), content])
            file.write(EXPORT_ID_MARK + digest.hexdigest().encode())
        return digest.hexdigest()
