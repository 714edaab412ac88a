"""The bits of a quantized matrix, row by row as files hold them. A weight is scale * (code - 2 ** (bits - 1))."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import InputError

GROUP = 32  # neighbours in a row that share a scale
PANEL = 16  # rows that the kernels read side by side
WIDTHS = (4, 6, 8)


@dataclass(frozen=True)
class Rows:
    words: Tensor  # uint8 [rows, groups, bits, 4], as `pack` makes them
    scales: Tensor  # float16 [rows, groups]

    def __post_init__(self) -> None:
        words, scales = self.words, self.scales
        has_types = (words.dtype, scales.dtype, words.device) == (torch.uint8, torch.float16, scales.device)
        if not (has_types and scales.ndim == 2 and words.shape in [(*scales.shape, bits, 4) for bits in WIDTHS]):
            found = f"{words.dtype} {tuple(words.shape)} and {scales.dtype} {tuple(scales.shape)}"
            raise InputError(f"{found} are not the codes and scales of a quantized matrix.")

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    def values(self) -> Tensor:
        """float32 [rows, groups * GROUP], which holds them exactly."""
        return unpack(self.words).float().sub_(2 ** (self.bits - 1)).mul_(self.scales[..., None]).flatten(1)


def count_groups(columns: int) -> int:
    return -(-columns // GROUP)


def in_groups(matrix: Tensor) -> Tensor:
    """float32 [rows, groups, GROUP], filled up with zeros."""
    return F.pad(matrix.float(), (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))


def pack(codes: Tensor, bits: int) -> Tensor:
    """[..., GROUP] to [..., bits, 4]. Word i has codes 4i to 4i + 3 in its bytes' low bits, and later ones above."""
    quads = codes.unflatten(-1, (8, 4))
    if bits == 4:
        return quads[..., :4, :] | quads[..., 4:, :] << 4
    if bits == 6:
        return quads[..., :6, :] | torch.stack([quads[..., 6 + i // 3, :] >> i % 3 * 2 << 6 for i in range(6)], -2)
    return quads


def unpack(words: Tensor) -> Tensor:
    if words.shape[-2] == 4:
        words = torch.cat([words & 15, words >> 4], -2)
    elif words.shape[-2] == 6:
        top = words >> 6
        words = torch.cat([words & 63, top[..., ::3, :] | top[..., 1::3, :] << 2 | top[..., 2::3, :] << 4], -2)
    return words.flatten(-2)
