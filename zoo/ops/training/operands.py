"""What the training ops take, beyond tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from zoo.errors import InputError


def has_memory(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    # Not through `untyped_storage`: autograd would no longer add to such a tensor in place.
    return is_plain and x.numel() > 0 and x.data_ptr() != x.storage_offset() * x.element_size()


def require_memory(x: Tensor) -> None:
    if not has_memory(x):
        raise InputError(
            f"A {tuple(x.shape)} tensor is empty, or is a weight that ZeRO has not gathered. "
            "Call the engine and not a part of its model, and run the backward pass through engine.backward."
        )


@dataclass(frozen=True, eq=False)
class Branch:
    """A projection's output whose bias is yet to be added, by the op that reads it."""

    product: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Sequences:
    """How a call's rows form sequences. Each tensor is int32 [batch, tokens]."""

    batch: int
    tokens: int
    key_positions: Tensor | None = None  # -1 for padding, else the number of real tokens before
    starts: Tensor | None = None  # the first token of each one's document
    derived: dict[Any, Any] = field(default_factory=dict)  # what a back end works out once for all layers

    @classmethod
    def of(cls, batch: int, tokens: int, real: Tensor | None, begins: Tensor | None) -> "Sequences":
        """From boolean [batch, tokens]: which tokens are not padding, and which begin a document."""
        positions = None if real is None else (real.cumsum(1) * real - 1).int().contiguous()
        if begins is None:
            return cls(batch, tokens, positions)
        starts = (torch.arange(tokens, device=begins.device) * begins).cummax(1).values
        return cls(batch, tokens, positions, starts.expand(batch, tokens).int().contiguous())

    def within(self, window: int, device: torch.device) -> "Sequences":
        """The same, with each token's document starting where its window does."""
        if not 0 < window < self.tokens:
            return self
        if ("within", window) not in self.derived:
            earliest = (torch.arange(self.tokens, device=device) - window + 1).expand(self.batch, -1)
            starts = earliest.clamp_min(0 if self.starts is None else self.starts).int().contiguous()
            self.derived["within", window] = replace(self, starts=starts, derived={})
        return self.derived["within", window]

    def visible(self, device: torch.device) -> Tensor:
        """[batch or 1, 1, queries, keys]"""
        if "visible" not in self.derived:
            keys = torch.arange(self.tokens, device=device)
            visible = (keys <= keys[:, None])[None]
            if self.starts is not None:
                visible = visible & (keys >= self.starts[:, :, None])
            if self.key_positions is not None:
                visible = visible & (self.key_positions[:, None] >= 0)
            self.derived["visible"] = visible[:, None]
        return self.derived["visible"]

    def blind(self) -> Tensor | None:
        """[batch, tokens]: the padding that sees no key. None if there is none."""
        if self.key_positions is not None and "blind" not in self.derived:
            keys = torch.arange(self.tokens, device=self.key_positions.device)
            nearest = torch.where(self.key_positions >= 0, keys, -1).cummax(1).values
            blind = nearest < (0 if self.starts is None else self.starts)
            self.derived["blind"] = blind if blind.any() else None
        return self.derived.get("blind")


@dataclass(frozen=True, eq=False)
class AdamTensor:
    weight: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    step: int  # counting this one


@dataclass(frozen=True)
class AdamStep:
    lr: float
    betas: tuple[float, float]
    eps: float
    decay: float
    decoupled: bool  # AdamW's decay, not Adam's
    grad_scale: float  # unscaling and clipping in one

    @property
    def l2(self) -> float:
        return 0.0 if self.decoupled else self.decay

    @property
    def shrink(self) -> float:
        return 1 - self.lr * self.decay if self.decoupled else 1.0

    def corrections(self, step: int) -> tuple[float, float]:
        """The step size, and the factor for the root of the squares."""
        return self.lr / (1 - self.betas[0] ** step), (1 - self.betas[1] ** step) ** -0.5
