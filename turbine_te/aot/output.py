"""`ExportOutput`: an exported program that can be printed, saved and compiled."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.api import Output, Session
from iree.compiler.passmanager import PassManager

from turbine_te.backends.iree.compiler import compile_module, diagnosed
from turbine_te.backends.iree.cuda import compile_for_gpu
from turbine_te.backends.iree.module import BuiltModule, build_module
from turbine_te.backends.iree.targets import (
    CPU_FLAG,
    FEATURES_FLAG,
    CpuTarget,
    is_gpu_target,
    resolve_gpu_target,
    resolve_target,
)
from turbine_te.dynamo.program import Program
from turbine_te.dynamo.tensors import StoredTensor
from turbine_te.errors import UsageError
from turbine_te.runtime import arrays
from turbine_te.runtime.files import replacing
from turbine_te.runtime.manifest import PARAMETER_SCOPE, archive_path
from turbine_te.runtime.parameters import write_archive

_TORCH_PHASES = ("torch_ir", "custom_op_expansion", "import")
_IREE_PHASES = ("iree_internal", "full")


class ExportOutput:
    def __init__(self, program: Program, context: ir.Context | None = None) -> None:
        self.program, self._context = program, context
        self.compiled_module: Any = None  # the `CompiledModule` instance that stands for the program
        self._fingerprint: bytes | None = None  # of `mlir_module` as we last left it
        self._lowered = False

    @cached_property
    def session(self) -> Session:
        """IREE's compiler session. Flags set on it are passed on by `compile`, and take precedence over ours."""
        session = Session()
        session.set_flags("--iree-input-type=torch")
        return session

    @property
    def mlir_module(self) -> ir.Operation:
        """The live module, with no target and so no tuned kernels. If you change it, it is compiled as it is."""
        return self._portable.module.operation

    def print_readable(self, large_elements_limit: int = 50) -> None:
        print(
            self.mlir_module.get_asm(
                large_elements_limit=large_elements_limit, large_resource_limit=large_elements_limit
            )
        )

    def save_mlir(self, file_path: str | os.PathLike[str]) -> None:
        """Writes bytecode if the suffix is `.mlirbc`, and text otherwise."""
        path = Path(file_path)
        with replacing(path) as scratch, scratch.open("wb") as file:
            if path.suffix == ".mlirbc":
                self.mlir_module.write_bytecode(file)
            else:
                self.mlir_module.print(file=file, binary=True)

    def verify(self) -> None:
        try:
            self.mlir_module.verify()
        except ir.MLIRError as error:
            raise diagnosed("the module is not valid", str(error), self._portable.origins) from error

    def import_to(self, phase: str | None) -> None:
        """Lowers `mlir_module` in place: `full` replaces torch's ops by IREE's own input dialects."""
        if phase_of(phase) in _IREE_PHASES and not self._lowered:
            module, was_changed = self.mlir_module, self._is_changed()
            try:
                PassManager.parse("builtin.module(torch-to-iree)", module.context).run(module)
            except ir.MLIRError as error:
                raise diagnosed("IREE cannot lower the module", str(error), self._portable.origins) from error
            self._lowered, self._fingerprint = True, b"" if was_changed else _fingerprint(module)

    def compile(
        self,
        save_to: str | os.PathLike[str] | Output | None,
        *,
        target: str = "host",
        target_backends: str | Sequence[str] | None = ("llvm-cpu",),
    ) -> Output | None:
        """Compiles to an IREE module.

        Args:
            save_to: A path; with external parameters, an `.irpa` file is written beside it. Or a compiler `Output`
                to write to. Or None, to get an `Output` in memory.
            target: `host`, `x86-64-v3`, `x86-64-v4`, `x86-64-v4-bf16`, `aarch64`, or an LLVM CPU name. For a GPU,
                `cuda:sm_80`, `cuda:sm_89` or `cuda:sm_90`, which also chooses the back end.
            target_backends: IREE's back ends; None leaves the choice to the flags of `session`. Only `llvm-cpu`
                alone gets tuned kernels.
        """
        if not isinstance(save_to, str | os.PathLike | Output | None):
            raise UsageError(f"save_to must be a path, a compiler Output or None, but got a {type(save_to).__name__}")
        if isinstance(save_to, str | os.PathLike):
            self._compile_to_files(Path(save_to), target, target_backends)
            return None
        with tempfile.TemporaryDirectory() as folder:
            self._compile(path := Path(folder, "module.vmfb"), target, target_backends)
            output = Output.open_membuffer() if save_to is None else save_to
            output.write(path.read_bytes())
        output.keep()
        return output if save_to is None else None

    def save_onnx(
        self, path: str | os.PathLike[str], *, runtime: str = "onnxruntime", opset: int | None = None
    ) -> None:
        """Writes the program as standard ONNX.

        Args:
            path: The file. External data goes to the same name with `.data` added.
            runtime: `onnxruntime` or `tensorrt`, which need different spellings of FP8.
            opset: By default 24 for onnxruntime and 21 for TensorRT.
        """
        from turbine_te.backends.onnx.writer import save_onnx  # onnxscript takes a second to import

        save_onnx(self.program, Path(path), runtime, opset)

    @cached_property
    def _portable(self) -> BuiltModule:
        built = build_module(self._identified(), None, self._context or self.session.context)
        self._fingerprint = _fingerprint(built.module.operation)
        return built

    def _is_changed(self) -> bool:
        return self._fingerprint is not None and self._fingerprint != _fingerprint(self.mlir_module)

    @cached_property
    def _archived(self) -> list[StoredTensor]:
        """What `compile` writes beside the module."""
        table = self.program.tensors
        # Tensors that are external by their own declaration have a file that the user makes, and may have made there.
        external = [tensor for tensor in table.values() if table.external and tensor.scope == PARAMETER_SCOPE]
        return [] if any(tensor.value.is_meta for tensor in external) else external

    @cached_property
    def _export_id(self) -> str | None:
        """A digest of the parameters, so that equal exports give equal files."""
        digest = hashlib.sha256()
        for tensor in self._archived:
            digest.update(repr((tensor.names[0], tensor.value.dtype, tensor.value.shape)).encode())
            digest.update(arrays.as_bytes(arrays.from_torch(tensor.content())).data)
        return digest.hexdigest() if self._archived else None

    def _identified(self) -> Program:
        return replace(self.program, export_id=self._export_id)

    def _compile_to_files(self, path: Path, target: str, backends: str | Sequence[str] | None) -> None:
        if self.program.tensors.external and path.suffix == ".irpa":
            raise UsageError(f"'{path}' is named as a parameter file; give the module another suffix, such as .vmfb")
        with replacing(path) as scratch:
            if self._archived:
                contents = {tensor.names[0]: arrays.from_torch(tensor.content()) for tensor in self._archived}
                write_archive(archive_path(scratch), contents, self._export_id)
            self._compile(scratch, target, backends)

    def _compile(self, path: Path, target_name: str, backends: str | Sequence[str] | None) -> None:
        user_flags = list(self.session.get_flags(non_default_only=True)) if "session" in vars(self) else []
        names = backends.split(",") if isinstance(backends, str) else list(backends or ())
        if is_gpu_target(target_name):
            self._compile_for_gpu(path, target_name, names, user_flags)
            return
        if "llvm-cpu" in names:
            target = _target(target_name, user_flags)
            user_flags = [flag for flag in user_flags if flag.partition("=")[0] not in (CPU_FLAG, FEATURES_FLAG)]
        elif target_name != "host":
            raise UsageError(f"target={target_name!r} names a CPU, but target_backends does not include llvm-cpu")
        flags = [*(target.flags if "llvm-cpu" in names else ()), *user_flags]
        flags += [f"--iree-hal-target-backends={','.join(names)}"] if names else []
        if names == ["llvm-cpu"] and not self._is_changed():
            built = build_module(self._identified(), target, ir.Context())
        else:
            built = self._portable
        compile_module(built.module.operation, path, flags, built.origins)

    def _compile_for_gpu(self, path: Path, target_name: str, backends: list[str], user_flags: list[str]) -> None:
        if backends not in ([], ["cuda"], ["llvm-cpu"]):  # the last is the default
            raise UsageError(f"target={target_name!r} conflicts with target_backends={backends}")
        if self._is_changed():
            raise UsageError(
                f"mlir_module was changed, and target={target_name!r} builds a module of its own",
                remedy='pass target_backends="cuda" alone, for IREE\'s own code',
            )
        compile_for_gpu(self._identified(), resolve_gpu_target(target_name), path, user_flags)


def phase_of(phase: str | None) -> str:
    name = str(phase or "import").lower().replace("-", "_")
    if name not in _TORCH_PHASES + _IREE_PHASES:
        raise UsageError(f"unknown phase {phase!r}; the phases are {', '.join(_TORCH_PHASES + _IREE_PHASES)}")
    return name


def _target(name: str, user_flags: Sequence[str]) -> CpuTarget:
    """iree-turbine's users name their CPU by a flag of the session."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"target must be the name of a CPU, but got {name!r}")
    given = dict(flag.partition("=")[::2] for flag in user_flags)
    if CPU_FLAG in given and name not in ("host", given[CPU_FLAG]):
        raise UsageError(f"target={name!r} conflicts with the session's flag {CPU_FLAG}={given[CPU_FLAG]}")
    features = given.get(FEATURES_FLAG, "")
    return resolve_target(given.get(CPU_FLAG, name), "" if features == "host" else features)


def _fingerprint(module: ir.Operation) -> bytes:
    return hashlib.sha256(module.get_asm(binary=True, large_resource_limit=0, print_generic_op_form=True)).digest()
