"""Dropout whose mask is a hash of seed, row and column: it is never stored, and is the same on every back end."""

from ctypes import Structure
from dataclasses import dataclass

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.abi import abi

WORD = 2**32 - 1


@dataclass(frozen=True)
class Dropout:
    rate: float
    seed: int

    @classmethod
    def draw(cls, rate: float) -> "Dropout":
        """From torch's CPU generator, which recomputation and checkpoints restore."""
        if not 0 <= rate <= 1:
            raise InputError(f"A dropout rate must lie between 0 and 1, but one is {rate}.")
        return cls(rate, int(torch.randint(2**62, (), device="cpu"))) if rate else NO_DROPOUT

    @property
    def threshold(self) -> int:
        return round(self.rate * WORD)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def packed(self) -> Structure:
        return abi.Dropout(self.seed, self.threshold, self.scale)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.threshold:
            return x
        rows, columns = (torch.arange(size, device=x.device) for size in (x.shape[:-1].numel(), x.shape[-1]))
        keys = _scramble(_scramble(rows ^ self.seed) + (self.seed >> 32))
        kept = _scramble(keys[:, None] + columns * 0x9E3779B9) >= self.threshold
        return x * kept.view(x.shape) * self.scale


NO_DROPOUT = Dropout(0.0, 0)


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash, with the constants of Chris Wellons's lowbias32."""
    x = x & WORD
    x = (x ^ x >> 16) * 0x7FEB352D & WORD
    x = (x ^ x >> 15) * 0x846CA68B & WORD
    return x ^ x >> 16
