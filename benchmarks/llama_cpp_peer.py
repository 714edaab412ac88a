"""llama.cpp as a peer: the same weights in BF16, driven through its C API with no sampler in the way."""

import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from einops import rearrange

from zoo.observe.speed import Speed


def write_gguf(model: Any, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    if config.model_type == "llama":
        architecture = gguf.MODEL_ARCH.LLAMA
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        architecture = gguf.MODEL_ARCH.GPT2
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            tensor = rearrange(tensor, "(h two d) k -> (h d two) k", two=2, d=config.head_dim // 2)
        elif ".c_" in name and tensor.ndim == 2:  # Conv1D
            tensor = tensor.t()
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor.ndim == 1 or "wpe" in name:
            writer.add_tensor(target, tensor.float().numpy())
        else:
            raw = tensor.to(torch.bfloat16).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _silent(level: int, text: bytes, data: Any) -> None:
    pass


class LlamaCpp:
    def __init__(self, path: Path, vocab: int, threads: int, flash_attention: bool) -> None:
        llama_cpp.llama_log_set(_silent, None)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 1024, threads, threads
        params.flash_attn_type = int(flash_attention)
        self.context, self.vocab = llama_cpp.llama_init_from_model(self.model, params), vocab

    def logits(self, tokens: list[int]) -> np.ndarray:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocab,))

    def time_generate(self, prompt: list[int], new_tokens: int) -> Speed:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        start = time.perf_counter()
        token = int(self.logits(prompt).argmax())
        first = time.perf_counter()
        for _ in range(new_tokens - 1):
            token = int(self.logits([token]).argmax())
        return Speed(first - start, (new_tokens - 1) / (time.perf_counter() - first))


def build_features() -> str:
    return llama_cpp.llama_print_system_info().decode().strip()
