"""Runs the files of an ONNX export on onnxruntime, and carries their state from call to call."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from turbine_te.errors import ArtifactError, UsageError
from turbine_te.runtime import onnx_files
from turbine_te.runtime.arrays import Array, numpy_dtype
from turbine_te.runtime.loans import keep_past_the_end, new_turn_lock, stop_if_exiting
from turbine_te.runtime.manifest import NEXT_SUFFIX, Manifest, Variant, onnx_paths
from turbine_te.runtime.parameters import Params, open_parameters
from turbine_te.runtime.requirements import check_sizes
from turbine_te.runtime.session import NUMBERS, explained

# Its telemetry would report users' models, and has a thread for which a forked child waits for ever at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime as ort

_FATAL_ONLY = 4  # errors are raised, so they need not be logged too


class OnnxSession:
    def __init__(self, path: Path, params: Params | None, threads: int) -> None:
        first = onnx_files.read_model(path)
        self.manifest = onnx_files.manifest_of(first, path)
        self._lock = new_turn_lock()
        keep_past_the_end(self)
        self._replaced = _read_parameters(self.manifest, path, params)
        self._kept_alive: list[Any] = []
        self._initial: dict[str, Array] = {}
        self._mutable = {tensor.key for tensor in self.manifest.tensors if tensor.mutable}
        if not (variants := self.manifest.variants):
            raise ArtifactError(f"the manifest of '{path}' lists no function")
        self._sessions: dict[str, ort.InferenceSession] = {}
        for variant, each in zip(variants, onnx_paths(path, len(variants)), strict=True):
            model = first if each == path else onnx_files.read_model(each)
            onnx_files.check_belongs(model, each, variant, self.manifest, self._replaced.keys())
            self._sessions[variant.function] = self._open(each, model, variant, threads)
        self._outputs = {
            name: [each.name for each in session.get_outputs()] for name, session in self._sessions.items()
        }
        self._state_keys = {
            variant.function: {name: key for name, key in variant.tensor_names.items() if key in self._mutable}
            for variant in variants
        }
        self.reset()

    @staticmethod
    def read_manifest(path: Path) -> Manifest:
        return onnx_files.manifest_of(onnx_files.read_model(path), path)

    def reset(self) -> None:
        with self._lock:
            self._state = {key: value.copy() for key, value in self._initial.items()}

    def save_state(self) -> dict[str, Array]:
        with self._lock:
            return {key: value.copy() for key, value in self._state.items()}

    def restore_state(self, saved: dict[str, Array]) -> None:
        with self._lock:
            self._state = saved

    def call(self, variant: Variant, values: Sequence[Any]) -> list[Any]:
        check_sizes(variant, values)
        session, names = self._sessions[variant.function], self._outputs[variant.function]
        binding, state = session.io_binding(), self._state_keys[variant.function]
        inputs = [
            np.asarray(value, spec.dtype if spec.shape is None else None, order="C")
            for spec, value in zip(variant.inputs, values, strict=True)
        ]
        with self._lock:
            stop_if_exiting()
            for spec, array in zip(variant.inputs, inputs, strict=True):
                binding.bind_input(spec.name, *_place(array))
            for name, key in state.items():
                binding.bind_input(name, *_place(self._state[key]))
            in_place = {name + NEXT_SUFFIX: self._state[state[name]] for name in variant.in_place}
            for name in names:
                binding.bind_output(name, *(_place(in_place[name]) if name in in_place else ()))
            try:
                session.run_with_iobinding(binding)
            except Exception as error:  # its error classes share no base
                raise explained(error) from None
            outputs = {
                name: _array(value)
                for name, value in zip(names, binding.get_outputs(), strict=True)
                if name not in in_place
            }
            for spec in variant.outputs:
                if spec.shape is None and outputs[spec.name].ndim:
                    raise ArtifactError(f"the manifest is damaged: it takes the tensor '{spec.name}' for a number")
            self._state.update(
                {key: outputs[name + NEXT_SUFFIX] for name, key in state.items() if name + NEXT_SUFFIX in outputs}
            )
        for key, traced in variant.traces:
            print(f"=== {key} ===", *(outputs[name] for name in traced), sep="\n", file=sys.stderr)
        for index in variant.mutated_inputs:
            if (name := variant.inputs[index].name + NEXT_SUFFIX) in outputs:
                values[index][...] = outputs[name]
        return [
            NUMBERS[spec.dtype](outputs[spec.name]) if spec.shape is None else outputs[spec.name]
            for spec in variant.outputs
        ]

    def _open(self, path: Path, model: onnx.ModelProto, variant: Variant, threads: int) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
        if self.manifest.runtime == "tensorrt":  # onnxruntime's optimizers change what that spelling computes
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            for tensor in model.graph.initializer:
                key = variant.tensor_names.get(tensor.name)
                if key in self._mutable:
                    self._initial[key] = (
                        self._replaced[key]
                        if key in self._replaced
                        else numpy_helper.to_array(tensor, str(path.parent))
                    )
                if key in self._replaced and self._replaced[key].size:
                    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                        _bits(self._replaced[key]).reshape(tensor.dims), tensor.data_type
                    )
                    options.add_external_initializers([tensor.name], [value])
                    self._kept_alive.append(value)
            return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise ArtifactError(f"onnxruntime cannot load '{path}': {error}") from error


def _read_parameters(manifest: Manifest, path: Path, params: Params | None) -> dict[str, Array]:
    if params is None:
        return {}
    if manifest.folded:
        raise UsageError(
            f"params= cannot apply to '{path}', in which '{manifest.folded[0]}' was folded into codes or scales",
            remedy="export the result of turbine_te.quantize, whose codes and scales are parameters themselves",
        )
    return {key: array for file in open_parameters(manifest, path, params) for key, array in file.arrays().items()}


def _place(array: Array) -> tuple[Any, ...]:
    return "cpu", 0, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ctypes.data


def _bits(array: Array) -> Array:
    return array if array.dtype.kind in "biuc" or array.dtype.char in "efd" else array.view(f"uint{8 * array.itemsize}")


def _array(value: ort.OrtValue) -> Array:
    """A view that keeps the value alive; onnxruntime's own conversion lacks bfloat16 and FP8."""
    dtype, length = (
        numpy_dtype(helper.tensor_dtype_to_np_dtype(value.element_type()).name),
        value.tensor_size_in_bytes(),
    )
    if not length:
        return np.empty(value.shape(), dtype)
    memory = (ctypes.c_uint8 * length).from_address(value.data_ptr())
    memory.owner = value
    return np.frombuffer(memory, dtype).reshape(value.shape())
