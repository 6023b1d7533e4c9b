"""A key-value cache as iree-turbine's users write one. It uses `constraints=`, and so shows that keyword's warning."""

import tempfile
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import turbine_te as tte
from turbine_te.aot import IREE, AbstractIndex, AbstractTensor, CompiledModule, export, export_global, jittable

HEADS, CAPACITY, WIDTH = 4, 64, 32
SLOTS, TOKENS = AbstractTensor(1, HEADS, CAPACITY, WIDTH), AbstractTensor(1, HEADS, None, WIDTH)


class Cache(CompiledModule):
    keys = export_global(SLOTS, mutable=True)
    values = export_global(SLOTS, mutable=True)
    length = export_global(AbstractIndex, mutable=True)

    def append(self, keys=TOKENS, values=TOKENS):
        self.keys = IREE.tensor_update(self.keys, keys, 0, 0, self.length, 0)
        self.values = IREE.tensor_update(self.values, values, 0, 0, self.length, 0)
        self.length = self.length + IREE.tensor_dim(keys, 2)

    def attend(self, queries=TOKENS):
        keys = IREE.tensor_slice(self.keys, 0, (0, HEADS), (0, self.length), (0, WIDTH))
        values = IREE.tensor_slice(self.values, 0, (0, HEADS), (0, self.length), (0, WIDTH))
        bounds = [keys.dynamic_dim(2) >= 1, keys.dynamic_dim(2) == values.dynamic_dim(2)]
        return self.attention(queries, keys, values, constraints=bounds)

    @jittable
    def attention(queries, keys, values):
        return scaled_dot_product_attention(queries, keys, values)


exported = export(Cache)
queries, keys, values = torch.randn(3, 1, HEADS, CAPACITY, WIDTH)
with tempfile.TemporaryDirectory() as folder:
    exported.compile(Path(folder, "cache.vmfb"))
    exported.save_onnx(Path(folder, "cache.onnx"))
    for name in ("cache.vmfb", "cache.onnx"):
        cache, error = tte.load(Path(folder, name)), 0.0
        cache.append(keys[:, :, :10], values[:, :, :10])  # a prompt, and then one token at a time
        for end in range(11, CAPACITY + 1):
            cache.append(keys[:, :, end - 1 : end], values[:, :, end - 1 : end])
            query = queries[:, :, end - 1 : end]
            expected = scaled_dot_product_attention(query, keys[:, :, :end], values[:, :, :end])
            error = max(error, (cache.attend(query) - expected).abs().max())
        print(f"{name}: {end} tokens, largest difference from eager {error:.1e}")
