"""llama.cpp as a peer: the same weights, driven through its C API with no sampler in the way."""

import ctypes
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from einops import rearrange

from zoo.observe.speed import Speed

TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_gguf(model: Any, path: Path, dtype: torch.dtype = torch.bfloat16) -> None:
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
            raw = tensor.to(dtype).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType[TYPES[dtype]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, path: Path, kind: str) -> None:
    """As `llama-quantize` does by default, which gives the head more bits than `kind` may have."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not quantize {source}")


def tensor_bytes(path: Path) -> int:
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


@llama_cpp.llama_log_callback
def _silent(level: int, text: bytes, data: Any) -> None:
    pass


llama_cpp.llama_log_set(_silent, None)
llama_cpp.llama_backend_init()


class LlamaCpp:
    """A model, with a float16 cache for `sequences` of `length` tokens."""

    def __init__(self, path: Path, flash_attention: bool, sequences: int = 1, length: int = 1024) -> None:
        self.flash_attention = flash_attention
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        params = llama_cpp.llama_context_default_params()
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.n_ctx = params.n_batch = sequences * length
        params.n_seq_max, params.flash_attn_type = sequences, int(flash_attention)
        self._context = self._model and llama_cpp.llama_init_from_model(self._model, params)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not load {path}. Delete it, and it is made again.")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """Those after each token."""
        llama_cpp.llama_memory_clear(self._memory, False)
        return torch.tensor(self._feed([tokens], 0, len(tokens)))

    def hold(self, prefix: list[int], saved: Path) -> None:
        """Fills the cache with `prefix`. That is slow, so it is kept in the file `saved`, and read if it is there."""
        tokens, count = (llama_cpp.llama_token * len(prefix))(*prefix), ctypes.c_size_t()
        llama_cpp.llama_memory_clear(self._memory, False)
        place = self._context, bytes(saved), 0, tokens, len(prefix)
        if not (llama_cpp.llama_state_seq_load_file(*place, ctypes.byref(count)) and list(tokens) == prefix):
            tokens[:] = prefix
            llama_cpp.llama_memory_clear(self._memory, False)
            self._feed([prefix], 0)
            llama_cpp.llama_state_seq_save_file(*place)
        assert llama_cpp.llama_memory_seq_pos_max(self._memory, 0) == len(prefix) - 1

    def time_generate(self, prompts: list[list[int]], new_tokens: int, held: int = 0) -> Speed:
        """The first `held` tokens of the prompt are in the cache already."""
        llama_cpp.llama_memory_seq_rm(self._memory, -1, held, -1)
        start, length = time.perf_counter(), len(prompts[0])
        logits = self._feed([prompt[held:] for prompt in prompts], held)
        tokens, first = logits.argmax(1, keepdims=True).tolist(), time.perf_counter()
        for position in range(length, length + new_tokens - 1):
            tokens = self._feed(tokens, position).argmax(1, keepdims=True).tolist()
        return Speed(first - start, len(prompts) * (new_tokens - 1) / (time.perf_counter() - first))

    def _feed(self, rows: list[list[int]], position: int, outputs: int = 1) -> np.ndarray:
        """The logits of the last `outputs` tokens of each row, until the next call."""
        batch, at = self._batch, 0
        for sequence, row in enumerate(rows):
            for index, token in enumerate(row):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position + index, index >= len(row) - outputs
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                at += 1
        batch.n_tokens = at
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(rows) * outputs, self._vocab))


def build_features() -> str:
    return llama_cpp.llama_print_system_info().decode().strip()
