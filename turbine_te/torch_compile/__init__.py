"""The back end of `torch.compile(model, backend="turbine_te")`."""

from turbine_te.torch_compile.entry import backend
from turbine_te.torch_compile.runner import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
