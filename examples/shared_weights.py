"""Two exported programs in one module: an autoencoder's halves, which hold their tied weight once."""

import tempfile
from pathlib import Path

import torch

import turbine_te as tte
from turbine_te import aot


class Autoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16, 256) / 16)

    def encode(self, x):
        return torch.tanh(x @ self.weight.T)

    def decode(self, code):
        return code @ self.weight


model, rows = Autoencoder(), ({0: torch.export.Dim("rows")},)
builder = aot.FxProgramsBuilder(model)


class Codec(aot.CompiledModule):
    encode = builder.export_program(Autoencoder.encode, args=(torch.ones(2, 256),), dynamic_shapes=rows)
    decode = builder.export_program(Autoencoder.decode, args=(torch.ones(2, 16),), dynamic_shapes=rows)


exported, x = aot.export(Codec, external_params=True), torch.randn(5, 256)
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    exported.compile(Path(folder, "codec.vmfb"))
    exported.save_onnx(Path(folder, "codec.onnx"))
    for name in ("codec.vmfb", "codec.onnx"):
        codec = tte.load(Path(folder, name))
        error = (codec.decode(codec.encode(x)) - model.decode(model.encode(x))).abs().max()
        print(f"{name}: {len(codec.manifest.tensors)} weight, largest difference from eager {error:.1e}")
