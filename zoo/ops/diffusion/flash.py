"""Attention over dense and packed batches on flash-attn."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.cuda.flash import Flash, FlashUser, check_against_sdpa
from zoo.ops.diffusion.packing import Packing
from zoo.ops.diffusion.reference import DiffusionOps
from zoo.ops.training import Kernels
from zoo.ops.training.native import needs_grad


class DenseAttention(FlashUser):
    subject = "Attention runs"
    function = "flash_attn_func"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor | None:
        """None if the call is left to SDPA."""
        if (flash := self._flash_for(query.dtype, query.shape[-1])) is None or not _suits(query, key, value, causal):
            return None
        kind = query.device, query.dtype, query.shape[2], query.shape[3], causal, needs_grad(query, key, value)
        if kind not in self._proven:
            # A new thread has none of the caller's modes: checkpointing's hooks, autocast, no_grad.
            with self._on_trial(), ThreadPoolExecutor(1) as thread:
                thread.submit(_probe, flash, *kind).result()
                self._proven.add(kind)
        # Not on trial: checkpointing ends a recomputation by raising from within.
        return _attend(flash, query, key, value, scale, causal) if kind in self._proven else None


class PackedAttention(FlashUser):
    subject = "Padded batches run"

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool, packing: Packing, dropout: float
    ) -> Tensor | None:
        """None if the call is left to SDPA."""
        flash = self._flash_for(query.dtype, query.shape[-1])
        if flash is None or dropout == 1 or not _suits(query, key, value, True) or len(packing.real) > 65535:
            return None
        kind = query.device, query.dtype, query.shape[2], query.shape[3], causal, needs_grad(query, key, value), dropout
        if kind not in self._proven:
            with self._on_trial(), ThreadPoolExecutor(1) as thread:
                thread.submit(_probe_packed, flash, *kind).result()
                self._proven.add(kind)
        return (
            _attend_packed(flash, (query, key, value), scale, causal, packing, dropout)
            if kind in self._proven
            else None
        )


def _attend_packed(
    flash: Flash, qkv: Sequence[Tensor], scale: float, causal: bool, packing: Packing, dropout: float
) -> Tensor:
    """Rows that belong to no sequence are left unwritten, and `unpack` drops them."""
    # Told that the longest is 1, flash-attn takes every sequence to have one query.
    starts, longest = packing.starts, max(2, packing.real.shape[1])
    options = {"softmax_scale": scale, "causal": causal, "deterministic": torch.are_deterministic_algorithms_enabled()}
    return flash(*(x[0] for x in qkv), starts, starts, longest, longest, dropout, **options).contiguous()[None]


def _probe_packed(
    flash: Flash, device: torch.device, dtype: Any, heads: int, dim: int, causal: bool, with_grads: bool, dropout: float
) -> None:
    with torch.accelerator.device_index(device.index), torch.autograd.set_multithreading_enabled(False):
        generator, scale = torch.Generator().manual_seed(0), 0.7 * dim**-0.5
        packing = Packing(torch.arange(24, device=device) < torch.tensor([[24], [9]], device=device))
        *qkv, grad = (
            torch.randn(1, 33, heads, dim, generator=generator, device="cpu")
            .to(device, dtype)
            .requires_grad_(with_grads)
            for _ in range(4)
        )
        found, (query, key, value) = _attend_packed(flash, qkv, scale, causal, packing, 0.0), map(Tensor.float, qkv)
        expected = DiffusionOps(Kernels()).self_attention(query, key, value, scale, None, causal, packing)
        _compare(found, expected, qkv, grad)
        if dropout:  # the masks cannot be compared, but some builds refuse dropout, or its backward pass
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                dropped = _attend_packed(flash, qkv, scale, causal, packing, dropout)
                if with_grads:
                    torch.autograd.grad(dropped, qkv, grad)


def _suits(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    if query.ndim != 4 or key.shape != value.shape or not (query.numel() and key.numel()):
        return False
    batch, queries, heads, dim = query.shape
    # flash-attn's causal mask is aligned to the last key, and the batch is an axis of its grid.
    if key.shape != (batch, queries if causal else key.shape[1], heads, dim) or batch > 65535:
        return False
    return all(x.dtype == query.dtype and x.device == query.device and _is_aligned(x) for x in (query, key, value))


def _is_aligned(x: Tensor) -> bool:
    """flash-attn reads 16 bytes at a time, and does not check."""
    batch, token, head, element = x.stride()
    return element == 1 and (batch | token | head) % 8 == 0 and x.data_ptr() % 16 == 0


def _attend(flash: Flash, query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return flash(query, key, value, softmax_scale=scale, causal=causal, deterministic=deterministic).contiguous()


def _probe(
    flash: Flash, device: torch.device, dtype: torch.dtype, heads: int, dim: int, causal: bool, with_grads: bool
) -> None:
    """Compares with SDPA on a small batch of its own: the caller's may be huge, or have overflowed."""
    # Autograd's thread for this device may be the very one that waits for this.
    with torch.accelerator.device_index(device.index), torch.autograd.set_multithreading_enabled(False):
        generator, keys, scale = torch.Generator().manual_seed(0), 24 if causal else 77, 0.7 * dim**-0.5
        query, key, value, grad = (
            torch.randn(2, tokens, heads, dim, generator=generator, device="cpu").to(device, dtype)
            for tokens in (24, keys, keys, 24)
        )
        qkv = [x.requires_grad_(with_grads) for x in (query, key, value)]
        found = _attend(flash, query, key, value, scale, causal)
        q, k, v = (x.float().transpose(1, 2) for x in qkv)
        expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale).transpose(1, 2)
        _compare(found, expected, qkv, grad)


def _compare(found: Tensor, expected: Tensor, qkv: Sequence[Tensor], grad: Tensor) -> None:
    check_against_sdpa(found, expected)
    if found.requires_grad or expected.requires_grad:
        for ours, theirs in zip(*(torch.autograd.grad(out, qkv, grad) for out in (found, expected)), strict=True):
            check_against_sdpa(ours, theirs, "gradient")
