"""Loads a `.pt2` file that holds only data.

`torch.export.load` unpickles freely, loads compiled libraries, imports modules that the file names, and evaluates its
formulas and names as Python. So the whole archive is first checked against what a plain export writes.
"""

import ast
import importlib
import io
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import PT2ArchiveReader, load_pt2

import turbine_te.ops  # noqa: F401 (a saved graph may call them)
from turbine_te.dynamo.logs import quietly
from turbine_te.errors import ArtifactError

_GRAPH, _EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_TABLES = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW_TENSOR = re.compile(r"(weight|tensor)_\d+")
_INERT = re.compile(rf"data/(weights|constants)/{_RAW_TENSOR.pattern}|extra/.*|\.data/\w+|archive_\w+|byteorder")
_NAME = re.compile(r"[\w.+/\- ]*")  # it can end no string and call nothing
_OP = re.compile(
    r"torch\.ops\.(aten|prims|higher_order|turbine_te|transformers)\.(?!from_file|save|_print|print)\w+(\.\w+)?"
    r"|(_operator|math)\.\w+|torch\._?sym_\w+"
)
_CONTAINERS = re.compile(r"builtins\.(tuple|list|dict)|collections\.(OrderedDict|namedtuple)|transformers\..*")
_OUTPUT_MODULES = re.compile(r"\btransformers\.(?:models\.\w+\.)?modeling_\w+(?=\.\w+Output\w*\\)")
_ARITHMETIC = (
    *(ast.Expression, ast.Call, ast.Subscript, ast.Load, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_SIZE_NAMES = {
    *("Symbol", "Integer", "Float", "Rational", "Add", "Mul", "Pow", "Mod", "Max", "Min", "And", "Or", "Not", "Abs"),
    *("Equality", "Unequality", "StrictLessThan", "LessThan", "StrictGreaterThan", "GreaterThan", "true", "false"),
    *("Piecewise", "ExprCondPair", "floor", "ceiling", "oo", "int_oo", "inf", "L", "min", "max", "math"),
    *("size", "stride", "storage_offset", "ceil", "trunc"),
    *torch.utils._sympy.functions.__all__,
}


class _NotPlainError(Exception):
    pass


def load_program(path: Path, *, trust: bool) -> ExportedProgram:
    try:
        with path.open("rb") as file, quietly():
            archive = PT2ArchiveReader(file)
            if not trust:
                _check_archive(archive)
            # torch can rebuild transformers' output classes only once they are imported.
            for module in set(_OUTPUT_MODULES.findall(archive.read_string(_GRAPH))):
                importlib.import_module(module)
            file.seek(0)
            # torch.export.load would try a file that fails again, as an older format that is all pickles.
            return load_pt2(file).exported_programs["model"]
    except _NotPlainError as error:
        raise ArtifactError(
            f"'{path}' was not loaded, since that could run code: it has {error}",
            remedy="pass --trust if you would run it as a program",
        ) from error
    except ModuleNotFoundError:
        raise
    except OSError as error:
        raise ArtifactError(f"cannot read '{path}': {error.strerror}") from error
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ArtifactError(f"'{path}' is damaged, or torch.export.save did not write it: {reason}") from error


def _check_archive(archive: PT2ArchiveReader) -> None:
    names = archive.get_file_names()
    for name in names:
        if name not in (_GRAPH, _EXAMPLES, *_TABLES) and not _INERT.fullmatch(name):
            raise _NotPlainError(f"the file {name!r}")
    if len({name.lower() for name in names}) < len(names):
        raise _NotPlainError("two files of one name")
    for table in _TABLES:
        for name, entry in json.loads(archive.read_bytes(table))["config"].items():
            if entry["use_pickle"] or not _RAW_TENSOR.fullmatch(entry["path_name"]):
                raise _NotPlainError(f"a pickle for {name!r}")
            _check_json({name: entry}, ())
    _check_json(json.loads(archive.read_bytes(_GRAPH)), ())
    if examples := archive.read_bytes(_EXAMPLES):
        try:
            _check_examples(torch.load(io.BytesIO(examples), weights_only=True))
        except Exception as error:
            raise _NotPlainError("example inputs other than tensors, numbers and plain text") from error


def _check_examples(value: Any) -> None:
    """torch writes their keys and texts into the code of guards."""
    if isinstance(value, str):
        _check_text(value, ())
    for part in (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    ):
        _check_examples(part)


def _check_json(value: Any, keys: tuple[str, ...]) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _check_text(key, ("expr_str",) if keys == ("range_constraints",) else ())
            _check_json(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            _check_json(item, keys)
    elif isinstance(value, str):
        _check_text(value, keys)


def _check_text(text: str, keys: tuple[str, ...]) -> None:
    match keys:
        case (*_, "nodes", "metadata", _) | (*_, "nodes", "inputs", "arg", "as_string" | "as_strings"):
            is_plain = True  # the first is only shown, and the second is written out with repr
        case ("graph_module", "metadata", _):
            is_plain = True
        case (*_, "nodes", "target") | (*_, "as_operator"):
            is_plain = bool(_OP.fullmatch(text))
        case (*_, "expr_str") | ("guards_code",):
            is_plain = not re.search(r'["\\#\n]', text) and _is_arithmetic(ast.parse(text, mode="eval"))
        case (*_, "signature", "in_spec" | "out_spec"):
            is_plain = _is_plain_nesting(json.loads(text)[1])
        case _:
            is_plain = bool(_NAME.fullmatch(text))
    if not is_plain:
        raise _NotPlainError(f"the text {text[:80]!r}")


def _is_arithmetic(node: ast.AST) -> bool:
    """sympy evaluates a string that is an operand, so one may only name a symbol, a number or an input."""
    match node:
        case ast.Call(func=ast.Name(id="Symbol" | "Float"), args=[ast.Constant(value=str(text))], keywords=keywords):
            return bool(re.fullmatch(r"[\w.+-]+", text)) and all(_is_arithmetic(each.value) for each in keywords)
        case ast.Subscript(value=container, slice=ast.Constant(value=str(key))):
            return bool(_NAME.fullmatch(key)) and _is_arithmetic(container)
        case ast.Name(id=name):
            return name in _SIZE_NAMES or bool(re.fullmatch(r"[a-z]{1,3}\d+", name))
        case ast.Attribute(value=owner, attr=name):
            return name in _SIZE_NAMES and _is_arithmetic(owner)
        case ast.Constant(value=value):
            return isinstance(value, int | float | None)
    return isinstance(node, _ARITHMETIC) and all(map(_is_arithmetic, ast.iter_child_nodes(node)))


def _is_plain_nesting(spec: Any) -> bool:
    """An enum among the keys, or a defaultdict, would have torch import a module."""
    if spec["type"] is None:
        return True
    context = spec["context"]
    keys = context if spec["type"] == "collections.namedtuple" else json.loads(context or "null")
    are_plain = all(isinstance(key, int | str | None) for key in (keys if isinstance(keys, list) else [keys]))
    _check_json(keys, ())
    return (
        bool(_CONTAINERS.fullmatch(spec["type"])) and are_plain and all(map(_is_plain_nesting, spec["children_spec"]))
    )
