"""What lies around a decoder's blocks, from token ids to logits."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo import ops
from zoo.cache import KVCache, Memory
from zoo.containers.base import Container
from zoo.containers.parts import Context, Embedding, Rotary
from zoo.containers.parts.attention import CrossAttention
from zoo.containers.t5 import T5Container
from zoo.ops.quantized import exact_products


@dataclass(frozen=True)
class Stack:
    """A whole decoder: embedding, blocks and final norm."""

    embedding: Embedding
    rotary: Rotary | None
    blocks: tuple[Container, ...]
    final_norm: ops.Norm | None
    project_out: ops.Linear | None
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    @cached_property
    def layout(self) -> ops.CacheLayout:
        attention, table = self.blocks[0].attention, self.embedding.tokens
        return ops.CacheLayout(len(self.blocks), attention.qkv.key.count, attention.head_dim, table.dtype, table.device)

    @cached_property
    def windows(self) -> tuple[int, ...]:
        return tuple(block.attention.scoring.window for block in self.blocks)

    def frequencies(self, length: int) -> Tensor | None:
        return None if self.rotary is None else self.rotary.frequencies(length)

    @cached_property
    def cross_attentions(self) -> tuple[CrossAttention, ...]:
        return tuple(block.cross_attention for block in self.blocks if isinstance(block, T5Container))

    def remember(self, states: Tensor, mask: Tensor | None) -> Memory:
        """For an encoder's output, [batch, tokens, width]."""
        (batch, tokens, _), rows = states.shape, states.detach().flatten(0, 1).contiguous()
        cache = KVCache(self.layout, batch, tokens, grows=False)
        for attention in self.cross_attentions:
            attention.remember(rows, cache.storage[attention.layer, ..., :tokens, :])
        cache.length = tokens
        return Memory(cache, mask)

    def context(
        self, cache: ops.CacheView, positions: Tensor, frequencies: Tensor | None, memory: ops.CacheView | None = None
    ) -> Context:
        ropes = {} if self.rotary is None or frequencies is None else self.rotary.tables(positions, frequencies)
        return Context(cache, ropes, memory)

    def forward(self, inputs: Tensor, positions: Tensor, context: Context) -> Tensor:
        """The last block's output."""
        x = self.embedding(inputs, positions)
        for block in self.blocks:
            x = block.forward(x, context)
        return x

    def hidden_state(self, x: Tensor) -> Tensor:
        """What the backbone returns for the last block's output, in the model's dtype."""
        dtype = self.layout.dtype
        if self.project_out is not None:
            return ops.linear(x, self.project_out, norm=self.final_norm, dtype=dtype)
        return ops.norm(x, self.final_norm, dtype)

    @property
    def team(self) -> ops.Team | None:
        return self.blocks[0].attention.team

    def vocab_of(self, head: ops.Linear) -> int:
        """A head is split as the embedding is."""
        return head.features if self.embedding.part is None else self.embedding.vocab

    def logits(self, x: Tensor, head: ops.Linear) -> Tensor:
        x, norm = (x, self.final_norm) if self.project_out is None else (self.hidden_state(x), None)
        with exact_products():  # a few huge features of the last state would drown their groups
            logits = ops.linear(x, head, norm=norm, dtype=torch.float32, scale=self.logit_scale, cap=self.logit_cap)
        part = self.embedding.part
        return logits if part is None else ops.all_reduce(logits, part.team, part.first, self.embedding.vocab)
