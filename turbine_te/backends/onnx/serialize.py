"""Writes a model with its weights inside, straight from their memory. Protobuf would hold three more copies of them."""

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from turbine_te.runtime import arrays

_LENGTH_DELIMITED = 2


def save(model: ir.Model, path: Path) -> None:
    """Takes the embedded weights out of `model`."""
    pieces: list[Any] = []
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.Tensor):
            header = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
            content = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [arrays.as_bytes(tensor.numpy()).data])
            pieces += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [header.SerializeToString(), *content])
            value.const_value = ir.Tensor(tensor.numpy().reshape(-1)[:0], tensor.dtype)
    proto = ir.to_proto(model)
    external = [each for each in proto.graph.initializer if each.external_data]
    proto.graph.ClearField("initializer")
    proto.graph.initializer.extend(external)
    graph = _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, [proto.graph.SerializeToString(), *pieces])
    proto.ClearField("graph")
    with path.open("wb") as file:
        file.writelines([proto.SerializeToString(), *graph])


def _field(number: int, pieces: list[Any]) -> list[Any]:
    return [_varint(number << 3 | _LENGTH_DELIMITED), _varint(sum(map(len, pieces))), *pieces]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
