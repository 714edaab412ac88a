"""Runs many tokens a sequence, a long prompt in chunks.

Each layer takes all chunks before the next layer starts. So only the residual stream spans the prompt, and a call
that keeps no cache holds the keys of one layer.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from zoo import compat, ops
from zoo.cache import KVCache, Memory
from zoo.containers import Stack
from zoo.containers.base import Container
from zoo.containers.parts import MLP, Context, KeysWritten, collecting_scores
from zoo.graph import launching_afterwards
from zoo.inference.request import Request
from zoo.inject.injection import Binding

CPU_CHUNK_ROWS, GPU_CHUNK_ROWS = 2048, 4096
MIN_CHUNK_TOKENS = 64  # however large the batch, or attention would read all keys for a few queries
MIN_SKIPPED_TOKENS = 8

_last_token_of: ContextVar[Binding | None] = ContextVar("zoo_last_token_of", default=None)


def needing_last_token(binding: Binding | None) -> AbstractContextManager[object]:
    """Inside, a prompt may give the last token's hidden state alone. Of the others the last block makes only keys."""
    return compat.set_to(_last_token_of, binding)


def run_prompt(
    binding: Binding, request: Request, cache: KVCache, memory: Memory | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The hidden states that were asked for, and the routers' scores. Writes past the cache's end, and leaves that."""
    stack, wants_more = binding.stack, request.hidden_states or request.router_logits
    skips = _last_token_of.get() is binding and request.tokens >= MIN_SKIPPED_TOKENS and not wants_more
    with ops.using(binding.backend):
        embedded = _embedded_chunks(stack, request, cache, memory)
        chunks, contexts = map(list, zip(*embedded, strict=True))
        puts_off = len(chunks) == 1 and not wants_more and not binding.streams
        with launching_afterwards(binding.backend) if puts_off else nullcontext():
            states, scores = _run_blocks(stack, stack.blocks[:-1] if skips else stack.blocks, request, chunks, contexts)
        if skips:
            chunks = [_run_for_last_token(stack.blocks[-1], chunks, contexts, memory)]
        for index, chunk in enumerate(chunks):
            chunks[index] = stack.hidden_state(chunk)
    return [*states, _joined(chunks, request.batch, stack.layout.dtype)], scores


def _run_blocks(
    stack: Stack, blocks: tuple[Container, ...], request: Request, chunks: list[Tensor], contexts: list[Context]
) -> tuple[list[Tensor], list[Tensor]]:
    """Puts the last block's output in the place of each chunk."""
    states, routed, dtype = [], [], stack.layout.dtype
    for block in blocks:
        if request.hidden_states:
            states.append(_joined(chunks, request.batch, dtype))
        with collecting_scores() if request.router_logits else nullcontext(list[Tensor]()) as scores:
            for index, context in enumerate(contexts):
                chunks[index] = block.forward(chunks[index], context)
        if scores:
            routed.append(_joined(scores, request.batch, stack.layout.dtype))
        # After an MLP that ends in float32, as T5's may, so does the original's residual.
        dtype = block.mlp.down.weight.dtype if isinstance(block.mlp, MLP) else stack.layout.dtype
    return states, routed


def _run_for_last_token(
    block: Container, chunks: list[Tensor], contexts: list[Context], memory: Memory | None
) -> Tensor:
    for chunk, context in zip(chunks, contexts, strict=True):
        with suppress(KeysWritten):
            block.forward(chunk, replace(context, keys_only=True))
    end = contexts[-1].cache

    def last(rows: Tensor) -> Tensor:
        return rows[end.tokens - 1 :: end.tokens].clone(memory_format=torch.contiguous_format)

    view = ops.CacheView(end.layout, end.batch, 1)
    view.point_at(end.storage, end.length - 1, end.key_positions)
    ropes = {kind: last(table) for kind, table in contexts[-1].ropes.items()}
    return block.forward(last(chunks[-1]), Context(view, ropes, None if memory is None else memory.view(1)))


def _joined(chunks: list[Tensor], batch: int, dtype: torch.dtype) -> Tensor:
    if len(chunks) == 1:
        return chunks[0].to(dtype)
    return torch.cat([chunk.to(dtype).unflatten(0, (batch, -1)) for chunk in chunks], 1).flatten(0, 1)


def _embedded_chunks(
    stack: Stack, request: Request, cache: KVCache, memory: Memory | None
) -> Iterator[tuple[Tensor, Context]]:
    key_positions, frequencies = cache.key_positions(request.mask), stack.frequencies(request.length)
    count, sources = _chunk_count(stack, request), dict[int, ops.CacheView]()
    for first, end in itertools.pairwise(request.tokens * index // count for index in range(count + 1)):
        inputs, positions = (
            rows.unflatten(0, (request.batch, -1))[:, first:end].flatten(0, 1).contiguous()
            for rows in (request.inputs, request.positions)
        )
        view = ops.CacheView(stack.layout, request.batch, end - first)
        view.point_at(cache.storage, cache.length + first, key_positions)
        if memory is not None and view.tokens not in sources:
            sources[view.tokens] = memory.view(view.tokens)
        yield stack.embedding(inputs, positions), stack.context(view, positions, frequencies, sources.get(view.tokens))


def _chunk_count(stack: Stack, request: Request) -> int:
    rows = CPU_CHUNK_ROWS if stack.layout.device.type == "cpu" else GPU_CHUNK_ROWS
    count = -(-request.tokens // max(MIN_CHUNK_TOKENS, rows // request.batch))
    return 1 if count == 1 or _looks_ahead(stack, request.mask) else count


def _looks_ahead(stack: Stack, mask: Tensor | None) -> bool:
    """In eager attention, padding that sees no key gets the mean of all values, those of later chunks too."""
    if mask is None or not any(block.attention.scoring.average_when_blind for block in stack.blocks):
        return False
    return any(stack.windows) or not mask[:, 0].all()
