"""Reads the files of an ONNX export, and checks that they belong together."""

from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import helper

from turbine_te.errors import ArtifactError
from turbine_te.runtime import kinds
from turbine_te.runtime.manifest import (
    EXPORT_ID_MARK,
    MANIFEST_KEY,
    NEXT_SUFFIX,
    Manifest,
    ValueSpec,
    Variant,
    onnx_paths,
)
from turbine_te.runtime.manifest_reader import parse_manifest

_REMEDY = "keep all the files of an export together, under their own names"


def read_model(path: Path) -> onnx.ModelProto:
    kinds.require_kind(path, kinds.ONNX_MODEL)
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # from the file system or from protobuf
        raise ArtifactError(f"'{path}' is cut short or damaged, or is not an ONNX model: {error}") from error


def manifest_of(model: onnx.ModelProto, path: Path) -> Manifest:
    text = next((entry.value for entry in model.metadata_props if entry.key == MANIFEST_KEY), None)
    if not isinstance(text, str):
        raise ArtifactError(f"'{path}' has no manifest: it is cut short, or was not made by save_onnx")
    return parse_manifest(text, path)


def refuse_taken_names(path: Path, count: int) -> None:
    """Of the further files of an export to `path`. `llama-3.1.onnx` may well be a model of its own."""
    for further in onnx_paths(path, count)[1:]:
        if further.exists() and not _holds_further_function(further):
            raise ArtifactError(
                f"'{path}' needs the name '{further}' for one of its functions, and another file has it",
                remedy="move that file, or choose another name",
            )


def _holds_further_function(path: Path) -> bool:
    try:
        model = read_model(path)
        return model.graph.name in [variant.function for variant in manifest_of(model, path).variants[1:]]
    except ArtifactError:
        return False


def check_belongs(
    model: onnx.ModelProto, path: Path, variant: Variant, manifest: Manifest, replaced: Collection[str]
) -> None:
    """That `model` is the variant's graph, with its own data for all but the `replaced` tensors."""
    if model.graph.name != variant.function:
        raise ArtifactError(
            f"'{path}' holds the function '{model.graph.name}', and '{variant.function}' was expected",
            remedy=f"load the file without a number in its name, and {_REMEDY}",
        )
    if variant is not manifest.variants[0] and manifest_of(model, path).export_id != manifest.export_id:
        raise ArtifactError(f"'{path}' is not from the same export as the first file", remedy=_REMEDY)
    if not _fits(model.graph, variant, {tensor.key for tensor in manifest.tensors if tensor.mutable}):
        raise ArtifactError(f"the inputs and outputs of '{path}' are not those that its manifest lists")
    read = [each for each in model.graph.initializer if variant.tensor_names.get(each.name) not in replaced]
    for location in {field.value for each in read for field in each.external_data if field.key == "location"}:
        _check_data(path, location, manifest.export_id)


def _fits(graph: onnx.GraphProto, variant: Variant, mutable: Collection[str]) -> bool:
    inputs, outputs = ({each.name: each.type.tensor_type for each in side} for side in (graph.input, graph.output))

    def is_among(spec: ValueSpec, types: dict[str, onnx.TypeProto.Tensor]) -> bool:
        if (kind := types.get(spec.name)) is None or kind.elem_type not in helper.get_all_tensor_dtypes():
            return False
        is_number = spec.shape is None and not kind.shape.dim
        return is_number or helper.tensor_dtype_to_np_dtype(kind.elem_type).name == spec.dtype

    state = {name for name, key in variant.tensor_names.items() if key in mutable}
    return (
        all(is_among(spec, inputs) for spec in variant.inputs)
        and all(is_among(spec, outputs) for spec in variant.outputs)
        and inputs.keys() == state | {spec.name for spec in variant.inputs}
        and state <= {each.name for each in graph.initializer}
        and all(name in state and name + NEXT_SUFFIX in outputs for name in variant.in_place)
        and all(name in outputs for _, traced in variant.traces for name in traced)
    )


def _check_data(path: Path, location: str, export_id: str | None) -> None:
    data = path.parent / str(location)
    if data.name != location or not data.is_file():
        raise ArtifactError(f"'{path}' needs the file '{location}' beside it", remedy=_REMEDY)
    if export_id is not None:
        ending = EXPORT_ID_MARK + export_id.encode(errors="replace")
        try:
            with data.open("rb") as file:
                file.seek(max(0, data.stat().st_size - len(ending)))
                found = file.read()
        except OSError as error:
            raise ArtifactError(f"cannot read '{data}': {error.strerror}") from error
        if found != ending:
            problem = f"is not from the same export as '{path}'" if found.startswith(EXPORT_ID_MARK) else "is cut short"
            raise ArtifactError(f"'{data}' {problem}", remedy=_REMEDY)
