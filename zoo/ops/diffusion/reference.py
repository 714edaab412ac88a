"""Each diffusion op in plain PyTorch. This is their definition, and autograd gives their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.diffusion.hashing import chunk_hashes
from zoo.ops.diffusion.operands import Conv, GroupNorm
from zoo.ops.diffusion.packing import Packing
from zoo.ops.training import NO_DROPOUT, Branch, Kernels
from zoo.ops.weights import Activation, Linear, Norm

Work = Callable[["DiffusionOps", Tensor], Tensor]


class DiffusionOps:
    """Images are dense [batch, height, width, channels], and tokens dense [..., width].

    A result has the type of the first argument. Weights, biases and residuals may be of another float type, as
    float32 masters are in training.
    """

    stacks = True  # layers with one input gain from being made one, though their biases are then copied

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels  # LayerNorm + residual and GEGLU are the decoders' `residual_norm` and `activate`
        self.name = kernels.name

    def run_together(self, work: Work, x: Tensor, kept: dict[object, Any] | None = None) -> Tensor:
        """`work(ops, x)`, whose result is shaped as `x`. Its ops may be put off, so only ops may read their results.

        For `linear`, `activated`, `norm` and `self_attention` in the type of `x`, with no dropout and no gradients.
        `kept` is for as long as `work` does the same, with parameters that lie where they do.
        """
        return work(self, x)

    def conv(self, x: Tensor, conv: Conv, residual: Tensor | None = None) -> Tensor:
        """conv(x) + bias + residual."""
        image = x.permute(0, 3, 1, 2)
        if conv.doubles:
            image = F.interpolate(image, scale_factor=2.0)
        before, after = conv.padding
        if before != after:
            image, before = F.pad(image, conv.padding * 2), 0
        product = F.conv2d(image, conv.weight.to(x.dtype), None, conv.stride, before)
        return self.bias_residual(Branch(product.permute(0, 2, 3, 1).contiguous(), conv.bias), residual)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias + residual."""
        weight, bias = linear.weight.to(x.dtype), linear.bias
        if residual is None:
            return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        return self.bias_residual(Branch(F.linear(x, weight), bias), residual)

    def activated(self, x: Tensor, linear: Linear, activation: Activation) -> Tensor:
        """activation(x @ weight.T + bias)."""
        product = self.linear(x, Linear(linear.weight))
        return self.kernels.activate(Branch(product.flatten(0, -2), linear.bias), None, activation).view(product.shape)

    def bias_residual(self, branch: Branch, residual: Tensor | None) -> Tensor:
        """product + bias + residual, rounded once."""
        terms = [term for term in (branch.bias, residual) if term is not None]
        return sum(terms, branch.product.float()).to(branch.product.dtype) if terms else branch.product

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.residual_norm(None, Branch(x.flatten(0, -2)), NO_DROPOUT, norm, x.dtype)[1].view(x.shape)

    def group_norm(self, branch: Branch, norm: GroupNorm, shift: Tensor | None = None, silu: bool = False) -> Tensor:
        """Of product + bias + shift. The product is [batch, ..., channels], and the shift [batch, channels]."""
        shape = branch.product.shape
        x = branch.product.float().reshape(shape[0], shape[1:-1].numel(), shape[-1])
        x = x if branch.bias is None else x + branch.bias
        x = x if shift is None else x + shift[:, None]
        out = torch.group_norm(x.mT.contiguous(), norm.groups, eps=norm.eps).mT if x.numel() else x
        out = out if norm.weight is None else out * norm.weight
        out = out if norm.bias is None else out + norm.bias
        return (F.silu(out) if silu else out).to(branch.product.dtype).contiguous().view(shape)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        """Each is [batch, tokens, heads, head_dim], and dense in the last. The result is dense.

        `bias` broadcasts to [batch, heads, queries, keys] and is added to the scores. It is never given with
        `causal`, under which query i sees the keys up to i. A query whose scores are all -inf gets zeros.
        """
        heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        mask = None if bias is None else bias.to(query.dtype)
        out = F.scaled_dot_product_attention(*heads, mask, is_causal=causal, scale=scale)
        return out.transpose(1, 2).contiguous()

    def self_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        bias: Tensor | None = None,
        causal: bool = False,
        packing: Packing | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """`attention` with dropout of its weights. With `packing` there is no bias, and all tensors are packed."""
        if packing is not None:
            query, key, value = map(packing.unpack, (query, key, value))
            return packing.pack(self.self_attention(query, key, value, scale, packing.bias(causal), dropout=dropout))
        if not dropout:
            return self.attention(query, key, value, scale, bias, causal)
        # On a CPU torch holds all the scores for this, and may have no arithmetic for a half type.
        dtype = torch.float32 if query.is_cpu else query.dtype
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
        with torch.autocast(query.device.type, enabled=False):
            out = F.scaled_dot_product_attention(
                q, k, v, None if bias is None else bias.to(dtype), dropout, causal, scale=scale
            )
        return out.transpose(1, 2).to(query.dtype).contiguous()

    def fingerprint(self, tensors: Sequence[Tensor]) -> Tensor:
        """int64 on the tensors' device that change with any bit of them. Shapes and types count only as sizes."""
        if len(devices := {x.device for x in tensors}) > 1:
            raise InputError(
                f"Expected the tensors of a fingerprint on one device, not on {sorted(map(str, devices))}."
            )
        return torch.cat([chunk_hashes(x) for x in tensors]) if tensors else torch.empty(0, dtype=torch.int64)
