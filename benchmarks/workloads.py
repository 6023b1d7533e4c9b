"""The models that are timed. Each takes token ids and a mask, and returns one tensor."""

from dataclasses import dataclass

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
}


class HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state


@dataclass(frozen=True)
class Workload:
    model: HiddenStates
    inputs: tuple[torch.Tensor, torch.Tensor]

    @staticmethod
    def load(name: str, batch: int, tokens: int) -> "Workload":
        """`name` is a key of `MODELS`, or the name of a text model on the Hugging Face hub."""
        model = transformers.AutoModel.from_pretrained(MODELS.get(name, name), dtype=torch.float32)
        ids = torch.randint(1000, model.config.vocab_size, (batch, tokens), generator=torch.Generator().manual_seed(0))
        mask = torch.ones_like(ids)
        mask[-1, tokens - tokens // 8 :] = 0  # some padding, so that no engine can drop the mask
        return Workload(HiddenStates(model).eval(), (ids, mask))

    def cost(self) -> tuple[int, int]:
        """The floating-point operations in the matrix products, and the number of weights that they read."""
        layers = set()
        linears = [layer for layer in self.model.modules() if isinstance(layer, torch.nn.Linear)]
        hooks = [layer.register_forward_hook(lambda layer, *_: layers.add(layer)) for layer in linears]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.model(*self.inputs)
        for hook in hooks:
            hook.remove()
        return counter.get_total_flops(), sum(layer.weight.numel() for layer in layers)
