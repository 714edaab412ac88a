"""The real tokens of a padded batch, laid end to end."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing:
    def __init__(self, real: Tensor, rows: int | None = None) -> None:
        """`real` is boolean [batch, tokens].

        A graph needs a fixed number of `rows`. Padding then fills those left over, and nothing waits for a GPU.
        """
        self.real, self.is_exact = real, rows is None
        flat = real.flatten()
        self.rows = flat.nonzero()[:, 0] if rows is None else (~flat).byte().argsort(stable=True)[:rows]
        self.starts = F.pad(real.sum(1).cumsum(0), (1, 0)).int()  # each sequence's first row, and the end of the last

    def pack(self, x: Tensor) -> Tensor:
        """From [batch, tokens, ...] to [1, rows, ...]."""
        return x.flatten(0, 1).index_select(0, self.rows)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The other way, with zeros for the padding."""
        out = x.new_zeros(self.real.numel(), *x.shape[2:]).index_copy_(0, self.rows, x[0])
        if not self.is_exact:
            out.masked_fill_(~self.real.reshape(-1, *(1,) * (x.ndim - 2)), 0)
        return out.unflatten(0, self.real.shape)

    def bias(self, causal: bool) -> Tensor:
        """Hides the padding from attention over the unpacked batch."""
        return self._causal_bias if causal else self._key_bias

    @functools.cached_property
    def _key_bias(self) -> Tensor:
        return torch.where(self.real, 0.0, -torch.inf)[:, None, None]

    @functools.cached_property
    def _causal_bias(self) -> Tensor:
        tokens = self.real.shape[1]
        return self._key_bias + self._key_bias.new_full((tokens, tokens), -torch.inf).triu(1)
