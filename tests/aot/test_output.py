import subprocess
import sys
from pathlib import Path

import iree.compiler
import iree.runtime as rt
import numpy as np
import pytest
import torch
from iree.compiler import ir
from iree.compiler.api import Output
from torch import nn

import turbine_te as tte
from tests.support import assert_same, mlp
from turbine_te import TurbineError, aot


@pytest.fixture
def model():
    return mlp(8, 40, 4)


@pytest.fixture
def exported(model):
    return aot.export(model, torch.ones(3, 8))


def stock_module(content):
    config = rt.Config("local-task")
    return rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, content), config)


def test_in_memory_output_runs_on_the_stock_runtime(model, exported):
    before, x = str(exported.mlir_module), torch.randn(3, 8)
    module = stock_module(exported.compile(save_to=None).map_memory())
    np.testing.assert_allclose(module.main(x.numpy()).to_host(), model(x), atol=1e-6)
    assert module.vm_module.name == "module"
    assert "main$async" in module.vm_module.function_names
    assert str(exported.mlir_module) == before


def test_a_compiler_output_as_the_destination(model, exported, tmp_path):
    output = Output.open_file(str(tmp_path / "model.vmfb"))
    assert exported.compile(output, target_backends="llvm-cpu") is None
    output.close()
    assert_same(tte.load(tmp_path / "model.vmfb"), model, torch.randn(3, 8))


@pytest.mark.parametrize("external", [False, True])
def test_stock_iree_run_module(model, tmp_path, external):
    model, x = tte.quantize(model), torch.randn(3, 8)
    aot.export(model, x, external_params=external).compile(tmp_path / "m.vmfb")
    np.save(tmp_path / "x.npy", x.numpy())
    command = [Path(sys.executable).with_name("iree-run-module"), "--module=m.vmfb", "--function=main"]
    command += ["--input=@x.npy", "--output=@y.npy", *(["--parameters=model=m.irpa"] if external else [])]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model(x), atol=1e-6)


@pytest.mark.parametrize("name", ["model.mlir", "model.mlirbc"])
def test_saved_mlir_compiles_by_itself(model, exported, tmp_path, name):
    exported.save_mlir(str(tmp_path / name))
    assert (tmp_path / name).read_bytes().startswith(b"ML\xefR" if name.endswith("bc") else b"module @module")
    content = iree.compiler.compile_file(str(tmp_path / name), target_backends=["llvm-cpu"])
    x = torch.randn(3, 8)
    np.testing.assert_allclose(stock_module(content).main(x.numpy()).to_host(), model(x), atol=1e-6)


def test_print_readable_leaves_out_the_weights(capsys):
    exported = aot.export(nn.Linear(200, 200), torch.ones(200))
    exported.print_readable()
    text = capsys.readouterr().out
    assert "torch.aten" in text
    assert len(text) < 20_000


def test_verify_and_lowering_in_place(model, exported, tmp_path):
    assert exported.verify() is None
    assert exported.mlir_module.context is exported.session.context
    exported.import_to("FULL")
    assert "torch.aten" not in str(exported.mlir_module)
    exported.compile(tmp_path / "model.vmfb")
    run = tte.load(tmp_path / "model.vmfb")
    assert run.manifest.kernels
    assert_same(run, model, torch.randn(3, 8))
    with pytest.raises(ValueError, match="unknown phase"):
        exported.import_to("INPUT")
    with exported.session.context:
        exported.mlir_module.regions[0].blocks[0].operations[0].attributes["sym_name"] = ir.StringAttr.get("gone")
    with pytest.raises(TurbineError, match="not valid"):
        exported.verify()


def test_a_changed_module_is_what_gets_compiled(exported):
    exported.mlir_module.attributes["sym_name"] = ir.StringAttr.get("renamed", exported.session.context)
    assert stock_module(exported.compile(None).map_memory()).vm_module.name == "renamed"


def test_session_flags_and_other_back_ends(model, tmp_path):
    x, path = torch.randn(3, 8), tmp_path / "model.vmfb"
    exported = aot.export(model[0], x)
    exported.compile(path, target_backends="vmvx")
    assert_same(tte.load(path), model[0], x)
    exported.session.set_flags("--iree-llvmcpu-target-cpu=x86-64-v2")
    exported.compile(path)
    assert "sse4.2" in tte.load(path).manifest.cpu_features
    assert "avx" not in tte.load(path).manifest.cpu_features
    exported.session.set_flags("--iree-hal-target-backends=llvm-cpu")
    exported.compile(path, target_backends=None)
    assert_same(tte.load(path), model[0], x)


def test_a_failure_has_diagnostics_and_keeps_the_earlier_files(model, tmp_path):
    path = tmp_path / "model.vmfb"
    aot.export(model, torch.ones(8), external_params=True).compile(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    other = aot.export(mlp(), torch.ones(8), external_params=True)
    with pytest.raises(RuntimeError, match="nonesuch"):
        other.compile(path, target_backends="nonesuch")
    with pytest.raises(ValueError, match="unknown target 'pentium9'"):
        other.compile(path, target="pentium9")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "x86-64-v4-bf16", "aarch64", "znver4", "neoverse-v2"])
def test_any_target_compiles_from_any_machine(model, tmp_path, target):
    aot.export(tte.quantize(model), torch.ones(9, 8)).compile(tmp_path / "model.vmfb", target=target)
    machine = 0xB7 if target in ("aarch64", "neoverse-v2") else 0x3E
    content = (tmp_path / "model.vmfb").read_bytes()
    assert content[content.index(b"\x7fELF") + 18] == machine
