from collections.abc import Callable, Sequence

from torch import Tensor


def remembered(source: Tensor, weights: Sequence[Tensor], compute: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
    return compute(source)
