"""Everything that can be known of the GPU's code without running it."""

import importlib.util
import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.cuda.cases import E4M3, make
from tests.cuda.interpreter import Interpreted
from tests.cuda.models import MODELS
from turbine_te import aot
from turbine_te.errors import ArtifactError, CompileError, UsageError
from turbine_te.kernels.cuda.binary import build
from turbine_te.kernels.cuda.gpu import GPUS
from turbine_te.kernels.cuda.matmul import Matmul, Tile
from turbine_te.kernels.cuda.tiling import tiled
from turbine_te.runtime import cuda_driver
from turbine_te.runtime.cuda_driver import InstalledGpu
from turbine_te.runtime.model import read_manifest as manifest_of

# Between them they reach every branch of every kernel.
_KERNEL_CASES = ("fused FP8 epilogue", "recipe block", "mixed operands", "activations", "every code", "odd addresses")
_KERNEL_CASES += ("attention bfloat16", "cache float16")


def kernels_of(name, architecture):
    return dict.fromkeys(Interpreted(make(name).export().program, architecture).kernels)


def ptx_of(kernel):
    return build(kernel.launch(), kernel.gpu, "kernel", kernel.scratch_bytes()).ptx


@pytest.mark.parametrize("architecture", GPUS)
@pytest.mark.parametrize("name", _KERNEL_CASES)
def test_kernels_compile(name, architecture):
    for kernel in kernels_of(name, architecture):
        ptx, launch = ptx_of(kernel), kernel.launch()
        assert "tf32" not in ptx
        widths = re.findall(r"\.param \.u(\d+)", ptx.partition(".entry kernel(")[2].partition(")")[0])
        assert widths == ["64"] * (len(launch.buffers) + bool(kernel.scratch_bytes())) + ["32"] * launch.size_count
        if kernel.name == "matmul" and kernel.tile.rows >= 64 and name in _KERNEL_CASES[:2]:
            assert re.search(r"mma\S*\.bf16\.bf16" if architecture == "sm_80" else r"mma\S*\.e4m3\.e4m3", ptx)
        if kernel.name == "rows" and kernel.quantization:
            # An approximate quotient, or a detour through float16, would change some codes.
            assert set(re.findall(r"\bdiv\.\S*f32", ptx)) == {"div.rn.f32"}
            assert architecture != "sm_90" or re.search(r"\bcvt\.rn\.satfinite\.e\dm\dx2\.f32", ptx)


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
def test_fp8_sums_move_to_float32(architecture):
    """Triton would gladly fold that addition into the tensor cores' own sum. Nothing else here adds floats."""
    product = Matmul(GPUS[architecture], None, 4096, 4096, E4M3, E4M3, torch.float32)
    _, *kernels = tiled(product, None)
    for kernel in kernels:
        assert kernel.tile.depth <= 128
        assert len(re.findall(r"\badd(\.rn)?\.f32", ptx_of(kernel))) >= 32


@pytest.mark.parametrize("architecture", GPUS)
def test_a_whole_model_compiles(tmp_path, architecture):
    layer = tte.quantize(tte.nn.TransformerLayer(64, 128, 2, activation="swiglu", params_dtype=torch.bfloat16).eval())
    x, path = torch.randn(5, 1, 64).bfloat16(), tmp_path / "layer.vmfb"
    aot.export(layer, x, dynamic_shapes=({0: Dim("length", max=16)},)).compile(path, target=f"cuda:{architecture}")
    manifest, content = manifest_of(path), path.read_bytes()
    assert (manifest.gpu, manifest.architecture) == (architecture, None)
    assert manifest.kernels == {"rows": 4, "matmul": 4, "attention": 1}
    assert layer.layernorm_mlp.fc2_weight.view(torch.uint8).numpy().tobytes() in content
    assert b"turbine_te/kernels" not in content


def test_irees_own_products_do_not_use_tf32(tmp_path):
    make("convolutions", MODELS).export().compile(path := tmp_path / "model.vmfb", target="cuda:sm_80")
    assert b"fma.rn.f32" in path.read_bytes()
    assert b"tf32" not in path.read_bytes()


def test_a_kernel_that_does_not_fit_is_an_error():
    product = Matmul(GPUS["sm_80"], 64, 64, 512, *[torch.float16] * 3, tile=Tile(64, 64, 512, 4, 2))
    with pytest.raises(CompileError, match=r"cannot compile the kernel kernel: it needs \d+ shared bytes"):
        ptx_of(product)


def test_bad_targets_are_refused(tmp_path, monkeypatch):
    exported, path = aot.export(nn.ReLU(), torch.ones(2)), tmp_path / "model.vmfb"
    for target in ("cuda", "cuda:sm_75", "cuda:0"):
        with pytest.raises(UsageError, match="cuda:sm_80, cuda:sm_89, cuda:sm_90"):
            exported.compile(path, target=target)
    with pytest.raises(UsageError, match="conflicts with target_backends"):
        exported.compile(path, target="cuda:sm_90", target_backends="vmvx")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"install turbine-te\[cuda\]"):
        exported.compile(path, target="cuda:sm_90")


def test_load_refuses_a_missing_or_unfit_gpu(tmp_path, monkeypatch):
    aot.export(nn.ReLU(), torch.ones(2)).compile(path := tmp_path / "model.vmfb", target="cuda:sm_90")
    with monkeypatch.context() as patch:
        patch.setattr(cuda_driver, "_driver", lambda: cuda_driver.ctypes.CDLL(tmp_path / "libcuda.so.1"))
        with pytest.raises(ArtifactError, match=r"built for an NVIDIA GPU \(sm_90\), and none can be used here"):
            tte.load(path)
    gpus = [InstalledGpu(0, "T4", 75), InstalledGpu(1, "A10", 86), InstalledGpu(2, "B200", 100)]
    monkeypatch.setattr(cuda_driver, "installed_gpus", lambda: gpus)
    with pytest.raises(ArtifactError, match=r"built for sm_90, and this machine has T4 \(sm_75\), A10"):
        tte.load(path)
    assert [cuda_driver.choose_gpu(name).name for name in ("sm_80", "sm_89")] == ["A10", "B200"]
