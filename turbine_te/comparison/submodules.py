"""Finds the first submodule at which a compiled model parts from the eager one."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from turbine_te.aot import export
from turbine_te.runtime import load
from turbine_te.runtime.manifest import Manifest


class Exposed(nn.Module):
    """Returns the tensors that each call of a submodule gave, in the order that the calls ended."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, /, *args: Any, **kwargs: Any) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}

        def note(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            while name in found:
                name += "'"
            found[name] = [each.clone() for each in pytree.tree_leaves(output) if isinstance(each, Tensor)]

        hooks = [module.register_forward_hook(partial(note, name)) for name, module in self.model.named_modules()]
        try:
            self.model(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
        return found


def compiled_like(manifest: Manifest, model: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
    """For the back end that the manifest is of, on this machine."""
    exported = export(model, args=args, kwargs=kwargs)
    with tempfile.TemporaryDirectory() as folder:
        if manifest.runtime == "iree":
            exported.compile(path := Path(folder, "exposed.vmfb"))
        else:
            exported.save_onnx(path := Path(folder, "exposed.onnx"), runtime=manifest.runtime)
        return load(path)
