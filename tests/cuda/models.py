"""Whole models, in which IREE generates the code between the kernels. Only a GPU can run them."""

import torch
import transformers
from torch import nn
from torch.export import Dim

import turbine_te as tte
from tests.cuda.cases import FP8_SUMS, Case
from tests.support import Call, randomized
from turbine_te import recipe

_SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TOKENS = ({0: Dim("batch", max=8), 1: Dim("length", max=256)},) * 2


def _text_calls():
    calls = []
    for batch, length in ((2, 9), (1, 1), (3, 70)):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[-1, length - length // 4 :] = 0
        calls.append((torch.randint(200, (batch, length)), mask))
    return calls


def _hidden_states(model):
    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state

    return Call(forward, model=randomized(model))


def bert():
    model = _hidden_states(transformers.BertModel(transformers.BertConfig(num_attention_heads=2, **_SIZES)))
    return Case(model, _text_calls(), 2e-5, {"matmul", "rows", "attention"}, _TOKENS)


def llama():
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **_SIZES)
    model = _hidden_states(transformers.LlamaModel(config))
    kernels, options = {"matmul", "rows", "attention"}, {"external_params": True}
    return Case(tte.quantize(model).bfloat16(), _text_calls(), 2, kernels, _TOKENS, reference=model, options=options)


def convolutions():
    """IREE's own float32 products must not round to TF32."""
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 1), nn.Flatten(2)]
    model = Call(lambda self, x: (y := self.layers(x)) @ y.mT, layers=nn.Sequential(*layers).eval())
    return Case(model, [(torch.randn(2, 3, 34, 34),)], 1e-5, set())


def moving_scales():
    """State that every call changes."""
    model = tte.quantize(nn.Linear(64, 48), recipe.DelayedScaling(amax_history_len=4, update_in_eval=True))
    return Case(model, [(torch.randn(70, 64) * size,) for size in (1, 30, 0.1, 5)], FP8_SUMS, {"matmul", "rows"})


MODELS = {"bert": bert, "llama": llama, "convolutions": convolutions, "moving scales": moving_scales}
