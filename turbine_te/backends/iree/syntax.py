"""How types and the user's text are spelled in MLIR."""

from collections.abc import Sequence
from typing import Any

import torch
from iree.compiler.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE_ASM

from turbine_te.dynamo.sizes import static
from turbine_te.errors import ExportError

# The builtin and the torch type of each kind of symbolic number.
SCALARS = {
    torch.SymInt: ("i64", "!torch.int"),
    torch.SymFloat: ("f64", "!torch.float"),
    torch.SymBool: ("i1", "!torch.bool"),
}


def quote(text: str) -> str:
    """A string literal."""
    plain = {code for code in range(0x20, 0x7F) if chr(code) not in '"\\'}
    return '"' + "".join(chr(code) if code in plain else f"\\{code:02X}" for code in text.encode()) + '"'


def reference(name: str) -> str:
    return "@" + quote(name)


def dimensions(shape: Sequence[Any]) -> list[str]:
    return [
        str(size) if type(size) is int else "?" if (known := static(size)) is None else str(known) for size in shape
    ]


def builtin_type(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return SCALARS[type(example)][0]
    return f"tensor<{'x'.join([*dimensions(example.shape), element_type(example.dtype)])}>"


def element_type(dtype: torch.dtype) -> str:
    return _element(dtype).removeprefix("s").removeprefix("u")  # builtin integers have no sign


def torch_type(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return SCALARS[type(example)][1]
    return f"!torch.vtensor<[{','.join(dimensions(example.shape))}],{_element(example.dtype)}>"


def _element(dtype: torch.dtype) -> str:
    if dtype not in TORCH_DTYPE_TO_MLIR_TYPE_ASM:
        raise ExportError(f"IREE has no type for {dtype}", remedy="convert such tensors to a wider type")
    return str(TORCH_DTYPE_TO_MLIR_TYPE_ASM[dtype])
