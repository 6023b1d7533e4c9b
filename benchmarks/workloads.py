"""The models that are timed. Each takes token ids and a mask, or images, and returns its last hidden state."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "vit-base": "google/vit-base-patch16-224",
    "resnet-50": "microsoft/resnet-50",
}
Inputs = tuple[torch.Tensor, ...]


class OfText(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).last_hidden_state


class OfImages(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values).last_hidden_state


@dataclass(frozen=True)
class Workload:
    model: OfText | OfImages

    @staticmethod
    def load(name: str) -> "Workload":
        """`name` is a key of `MODELS`, or the name of a text or image model on the Hugging Face hub."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModel.from_pretrained(MODELS.get(name, name), dtype=torch.float32)
        return Workload((OfText if model.main_input_name == "input_ids" else OfImages)(model).eval())

    @property
    def reads_text(self) -> bool:
        return isinstance(self.model, OfText)

    @property
    def dynamic_shapes(self) -> Any:
        if not self.reads_text:
            return ({0: Dim("batch")},)
        shape = {0: Dim("batch"), 1: Dim("length", max=self.model.model.config.max_position_embeddings)}
        return shape, shape

    def inputs(self, batch: int, tokens: int) -> Inputs:
        generator = torch.Generator().manual_seed(0)
        if not self.reads_text:
            coarse = torch.randn(batch, 3, 14, 14, generator=generator)
            return (torch.nn.functional.interpolate(coarse, 224, mode="bilinear"),)
        ids = torch.randint(1000, self.model.model.config.vocab_size, (batch, tokens), generator=generator)
        mask = torch.ones_like(ids)
        mask[-1, tokens - tokens // 8 :] = 0  # some padding, so that no engine can drop the mask
        return ids, mask

    def reference(self, inputs: Inputs) -> tuple[torch.Tensor, int, int]:
        """Eager's result, the floating-point operations in its products, and the number of weights that they read."""
        layers = set()
        products = [each for each in self.model.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)]
        hooks = [layer.register_forward_hook(lambda layer, *_: layers.add(layer)) for layer in products]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            result = self.model(*inputs)
        for hook in hooks:
            hook.remove()
        return result, counter.get_total_flops(), sum(layer.weight.numel() for layer in layers)
