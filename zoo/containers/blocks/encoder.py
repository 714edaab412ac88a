"""A layer of an encoder, and the layer that cuts an image into its tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zoo.containers.blocks.layers import Layer, LinearContainer, project
from zoo.ops import Activation, Linear, Norm
from zoo.ops.diffusion import DiffusionOps, Packing
from zoo.ops.training import Branch, Dropout

# Makes the context in which a dropout draws. Ranks that hold other heads or features need other masks.
Randomness = Callable[[], AbstractContextManager[None]]


@dataclass(eq=False)
class SelfAttention:
    qkv: tuple[Layer, ...]
    head_dim: int
    scale: float
    dropout: float  # of the weights
    randomness: Randomness = nullcontext

    def __call__(
        self, ops: DiffusionOps, x: Tensor, bias: Tensor | None, causal: bool, packing: Packing | None
    ) -> Tensor:
        query, key, value = (features.unflatten(-1, (-1, self.head_dim)) for features in project(ops, x, self.qkv))
        with self.randomness():
            return ops.self_attention(query, key, value, self.scale, bias, causal, packing, self.dropout).flatten(2)


@dataclass(eq=False)
class Expansion:
    """The first half of an MLP."""

    up: Layer
    activation: Activation

    def __call__(self, ops: DiffusionOps, x: Tensor) -> Tensor:
        if isinstance(self.up, LinearContainer):
            return ops.activated(x, self.up.linear, self.activation)
        hidden = ops.kernels.activate(Branch(self.up(ops, x).flatten(0, 1)), None, self.activation)
        return hidden.unflatten(0, x.shape[:2])


@dataclass(eq=False)
class Update:
    """The projection that ends an attention or an MLP, and adds to the residual."""

    layer: Layer
    dropout: float

    def __call__(self, ops: DiffusionOps, x: Tensor, residual: Tensor, norm: Norm | None = None) -> Tensor:
        """norm(residual + dropout(layer(x))), in the residual's type."""
        if not self.dropout and residual.dtype == x.dtype:
            out = self.layer(ops, x, residual)
            return out if norm is None else ops.norm(out, norm)
        branch = self.layer.branch(ops, x)
        branch = Branch(branch.product.flatten(0, 1), branch.bias)
        rows, dropout = residual.flatten(0, 1).float(), Dropout.draw(self.dropout)
        _, out = ops.kernels.residual_norm(rows, branch, dropout, norm, residual.dtype)
        return out.to(residual.dtype).view(residual.shape)


@dataclass(eq=False)
class EncoderContainer:
    attention: SelfAttention
    attention_out: Update
    attention_norm: Norm
    mlp: Expansion
    mlp_out: Update
    mlp_norm: Norm
    norms_first: bool
    _kept: tuple[dict[object, Any], ...] = field(default_factory=lambda: ({}, {}))  # by whether it is causal

    def __call__(
        self,
        ops: DiffusionOps,
        x: Tensor,
        dtype: torch.dtype,
        bias: Tensor | None,
        causal: bool,
        packing: Packing | None,
    ) -> Tensor:
        """Products are made in `dtype`. Under autocast the residual `x` may be wider, and stays so."""
        x = x if packing is None else packing.pack(x)

        def work(ops: DiffusionOps, x: Tensor) -> Tensor:
            if self.norms_first:
                hidden = self.attention(ops, ops.norm(x, self.attention_norm).to(dtype), bias, causal, packing)
                x = self.attention_out(ops, hidden, x)
                return self.mlp_out(ops, self.mlp(ops, ops.norm(x, self.mlp_norm).to(dtype)), x)
            hidden = self.attention(ops, x.to(dtype), bias, causal, packing)
            x = self.attention_out(ops, hidden, x, self.attention_norm)
            return self.mlp_out(ops, self.mlp(ops, x.to(dtype)), x, self.mlp_norm)

        kept = self._kept[causal] if bias is None and packing is None else None
        x = ops.run_together(work, x, kept) if x.dtype == dtype and self._is_only_ops() else work(ops, x)
        return x if packing is None else packing.unpack(x)

    def _is_only_ops(self) -> bool:
        """Whether nothing else reads what they make: no called module, no dropout and no autograd."""
        layers = *self.attention.qkv, self.attention_out.layer, self.mlp.up, self.mlp_out.layer
        drops = self.attention.dropout or self.attention_out.dropout or self.mlp_out.dropout
        return not (drops or torch.is_grad_enabled()) and all(type(layer) is LinearContainer for layer in layers)


@dataclass(eq=False)
class PatchContainer:
    """A convolution whose windows tile the image is one product."""

    weight: Tensor  # [features, channels, height, width]
    bias: Tensor | None

    def __call__(self, ops: DiffusionOps, image: Tensor) -> Tensor:
        """From [batch, channels, height, width], to channels last."""
        height, width = self.weight.shape[2:]
        patches = image.unfold(2, height, height).unfold(3, width, width).movedim(1, 3).flatten(3)
        return ops.linear(patches.contiguous(), Linear(self.weight.flatten(1), self.bias))
