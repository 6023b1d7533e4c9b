"""Says what a file is, when it is not what was asked for."""

import re
from pathlib import Path

from turbine_te.errors import ArtifactError

MODULE, ONNX_MODEL = "an IREE module", "an ONNX model"
ARCHIVE, SAFETENSORS = "an IREE parameter archive", "a safetensors file"
# How each kind begins, and what to do about it.
_KINDS = [
    (rb"\Z", "empty", None),
    (rb"PK\x03\x04.{26}module\.fb|.{8}IREE", MODULE, "pass it to load under a name that ends in .vmfb"),
    (rb"IRPA", ARCHIVE, "pass it as params=, under a name that ends in .irpa"),
    (rb".{4}\0{4}\{", SAFETENSORS, "pass it as params=, under a name that ends in .safetensors"),
    (rb"\x08.[\x12\x3a\x42]", ONNX_MODEL, "pass it to load under a name that ends in .onnx"),
    (rb"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "download the file itself"),
    (
        rb"PK\x03\x04.{60}|\x80[\x02-\x05]\x8a",
        "a zip file or a pickle, such as torch saves, which is never loaded",
        None,
    ),
    (rb"ML\xefR|module @", "MLIR", "compile it first"),
    (rb"GGUF", "a GGUF file", None),
    (rb"\x1f\x8b\x08", "compressed with gzip", "unpack it first"),
]


def require_kind(path: Path, wanted: str) -> None:
    """A file of no known kind passes, for its reader to judge."""
    try:
        if path.exists() and not path.is_file():
            raise ArtifactError(f"'{path}' is not {wanted}: it is {'a folder' if path.is_dir() else 'no regular file'}")
        with path.open("rb") as file:
            start = file.read(64)
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot read '{path}': {getattr(error, 'strerror', error)}") from error
    kind, remedy = next((each[1:] for each in _KINDS if re.match(each[0], start, re.DOTALL)), (wanted, None))
    if kind != wanted:
        raise ArtifactError(f"'{path}' is not {wanted}: it is {kind}", remedy=remedy)
