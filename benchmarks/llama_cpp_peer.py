"""llama.cpp as a peer. It must be built for this machine, as `pip install llama-cpp-python` does."""

from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np


class LlamaCpp:
    """A Llama from transformers, with all its matrices in one of llama.cpp's types."""

    def __init__(self, model: Any, kind: str, folder: Path, max_length: int, threads: int) -> None:
        _write(model, gguf.GGMLQuantizationType[kind], path := folder / f"{kind}.gguf")
        self.weight_bytes = path.stat().st_size
        options = {"n_ctx": max_length, "n_threads": threads, "n_threads_batch": threads}
        self._llama = llama_cpp.Llama(str(path), flash_attn=True, verbose=False, **options)
        self._vocabulary = model.config.vocab_size

    def reset(self) -> None:
        self._llama.reset()

    def prefill(self, ids: Any) -> Any:
        self._llama.eval(ids[0].tolist())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (1, self._vocabulary))

    decode = prefill


def _write(model: Any, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(values.shape)
        own = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values.numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
