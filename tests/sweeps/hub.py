"""Pretrained models, unmodified, exported with dynamic sizes and run at other sizes."""

import torch
import transformers
from torch.export import Dim

from tests.sweeps.architectures import examine_model

BATCH, LENGTH = Dim.DYNAMIC, Dim.DYNAMIC(min=2, max=400)
_PASSAGE = (
    "The committee postponed its decision until the auditors had finished their report on last year's accounts. "
    "Interest rates rose for the third time this year, and markets fell sharply on the news. "
    "She missed the last train and had to walk home through the snow. "
)


def _text(name, batch, length, prefix=""):
    """Each row starts at another word, and all but the first end in padding."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(_PASSAGE * 4, return_tensors="pt").input_ids[0]
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    given = {"input_ids": ids.unfold(0, length, 1)[:batch].clone(), "attention_mask": mask.long()}
    return {prefix + key: (value, {0: BATCH, 1: LENGTH}) for key, value in given.items()}


def _text_pair(name, batch, length):
    return _text(name, batch, length) | _text(name, batch, length - 3, "decoder_")


def _speech(name, batch, length):
    return {"input_features": (torch.randn(batch, 80, 3000) / 2, {0: BATCH})} | _text(name, batch, length, "decoder_")


def _image(_name, batch, _length):
    coarse = torch.randn(batch, 3, 14, 14)
    return {"pixel_values": (torch.nn.functional.interpolate(coarse, 224, mode="bilinear"), {0: BATCH})}


MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", _text),
    "HuggingFaceTB/SmolLM2-135M": ("AutoModelForCausalLM", _text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", _text_pair),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", _speech),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", _image),
    "microsoft/resnet-50": ("AutoModelForImageClassification", _image),
}


def examine(name, precision, backends):
    torch.manual_seed(0)
    auto_class, inputs = MODELS[name]
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    model = getattr(transformers, auto_class).from_pretrained(name, config=config, dtype=torch.float32)
    return examine_model(model, [inputs(name, *sizes) for sizes in ((2, 9), (2, 21), (1, 140))], precision, backends)
