"""Trains a small transformer to reverse sequences, in float32 and under delayed scaling, and exports the FP8 one."""

import tempfile
from pathlib import Path

import torch

import turbine_te as tte
from turbine_te import aot
from turbine_te.recipe import DelayedScaling

VOCABULARY, LENGTH, WIDTH, STEPS = 16, 8, 64, 150


class Reverser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.positions = torch.nn.Parameter(torch.randn(LENGTH, WIDTH))
        options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd"}
        self.block = tte.nn.TransformerLayer(WIDTH, 2 * WIDTH, 4, self_attn_mask_type="no_mask", **options)
        self.head = tte.nn.LayerNormLinear(WIDTH, VOCABULARY)

    def forward(self, ids):
        return self.head(self.block(self.tokens(ids) + self.positions))


def train(*, fp8):
    torch.manual_seed(0)
    model, losses = Reverser(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        ids = torch.randint(VOCABULARY, (32, LENGTH))
        with tte.autocast(enabled=fp8, recipe=DelayedScaling(amax_history_len=16)):
            logits = model(ids)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.eval(), losses


_, reference = train(fp8=False)
model, losses = train(fp8=True)
print("step  float32      FP8")
for step in (0, 20, 40, 80, STEPS - 1):
    print(f"{step:4} {reference[step]:8.4f} {losses[step]:8.4f}")

with tempfile.TemporaryDirectory() as folder:
    path, ids = Path(folder, "reverser.vmfb"), torch.randint(VOCABULARY, (200, LENGTH))
    aot.export(tte.quantize(model), ids).compile(path)  # quantize keeps the scales that training left
    correct = (tte.load(path)(ids).argmax(-1) == ids.flip(1)).float().mean()
    print(f"The exported model gets {correct:.1%} of the tokens right.")
