"""How weights, and on a CPU activations, are rounded to integers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from zoo.ops.quantized.codes import Rows, in_groups, pack

# The codes, less that of the lowest, to which a group's largest weight is tried at. A negative scale flips the range.
TRIALS = {
    4: (0.0, -0.4, 0.4, -0.8, 0.8, 1.2, 1.6, -1.2),
    6: (0.0, -0.4, 0.4, -0.8, 0.8, 1.2, 1.6, 2.0),
    8: (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5),
}

wants_exact_products = ContextVar("zoo_exact_products", default=False)


@contextmanager
def exact_products() -> Iterator[None]:
    """Inside, the CPU kernels also multiply what rounding the activations left over, at twice the work."""
    token = wants_exact_products.set(True)
    try:
        yield
    finally:
        wants_exact_products.reset(token)


def round_rows(matrix: Tensor, bits: int) -> Rows:
    """Tries a few scales for each group, fits each to the codes that it gives, and keeps the closest."""
    groups, half = in_groups(matrix), 2 ** (bits - 1)
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))

    def codes_at(scale: Tensor) -> Tensor:
        return (groups * torch.where(scale == 0, 0, 1 / scale)).round_().clamp_(-half, half - 1)

    best, least = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for trial in TRIALS[bits]:
        codes = codes_at(peak / (trial - half))
        scale = (groups * codes).sum(2, keepdim=True) / codes.square().sum(2, keepdim=True).clamp_min(1)
        scale = scale.half().float()
        error = codes.mul_(scale).sub_(groups).square_().sum(2, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return Rows(pack(codes_at(best).add_(half).to(torch.uint8), bits), best[..., 0].half())
