"""The declarations of a `CompiledModule`'s globals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any, TypedDict, Unpack

import torch
from torch import nn
from torch.utils import _pytree as pytree

from turbine_te.aot.abstract import Abstract, AbstractScalar, type_of
from turbine_te.dynamo.model_state import members
from turbine_te.dynamo.tensors import StoredTensor, TensorTable
from turbine_te.dynamo.traits import ExternalTensorTrait
from turbine_te.errors import UsageError
from turbine_te.runtime.manifest import PARAMETER_SCOPE


class Options(TypedDict, total=False):
    mutable: bool | None
    external: bool | None  # read it from a parameter file
    external_scope: str | None
    name_mapper: Callable[[str], str | None] | None  # from `<attribute>.<leaf>` to its key in that file
    uninitialized: bool | None


@dataclass(frozen=True)
class Global:
    name: str
    key: str  # in the table of tensors
    type: Abstract


@dataclass(eq=False)
class Globals:
    """A tree of tensors and abstract values."""

    tree: Any
    names: list[str]  # of its leaves
    options: Options
    model: nn.Module | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        options = self.options
        if unknown := options.keys() - Options.__annotations__.keys():
            raise UsageError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
        if options.get("uninitialized") and options.get("external"):
            raise UsageError("a global with external=True has a value, so it cannot also have uninitialized=True")
        if options.get("uninitialized") and not options.get("mutable"):
            raise UsageError("a global with uninitialized=True needs mutable=True")
        for name, leaf in zip(self.names, pytree.tree_leaves(self.tree), strict=True):
            if not isinstance(leaf, torch.Tensor | Abstract):
                raise UsageError(f"a global is a tensor or an abstract value, but '{name}' is a {type(leaf).__name__}")

    def enter(self, attribute: str, tensors: TensorTable) -> Any:
        """Returns the tree with a `Global` for each leaf. Of two declarations of a tensor, the first holds."""
        leaves, structure = pytree.tree_flatten(self.tree)
        tied: dict[int, list[tuple[str, bool]]] = {}
        for name, value, persistent in members(self.model) if self.model else ():
            tied.setdefault(id(value), []).append((name, persistent))
        entered = []
        for name, leaf in zip(self.names, leaves, strict=True):
            key = tensors.key_of(leaf) if isinstance(leaf, torch.Tensor) else None
            key = key or self._add(attribute, name, leaf, tied.get(id(leaf), []), tensors)
            kind = leaf if isinstance(leaf, AbstractScalar) else type_of(tensors[key].value)
            entered.append(Global(_joined(attribute, name), key, kind))
        return pytree.tree_unflatten(entered, structure)

    def _add(self, attribute: str, name: str, leaf: Any, in_model: list[tuple[str, bool]], tensors: TensorTable) -> str:
        options, logical = self.options, _joined(attribute, name)
        external, scope = options.get("external"), options.get("external_scope")
        value = leaf if isinstance(leaf, torch.Tensor) else _zeros(logical, leaf, "meta" if external else "cpu")
        persistent = value is leaf and (not in_model or any(persistent for _, persistent in in_model))
        names = [logical]
        if trait := ExternalTensorTrait.get(value):
            names, scope, external = [trait.external_name], trait.external_scope if scope is None else scope, True
        elif external or (external is None and tensors.external and persistent):
            mapper = options.get("name_mapper") or (lambda _: None)
            names = [mapper(each) or each for each in (logical, *(_joined(attribute, tie) for tie, _ in in_model))]
            # The model's own checkpoint then serves as the parameter file too.
            names += [] if external else [tie for tie, _ in in_model if not tensors.has_name(tie)]
            external = True
        stored = StoredTensor(
            tuple(dict.fromkeys(names)),
            value,
            persistent,
            scope=(scope or PARAMETER_SCOPE) if external else None,
            symbol=f"_{logical}",
            declared=True,
            writable=bool(options.get("mutable")),
        )
        return tensors.add(logical, stored)


def export_global(value: torch.Tensor | Abstract, *, name: str = "global", **options: Unpack[Options]) -> Globals:
    """An abstract value starts at zero."""
    if not isinstance(value, torch.Tensor | Abstract):
        raise UsageError(
            f"export_global takes a tensor or an abstract value, but got a {type(value).__name__}",
            remedy="use export_global_tree for several",
        )
    return Globals(value, [name], options)


def export_global_tree(tree: Any, **options: Unpack[Options]) -> Globals:
    paths: list[Any] = [path for path, _ in pytree.tree_flatten_with_path(tree)[0]]
    return Globals(tree, [".".join(str(astuple(step)[0]) for step in path) for path in paths], options)


def export_parameters(nn_module: nn.Module, **options: Unpack[Options]) -> Globals:
    parameters = dict(_checked(nn_module).named_parameters())
    return Globals(parameters, list(parameters), options, nn_module)


def export_buffers(nn_module: nn.Module, **options: Unpack[Options]) -> Globals:
    buffers = dict(_checked(nn_module).named_buffers())
    return Globals(buffers, list(buffers), options, nn_module)


def abstractify(tree: Any) -> Any:
    """The same tree, with the abstract type of each tensor or declared global."""

    def abstract(leaf: Any) -> Any:
        if isinstance(leaf, Globals):
            return abstractify(leaf.tree)
        if not isinstance(leaf, torch.Tensor | Abstract):
            raise UsageError(f"a {type(leaf).__name__} has no abstract type")
        return type_of(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return pytree.tree_map(abstract, tree)


def _checked(nn_module: object) -> nn.Module:
    if not isinstance(nn_module, nn.Module):
        raise UsageError(f"expected an nn.Module, but got a {type(nn_module).__name__}")
    return nn_module


def _zeros(name: str, kind: Abstract, device: str) -> torch.Tensor:
    if None in kind.size:
        raise UsageError(
            f"Cannot create initialization value for dynamic shaped tensor: '{name}' is {kind}",
            remedy="declare it at its largest size, and keep its length in another global",
        )
    return torch.zeros(kind.size, dtype=kind.dtype, device=device)  # type: ignore[arg-type]


def _joined(attribute: str, leaf: str) -> str:
    return f"{attribute}.{leaf}" if leaf else attribute
