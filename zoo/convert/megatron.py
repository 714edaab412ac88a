"""Reads a Megatron-LM GPT checkpoint as transformers' GPT-2, LLaMA, Mixtral or Qwen3-MoE."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from zoo.convert.megatron_config import build_config
from zoo.convert.megatron_files import Piece, Saved, read_distributed, read_ranks
from zoo.convert.pickles import RECOPY, pointed_at, understood
from zoo.convert.source import Source
from zoo.errors import CheckpointError, InputError, UnsupportedError

Shape = tuple[int, ...]
Read = Callable[[], Tensor]


def open_megatron(path: Path, config: Any | None) -> Source | None:
    """`path` is the folder with `latest_checkpointed_iteration.txt`, or one iteration's. None for anything else."""
    folder, pointer = path, path / "latest_checkpointed_iteration.txt"
    if pointer.is_file():
        folder = pointed_at(pointer, lambda text: f"iter_{int(text):07}" if text.isdigit() else text)
    with understood(folder):
        if any(rank.is_dir() for rank in folder.glob("mp_rank_[0-9]*")):
            saved = read_ranks(folder)
        elif any(folder.glob("*/.zarray")) or (folder != path and not (folder / "common.pt").exists()):
            raise UnsupportedError(
                f"{folder} has neither mp_rank folders nor a common.pt with .distcp files. If it is complete, "
                "have Megatron save it again with --ckpt-format torch or torch_dist."
            )
        elif (folder / "common.pt").exists():
            saved = read_distributed(folder)
        else:
            return None
        return _Merger(saved, config).source


def _joined(pieces: list[Piece], axis: int) -> Tensor:
    return pieces[0].read() if len(pieces) == 1 else torch.cat([piece.read() for piece in pieces], axis)


def _gates_first(pieces: list[Piece]) -> Tensor:
    """Of a stack of experts, as `_half` has it for one MLP."""
    if len(pieces) == 1:
        return pieces[0].read()
    return torch.cat([piece.read().unflatten(1, (2, -1)) for piece in pieces], 2).flatten(1, 2)


def _half(pieces: list[Piece], which: int) -> Tensor:
    """Each rank holds its rows of the gate, and then its rows of the up projection."""
    return torch.cat([piece.read().chunk(2)[which] for piece in pieces])


