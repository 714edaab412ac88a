"""The hash behind `fingerprint`. Every back end gives the same bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_BYTES, LINE_BYTES = 1 << 16, 64
KEY_STEP = 0x9E3779B2  # twice an odd number, so that the keys are odd and all differ


def chunk_hashes(x: Tensor) -> Tensor:
    """One int64 for each chunk of the tensor's bytes, made of two 32-bit sums.

    Each word is mixed with a key for its place, one to one. So a change within a word always shows, and any other
    goes unseen only by a chance of about 2^-32 or less for each chunk that it touches.
    """
    if not x.numel():
        return x.new_empty(0, dtype=torch.int64)
    data = x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
    words = torch.cat([data, data.new_zeros(-len(data) % LINE_BYTES)]).view(torch.int32)
    chunk_words = min(len(words), CHUNK_BYTES // 4)
    places = torch.arange(chunk_words, dtype=torch.int32, device=x.device)
    keys, padding = places * _signed(KEY_STEP) + 1, -len(words) % chunk_words
    mixed = F.pad(words, (0, padding)).view(-1, chunk_words) ^ keys
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        mixed ^= (mixed >> shift) & ((1 << (32 - shift)) - 1)
        mixed *= _signed(factor)
    mixed[-1, chunk_words - padding :] = 0
    sizes = (len(data) - torch.arange(len(mixed), device=x.device) * CHUNK_BYTES).clamp_max(CHUNK_BYTES)
    plain, weighted = (terms.sum(1, dtype=torch.int32).long() for terms in (mixed, mixed * keys))
    return ((plain + sizes) & 0xFFFFFFFF) + weighted * (1 << 32)


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)
