"""A procedure's signature, and the `self` that its body gets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.utils import _pytree as pytree

from turbine_te.aot.abstract import Abstract
from turbine_te.aot.procedures.trace import current_trace
from turbine_te.aot.procedures.values import as_argument, conformed, load, paired, store
from turbine_te.dynamo.model_state import show_in_errors
from turbine_te.errors import ProcedureTraceError, UndeclaredError, UsageError


class Procedure:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        show_in_errors(function)
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters:
            raise UsageError(f"the procedure '{name}' must take self", remedy="for a helper, use @jittable")
        for parameter in parameters[1:]:
            if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                raise UsageError(f"the procedure '{name}' can only have positional parameters, but has '{parameter}'")
            if parameter.default is parameter.empty:
                raise UsageError(
                    f"parameter '{parameter.name}' of the procedure '{name}' needs a default value that gives its type",
                    remedy=f"write, for example, {parameter.name}=AbstractTensor(None, 4)",
                )
        self.types = {parameter.name: parameter.default for parameter in parameters[1:]}
        self.signature = inspect.Signature(
            [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in self.types]
        )

    def check_types(self) -> None:
        for parameter, tree in self.types.items():
            for leaf in pytree.tree_leaves(tree):
                if not isinstance(leaf, Abstract):
                    raise ProcedureTraceError(
                        f"parameter '{parameter}' of '{self.name}' has a {type(leaf).__name__} for a type",
                        remedy="use AbstractTensor, an abstract scalar such as AbstractIndex, or abstractify(example)",
                    )

    def __call__(self, receiver: Receiver, /, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"in the call of '{self.name}': {error}") from None
        arguments = []
        current_trace(self.name).reach.add(self.function)
        for parameter, tree in self.types.items():
            leaves = paired(tree, given[parameter], f"argument '{parameter}' of '{self.name}'")
            values = [as_argument(conformed(value, kind, label), kind) for kind, value, label in leaves]
            arguments.append(pytree.tree_unflatten(values, pytree.tree_structure(tree)))
        return self.function(receiver, *arguments)


class Receiver:
    """Its attributes are the module's globals and functions."""

    def __init__(self, trees: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]], owner: type) -> None:
        vars(self).update(_Receiver__members=(trees, functions), _Receiver__owner=owner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `super()`."""
        return self.__owner  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        trees, functions = self.__members
        if name in trees:
            return load(trees[name])
        if name not in functions:
            raise UndeclaredError(f"the module has no global or function '{name}'")
        return partial(functions[name], self) if isinstance(functions[name], Procedure) else functions[name]

    def __setattr__(self, name: str, value: Any) -> None:
        trees, _ = self.__members
        if name not in trees:
            raise UndeclaredError(
                f"'{name}' cannot be assigned, since it is not a global", remedy="declare it with export_global"
            )
        store(trees[name], value, f"self.{name}")