class _Merger:
    """Takes each tensor that the config calls for out of the checkpoint. None may lack, and none be left over."""

    def __init__(self, saved: Saved, given: Any) -> None:
        self.saved, self.left = saved, dict(saved.pieces)
        if not (embedding := self.left.get("word_embeddings.weight")):
            raise UnsupportedError(f"{saved.file} holds no GPT's word embeddings. Export it with Megatron's own tools.")
        self.rows = sum(piece.shape[0] for piece in embedding)
        self.config = config = build_config(saved.args, given, self.rows, saved.is_core, saved.file)
        if config.vocab_size > self.rows:
            raise InputError(f"--config has vocab_size={config.vocab_size}, but {saved.file} {self.rows}. Correct it.")
        self.hidden, self.heads = config.hidden_size, config.num_attention_heads
        self.groups = getattr(config, "num_key_value_heads", self.heads)
        self.head_size = getattr(config, "head_dim", None) or self.hidden // self.heads
        if saved.version not in (0, 1, 2, 3) or (saved.version < 2 and self.groups != self.heads):
            raise UnsupportedError(
                f"{saved.file} has checkpoint_version={saved.version}, whose QKV layout is unknown for this model. "
                "Export it with Megatron's own tools."
            )
        self.source = Source(f"Megatron-LM checkpoint ({saved.split})", {}, {}, config)
        self.gpt2() if config.model_type == "gpt2" else self.llama()
        if config.tie_word_embeddings:
            head = self.left.pop("output_layer.weight", None)  # the last stage's copy
            if head and not saved.args and not torch.equal(head[0].read(), embedding[0].read()):
                raise InputError(f"{saved.file.parent} has a head of its own. Unset tie_word_embeddings in --config.")
        else:
            self.vocabulary("output_layer", "lm_head")
        if self.left:
            raise UnsupportedError(
                f"{saved.file.parent} holds {min(self.left)}, for which {config.model_type} has no place. "
                "Export it with Megatron's own tools."
            )

    def add(self, name: str, shape: Shape, read: Read) -> None:
        self.source.tensors[name], self.source.shapes[name] = read, shape

    def take(self, name: str, shape: Shape, axis: int | None) -> list[Piece]:
        """The pieces of a tensor that is split along `axis`, or one copy of a tensor that is not."""
        pieces, folder = self.left.pop(name, None), self.saved.file.parent
        if pieces is None:
            raise CheckpointError(f"The checkpoint of {folder} lacks {name}. {RECOPY}")
        wanted = tuple(size / len(pieces) if index == axis else size for index, size in enumerate(shape))
        if wrong := [piece.shape for piece in pieces if piece.shape != wanted]:
            raise CheckpointError(
                f"The checkpoint of {folder} has {name} in {len(pieces)} pieces of {wrong[0]}, but its config calls "
                f"for {shape} in all. Check that the files and any --config belong to one run."
            )
        return pieces[:1] if axis is None else pieces

    def copy(self, name: str, target: str, shape: Shape) -> None:
        self.add(target, shape, self.take(name, shape, None)[0].read)

    def vocabulary(self, name: str, target: str) -> None:
        pieces, size = self.take(f"{name}.weight", (self.rows, self.hidden), 0), self.config.vocab_size
        self.add(f"{target}.weight", (size, self.hidden), lambda: _joined(pieces, 0)[:size])

    def linear(self, name: str, shape: Shape, axis: int, parts: dict[str, tuple[int, Any]], has_bias: bool) -> None:
        """`parts` gives each target's rows, and how to read them from the pieces."""
        weights = self.take(f"{name}.weight", shape, axis)
        args = self.saved.args
        is_bare = not (args.get("add_bias_linear", True) or (name.endswith("qkv") and args.get("add_qkv_bias")))
        biases = self.take(f"{name}.bias", shape[:1], 0 if axis == 0 else None) if has_bias and not is_bare else []
        for target, (rows, merge) in parts.items():
            if self.config.model_type == "gpt2":  # Conv1D is transposed
                self.add(f"{target}.weight", (shape[1], rows), partial(lambda f: f(weights).T.contiguous(), merge))
            else:
                self.add(f"{target}.weight", (rows, shape[1]), partial(merge, weights))
            if biases:
                self.add(f"{target}.bias", (rows,), partial(merge, biases))
            elif has_bias:  # transformers has a bias where the run had none
                self.add(f"{target}.bias", (rows,), partial(torch.zeros, rows, dtype=weights[0].dtype))

    def plain(self, name: str, target: str, shape: Shape, axis: int, has_bias: bool) -> None:
        self.linear(name, shape, axis, {target: (shape[0], partial(_joined, axis=axis))}, has_bias)

    def qkv(self, pieces: list[Piece], which: str) -> Tensor:
        """The rows of "q", "k", "v", or all of "qkv" in that order."""
        whole, size = _joined(pieces, 0), self.head_size
        if self.saved.version == 0:
            whole = rearrange(whole, "(r c h d) ... -> (r h c d) ...", r=len(pieces), c=3, d=size)
        elif self.saved.version < 2:
            whole = rearrange(whole, "(h d c) ... -> (h c d) ...", c=3, d=size)
        # Each group of query heads is followed by its key head and its value head.
        grouped = whole.unflatten(0, (self.groups, -1, size))
        heads = {"q": grouped[:, :-2], "k": grouped[:, -2:-1], "v": grouped[:, -1:]}
        if self.saved.args.get("rotary_interleaved") and which in ("q", "k"):
            return rearrange(heads[which], "g h (d pair) ... -> (g h pair d) ...", pair=2).contiguous()
        return torch.cat([heads[letter].flatten(0, 2) for letter in which])

    def gpt2(self) -> None:
        config, hidden = self.config, self.hidden
        width, norms = config.n_inner or 4 * hidden, {"final_norm": "transformer.ln_f"}
        self.vocabulary("word_embeddings", "transformer.wte")
        self.copy("position_embeddings.weight", "transformer.wpe.weight", (config.n_positions, hidden))
        for index in range(config.n_layer):
            layer, target = f"layers.{index}", f"transformer.h.{index}"
            norms |= {f"{layer}.attn_norm": f"{target}.ln_1", f"{layer}.mlp_norm": f"{target}.ln_2"}
            fused = {f"{target}.attn.c_attn": (3 * hidden, partial(self.qkv, which="qkv"))}
            self.linear(f"{layer}.qkv", (3 * hidden, hidden), 0, fused, True)
            self.plain(f"{layer}.attn_out", f"{target}.attn.c_proj", (hidden, hidden), 1, True)
            self.plain(f"{layer}.mlp_in", f"{target}.mlp.c_fc", (width, hidden), 0, True)
            self.plain(f"{layer}.mlp_out", f"{target}.mlp.c_proj", (hidden, width), 1, True)
        for name, target in norms.items():
            self.copy(f"{name}.weight", f"{target}.weight", (hidden,))
            self.copy(f"{name}.bias", f"{target}.bias", (hidden,))

    def llama(self) -> None:
        config, hidden, has_bias = self.config, self.hidden, getattr(self.config, "attention_bias", False)
        rows = {"q": self.heads * self.head_size, "k": self.groups * self.head_size, "v": self.groups * self.head_size}
        self.vocabulary("word_embeddings", "model.embed_tokens")
        for index in range(config.num_hidden_layers):
            layer, target = f"layers.{index}", f"model.layers.{index}"
            self.copy(f"{layer}.attn_norm.weight", f"{target}.input_layernorm.weight", (hidden,))
            self.copy(f"{layer}.mlp_norm.weight", f"{target}.post_attention_layernorm.weight", (hidden,))
            parts = {f"{target}.self_attn.{x}_proj": (rows[x], partial(self.qkv, which=x)) for x in "qkv"}
            self.linear(f"{layer}.qkv", (sum(rows.values()), hidden), 0, parts, has_bias)
            self.plain(f"{layer}.attn_out", f"{target}.self_attn.o_proj", (hidden, rows["q"]), 1, has_bias)
            is_sparse = config.model_type == "mixtral"
            if config.model_type == "qwen3_moe":
                is_sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
                for x in "qk":
                    self.head_norm(f"{layer}.{x}_norm.weight", f"{target}.self_attn.{x}_norm.weight")
            (self.experts if is_sparse else self.gated_mlp)(layer, f"{target}.mlp")
        self.copy("final_norm.weight", "model.norm.weight", (hidden,))

    def head_norm(self, name: str, target: str) -> None:
        (piece,), size = self.take(name, (self.head_size,), None), self.head_size
        pair = 2 if self.saved.args.get("rotary_interleaved") else 1
        self.add(target, (size,), lambda: rearrange(piece.read(), "(d pair) -> (pair d)", pair=pair).contiguous())

    def gated_mlp(self, layer: str, target: str) -> None:
        hidden, width, has_bias = self.hidden, self.config.intermediate_size, getattr(self.config, "mlp_bias", False)
        parts = {f"{target}.{x}_proj": (width, partial(_half, which=i)) for i, x in enumerate(("gate", "up"))}
        self.linear(f"{layer}.mlp_in", (2 * width, hidden), 0, parts, has_bias)
        self.plain(f"{layer}.mlp_out", f"{target}.down_proj", (hidden, width), 1, has_bias)

    def experts(self, layer: str, target: str) -> None:
        count = self.config.num_experts
        width = getattr(self.config, "moe_intermediate_size", self.config.intermediate_size)
        up, down = (count, 2 * width, self.hidden), (count, self.hidden, width)
        self.copy(f"{layer}.router.weight", f"{target}.gate.weight", (count, self.hidden))
        ups, downs = self.take(f"{layer}.experts_in.weight", up, 1), self.take(f"{layer}.experts_out.weight", down, 2)
        self.add(f"{target}.experts.gate_up_proj", up, partial(_gates_first, ups))
        self.add(f"{target}.experts.down_proj", down, partial(_joined, downs, 2))
