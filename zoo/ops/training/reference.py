"""Each training op in plain PyTorch. This is their definition, and autograd gives their gradients."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from zoo.ops.reference import ACTIVATIONS, normed, rotated
from zoo.ops.reference.attention import capped
from zoo.ops.training.dropout import Dropout
from zoo.ops.training.operands import AdamStep, AdamTensor, Branch, Sequences
from zoo.ops.weights import Activation, Norm, Scoring


def _biased(branch: Branch) -> Tensor:
    return branch.product.float() if branch.bias is None else branch.product.float() + branch.bias


class Kernels:
    """Activations are [rows, width], and heads are [rows, heads, head_dim]. The residual stream is float32."""

    name = "reference"

    # ---- Differentiable ----

    def residual_norm(
        self, residual: Tensor | None, branch: Branch | None, dropout: Dropout, norm: Norm | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """residual + dropout(branch), and its norm in `dtype`. With no norm, the sum twice."""
        if branch is not None:
            residual = dropout(_biased(branch)) + (0 if residual is None else residual)
        assert residual is not None
        return residual, residual if norm is None else normed(residual, norm).to(dtype)

    def activate(self, up: Branch, gate: Branch | None, activation: Activation) -> Tensor:
        """activation(up), or activation(gate) * up."""
        function, x = ACTIVATIONS[activation], _biased(up)
        return (function(x) if gate is None else function(_biased(gate)) * x).to(up.product.dtype)

    def rope(self, heads: Tensor, table: Tensor) -> Tensor:
        return rotated(heads.float(), table).to(heads.dtype)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        """Causal, within each document. A query that sees no key gets zeros."""
        sequences = sequences.within(scoring.window, query.device)
        q, k, v = self._by_head(sequences, query.float(), key.float(), value.float())
        with torch.autocast(query.device.type, enabled=False):
            weights = (capped(q @ k.mT * scoring.scale, scoring.cap) + self._bias(scoring, sequences, q)).softmax(-1)
            return self._by_row(dropout(weights) @ v, sequences).to(query.dtype)

    def library_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, sequences: Sequences, dropout: Dropout
    ) -> Tensor:
        """The same on torch's SDPA, which holds no scores. Its dropout draws from the device's generator."""
        if scoring.cap:  # which SDPA lacks
            return Kernels.attention(self, query, key, value, scoring, sequences, dropout)
        sequences = sequences.within(scoring.window, query.device)
        q, k, v = self._by_head(sequences, query, key, value)
        is_plain = sequences.key_positions is None and sequences.starts is None and scoring.slopes is None
        bias = None if is_plain else self._bias(scoring, sequences, q)
        out = F.scaled_dot_product_attention(q, k, v, bias, dropout.rate, is_causal=is_plain, scale=scoring.scale)
        return self._by_row(out, sequences)

    # ---- Not differentiable ----

    def matmul(
        self, a: Tensor, b: Tensor, out: Tensor, dtype: torch.dtype, bias: Tensor | None = None, add: bool = False
    ) -> None:
        """out = (or +=) a @ b + bias, with operands that are as exact as `dtype` or more."""
        a, b = a.to(dtype), b.to(dtype)
        product = out if out.dtype == dtype and not add else out.new_empty(out.shape, dtype=dtype)
        if add and out.dtype == dtype and bias is None:
            out.addmm_(a, b)
            return
        torch.mm(a, b, out=product) if bias is None else torch.addmm(bias.to(dtype), a, b, out=product)
        if product is not out:
            out.add_(product) if add else out.copy_(product)

    def operand(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight` as `matmul` reads it, for a caller that multiplies by it many times."""
        return weight.to(dtype)

    def cross_entropy(self, logits: Tensor, labels: Tensor, scale: Tensor | None) -> Tensor:
        """Each row's loss. With `scale`, the logits are replaced by their gradient times that."""
        logs = logits.log_softmax(1, dtype=torch.float32)
        losses = -logs.gather(1, labels[:, None])
        if scale is not None:
            logits.copy_(logs.exp_().scatter_(1, labels[:, None], (-losses).expm1()).mul_(scale))
        return losses[:, 0]

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Partial sums that add up to the sum of all squares. There is at least one tensor."""
        return torch.stack([torch.linalg.vector_norm(tensor).float() for tensor in tensors]).square()

    def adam(self, tensors: Sequence[AdamTensor], step: AdamStep) -> None:
        beta1, beta2 = step.betas
        for x in tensors:
            step_size, root_correction = step.corrections(x.step)
            grad = (x.grad * step.grad_scale).add_(x.weight, alpha=step.l2)
            x.mean.lerp_(grad, 1 - beta1)
            x.square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            root = torch.sqrt(x.square, out=grad).mul_(root_correction).add_(step.eps)
            x.weight.mul_(step.shrink).addcdiv_(x.mean, root, value=-step_size)

    @staticmethod
    def _by_head(sequences: Sequences, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        # Not all of SDPA's memory-saving kernels take grouped heads.
        group = query.shape[1] // key.shape[1]
        parts = query, *(x.repeat_interleave(group, 1) if group > 1 else x for x in (key, value))
        return [rearrange(x, "(b t) h d -> b h t d", b=sequences.batch) for x in parts]

    @staticmethod
    def _by_row(out: Tensor, sequences: Sequences) -> Tensor:
        if (blind := sequences.blind()) is not None:
            out = out.masked_fill(blind[:, None, :, None], 0)
        return rearrange(out, "b h t d -> (b t) h d")

    @staticmethod
    def _bias(scoring: Scoring, sequences: Sequences, like: Tensor) -> Tensor:
        """ALiBi and the mask. A blind query is shown every key, so that its softmax is finite."""
        known = "bias", like.dtype, id(scoring.slopes)
        if known not in sequences.derived:
            bias, visible = like.new_zeros(()), sequences.visible(like.device)
            if scoring.slopes is not None:
                positions = sequences.key_positions
                positions = torch.arange(sequences.tokens, device=like.device)[None] if positions is None else positions
                distance = positions[:, None, None] - positions.cummax(1).values[:, None, :, None]
                bias = (scoring.slopes[:, None, None] * distance).to(like.dtype)
            bias = torch.where(visible, bias, -torch.inf).masked_fill(~visible.any(-1, keepdim=True), 0)
            sequences.derived[known] = bias, scoring.slopes  # held, so that its id stays its own
        return sequences.derived[known][0]
