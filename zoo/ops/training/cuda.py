"""Training on a GPU. Products go to cuBLAS, and attention to flash-attn or SDPA."""

import functools

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from zoo.ops.cuda import CudaBackend
from zoo.ops.training.dropout import Dropout
from zoo.ops.training.flash import TrainingAttention
from zoo.ops.training.native import NativeKernels
from zoo.ops.training.operands import Sequences
from zoo.ops.weights import Scoring


class CudaKernels(NativeKernels):
    def __init__(self, backend: CudaBackend) -> None:
        super().__init__(backend, backend.gpu.device)
        self.gpu = backend.gpu
        self.flash_attention = TrainingAttention(backend.gpu.card.arch)
        self.widens = functools.cache(functools.partial(_widens, self.device))

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        if (out := self.flash_attention(query, key, value, scoring, sequences, dropout.rate)) is not None:
            return out
        is_plain = scoring.slopes is None and not (scoring.cap or 0 < scoring.window < sequences.tokens)
        if is_plain and sequences.key_positions is None and sequences.starts is None:
            q, k, v = (rearrange(x, "(b t) h d -> b h t d", b=sequences.batch) for x in (query, key, value))
            # Asked first, since with grouped heads SDPA would otherwise fall back on holding all the scores.
            if can_use_flash_attention(SDPAParams(q, k, v, None, dropout.rate, True, True)):
                out = F.scaled_dot_product_attention(
                    q, k, v, None, dropout.rate, True, scale=scoring.scale, enable_gqa=True
                )
                return self._by_row(out, sequences)
        return self.library_attention(query, key, value, scoring, sequences, dropout)

    def matmul(
        self, a: Tensor, b: Tensor, out: Tensor, dtype: torch.dtype, bias: Tensor | None = None, add: bool = False
    ) -> None:
        is_wider = out.dtype == torch.float32 != dtype
        if is_wider and bias is None and a.numel() and b.numel() and self.widens(dtype, add):
            return _wide_product(a.to(dtype), b.to(dtype), out, add)
        return super().matmul(a, b, out, dtype, bias, add)


def _wide_product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """cuBLAS writes its float32 sums as they are, which saves a rounding and a pass over a weight's gradient."""
    if add:
        torch.addmm(out, a, b, out_dtype=torch.float32, out=out)
    else:
        torch.mm(a, b, out_dtype=torch.float32, out=out)


def _widens(device: torch.device, dtype: torch.dtype, add: bool) -> bool:
    """Whether `_wide_product` works here. That depends on the card and on torch's version."""
    whole = (torch.arange(16 * 16, device=device) % 61).float().view(16, 16)  # sums that only float32 holds exactly
    expected = (whole[:, :, None] * whole).sum(1) + add
    try:
        for out in (torch.ones_like(whole), torch.ones_like(whole).t()):
            _wide_product(whole.to(dtype), whole.to(dtype), out, add)
            if not torch.equal(out, expected):
                return False
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return True
