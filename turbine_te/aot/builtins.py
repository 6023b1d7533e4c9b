"""What the body of a `CompiledModule` is written with."""

from turbine_te.aot.abstract import (
    AbstractBool,
    AbstractF32,
    AbstractF64,
    AbstractI32,
    AbstractI64,
    AbstractIndex,
    AbstractTensor,
)
from turbine_te.aot.declarations import (
    abstractify,
    export_buffers,
    export_global,
    export_global_tree,
    export_parameters,
)
from turbine_te.aot.emitter import IREE
from turbine_te.aot.jittables import jittable

__all__ = [
    "IREE",
    "AbstractBool",
    "AbstractF32",
    "AbstractF64",
    "AbstractI32",
    "AbstractI64",
    "AbstractIndex",
    "AbstractTensor",
    "abstractify",
    "export_buffers",
    "export_global",
    "export_global_tree",
    "export_parameters",
    "jittable",
]
