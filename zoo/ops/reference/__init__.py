"""Each op in plain PyTorch, in float32. This is their definition, and it runs on any device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from zoo.ops.quantized import Quantized
from zoo.ops.reference.attention import attend, capped
from zoo.ops.reference.experts import mix
from zoo.ops.reference.sampling import sample
from zoo.ops.state import CacheView, SampleState
from zoo.ops.team import Team
from zoo.ops.weights import QKV, Activation, Experts, HeadNorms, Heads, Linear, Norm, Scoring

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    x = (F.layer_norm if norm.kind == "layer" else F.rms_norm)(x.float(), x.shape[-1:], eps=norm.eps)
    x = x if norm.weight is None else x * (1 + norm.weight.float() if norm.kind == "rms_plus_one" else norm.weight)
    return x if norm.bias is None else x + norm.bias


def projected(x: Tensor, linear: Linear) -> Tensor:
    # Multiplied in the weights' own type: widening them would cost more than the product.
    return F.linear(x.to(linear.weight.dtype), linear.weight, linear.bias).float()


def rotated(x: Tensor, rope: Tensor | None, neighbours: bool = False) -> Tensor:
    if rope is None:
        return x
    turning, rest = x.tensor_split([rope.shape[1]], -1)
    low, high = (turning[..., ::2], turning[..., 1::2]) if neighbours else turning.chunk(2, -1)
    cos, sin = rope[:, None].chunk(2, -1)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], -1 if neighbours else -2)
    return torch.cat([turned.flatten(-2), rest], -1)


def _new_heads(query: Tensor, cache: CacheView, layer: int) -> tuple[Tensor, Tensor]:
    """Views of a call's queries and keys, each [batch, tokens, heads, head_dim]."""
    keys = cache.storage[layer, 0, ..., cache.past : cache.length, :].transpose(1, 2)
    return query.view(cache.batch, cache.tokens, -1, cache.layout.head_dim), keys


class ReferenceBackend:
    name = "reference"
    detail = "plain PyTorch"

    def embed(self, ids: Tensor, table: Tensor, residual: Tensor | None, first: int = 0) -> Tensor:
        own = (ids - first).clamp(0, len(table) - 1)
        rows = table.look_up(own) if isinstance(table, Quantized) else table[own].float()
        rows = rows.masked_fill((own != ids - first)[:, None], 0)
        return rows if residual is None else rows + residual

    def all_reduce(self, x: Tensor, team: Team, first: int, total: int) -> Tensor:
        return team.sum_into(x.new_empty(len(x), total), x, first)

    def norm(
        self, x: Tensor, norm: Norm | None, dtype: torch.dtype, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        y = normed(x, norm) if scale == 1 else normed(x, norm).float() * scale
        return (y if residual is None else y + residual).to(dtype)

    def rope_table(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * scale

    def linear(
        self,
        x: Tensor,
        linear: Linear,
        norm: Norm | None,
        activation: Activation,
        gate: Linear | None,
        residual: Tensor | None,
        dtype: torch.dtype,
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Tensor:
        x, activate = normed(x, norm), ACTIVATIONS[activation]
        y = projected(x, linear)
        y = activate(y) if gate is None else activate(projected(x, gate)) * y
        return self.norm(capped(y if scale == 1 else y * scale, cap), None, dtype, residual=residual)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        return mix(self.linear, x, scores, experts, residual)

    def qkv(self, x: Tensor, qkv: QKV, norm: Norm | None, rope: Tensor | None, cache: CacheView, layer: int) -> Tensor:
        x = normed(x, norm)
        products = {linear: projected(x, linear) for linear in {part.linear for part in qkv.parts}}

        def take(heads: Heads) -> Tensor:
            features = products[heads.linear][:, heads.first :]
            runs = features.unfold(1, heads.run * cache.layout.head_dim, heads.stride)[:, : heads.count // heads.run]
            return runs.reshape(len(x), heads.count, -1)

        new = torch.stack([rotated(take(qkv.key), rope), take(qkv.value)])
        slots = cache.storage[layer, ..., cache.past : cache.past + cache.tokens, :]
        slots.copy_(rearrange(new, "kv (b t) h d -> kv b h t d", b=cache.batch))
        return rotated(take(qkv.query), rope).flatten(1).to(cache.layout.dtype).contiguous()

    def head_squares(self, query: Tensor, cache: CacheView, layer: int, shares: tuple[float, float]) -> Tensor:
        pairs = zip(_new_heads(query, cache, layer), shares, strict=True)
        return torch.stack([heads.float().square().sum((2, 3)).flatten() * share for heads, share in pairs], 1)

    def rotate(
        self,
        query: Tensor,
        cache: CacheView,
        layer: int,
        rope: Tensor | None,
        neighbours: bool,
        norms: HeadNorms | None,
        squares: Tensor | None,
    ) -> None:
        for index, heads in enumerate(_new_heads(query, cache, layer)):
            x, norm = (
                heads.flatten(0, 1).to(torch.float32, copy=True),
                (norms.query, norms.key)[index] if norms else None,
            )
            if squares is None:
                x = normed(x, norm)
            else:
                assert norm is not None and norm.weight is not None
                x = x * (squares[:, index, None, None] + norm.eps).rsqrt() * norm.weight.view(x.shape[1:])
            heads.copy_(rotated(x, rope, neighbours).view(heads.shape))

    def attention(self, query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
        return attend(query, scoring, cache, layer, torch.float32)

    def sample(self, logits: Tensor, state: SampleState) -> None:
        sample(logits, state)

    def advance(self, positions: Tensor, cache: CacheView) -> None:
        positions.add_(1)
        cache.past += 1
