"""The parts on which a container's equations run in training. They take the model's live parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zoo import ops
from zoo.containers.parts import MLP, Attention, Embedding
from zoo.ops.training import NO_DROPOUT, Branch, Dropout, Kernels, Sequences, project


@dataclass(frozen=True, eq=False)
class Adapted:
    """A projection that is called as a module, because an adapter or a hook is on it."""

    module: nn.Module
    features: int


@dataclass(frozen=True)
class Pass:
    """What all layers of one call share."""

    kernels: Kernels
    dtype: torch.dtype
    sequences: Sequences
    rope: Tensor | None
    recomputes_mlp: bool = False

    def norm(self, x: "Stream", norm: ops.Norm) -> "Stream":
        return Stream(self, x.read(norm, torch.float32))

    def project(self, x: Tensor, *linears: Any, adds_bias: bool = False) -> list[Branch]:
        """Unless it `adds_bias`, that is left to the next op."""
        plain = [linear for linear in dict.fromkeys(linears) if isinstance(linear, ops.Linear)]
        operands = [linear if adds_bias else ops.Linear(linear.weight) for linear in plain]
        products = zip(plain, project(self.kernels, x, operands) if plain else (), strict=True)
        made = {linear: Branch(product, None if adds_bias else linear.bias) for linear, product in products}
        for linear in linears:
            if linear not in made:
                made[linear] = Branch(linear.module(x.unflatten(0, (self.sequences.batch, -1))).flatten(0, 1).to(x))
        return [made[linear] for linear in linears]


@dataclass
class Stream:
    """The residual stream. A branch is added only once the sum is read, by the op that also takes its norm."""

    context: Pass
    residual: Tensor | None
    branch: Branch | None = None
    dropout: Dropout = NO_DROPOUT

    def read(self, norm: ops.Norm | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        self.residual, out = self.context.kernels.residual_norm(self.residual, self.branch, self.dropout, norm, dtype)
        self.branch, self.dropout = None, NO_DROPOUT
        return out.to(dtype)


@dataclass(frozen=True)
class TrainingAttention:
    weights: Attention
    weight_dropout: float
    out_dropout: float

    def __call__(self, x: Stream, context: Pass, *, residual: Stream, norm: ops.Norm | None = None) -> Stream:
        kernels, sequences, scoring = context.kernels, context.sequences, self.weights.scoring
        query, key, value = self._heads(x.read(norm, context.dtype), context)
        if context.rope is not None:
            query, key = kernels.rope(query, context.rope), kernels.rope(key, context.rope)
        attended = kernels.attention(query, key, value, scoring, sequences, Dropout.draw(self.weight_dropout))
        if scoring.average_when_blind and (blind := sequences.blind()) is not None:
            means = value.unflatten(0, blind.shape).mean(1)
            means = repeat(means, "b h d -> (b t) (h g) d", t=sequences.tokens, g=query.shape[1] // key.shape[1])
            attended = torch.where(blind.view(-1, 1, 1), means, attended)
        (branch,) = context.project(attended.flatten(1), self.weights.out)
        return Stream(context, residual.read(), branch, Dropout.draw(self.out_dropout))

    def _heads(self, x: Tensor, context: Pass) -> list[Tensor]:
        parts, dim = self.weights.qkv.parts, self.weights.head_dim
        branches = context.project(x, *(part.linear for part in parts), adds_bias=True)
        if branches[0] is not branches[1]:
            return [branch.product.unflatten(1, (-1, dim)) for branch in branches]
        if parts[0].stride == dim:
            return list(branches[0].product.unflatten(1, (-1, dim)).split([part.count for part in parts], 1))
        return list(branches[0].product.unflatten(1, (-1, 3, dim)).unbind(2))


@dataclass(frozen=True)
class TrainingMLP:
    weights: MLP
    dropout: float

    def __call__(self, x: Stream, *, residual: Stream, norm: ops.Norm | None = None) -> Stream:
        context, mlp = x.context, self.weights

        def run(x: Tensor) -> Branch:
            up, *gate = context.project(x, *filter(None, (mlp.up, mlp.gate)))
            return context.project(context.kernels.activate(up, gate[0] if gate else None, mlp.activation), mlp.down)[0]

        normed = x.read(norm, context.dtype)
        branch = checkpoint(run, normed, use_reentrant=False) if context.recomputes_mlp else run(normed)
        return Stream(context, residual.read(), branch, Dropout.draw(self.dropout))


@dataclass(frozen=True)
class Ends:
    """What a decoder does before its blocks, and after them."""

    lookup: Callable[[Tensor], Tensor]  # the token embedding, called as a module
    embedding: Embedding
    dropout: float
    final_norm: ops.Norm | None
    project_out: ops.Linear | Adapted | None

    def enter(self, x: Tensor, positions: Tensor, context: Pass) -> Tensor:
        """From the tokens' embeddings to the first block's input."""
        embedding = self.embedding
        if embedding.project is not None:
            x = context.project(x.to(context.dtype), embedding.project, adds_bias=True)[0].product
        x = x.float()
        if embedding.positions is not None:
            x = x + nn.functional.embedding(positions, embedding.positions)
        if embedding.norm is not None:
            x = Stream(context, x).read(embedding.norm)
        return Stream(context, None, Branch(x), Dropout.draw(self.dropout)).read() if self.dropout else x

    def leave(self, x: Tensor, context: Pass) -> Tensor:
        """The hidden state, in the type of the weights around it."""
        dtype = self.embedding.tokens.dtype
        if self.project_out is None:
            return Stream(context, x).read(self.final_norm, dtype)
        x = Stream(context, x).read(self.final_norm, context.dtype)
        return context.project(x, self.project_out, adds_bias=True)[0].product.to(dtype)
