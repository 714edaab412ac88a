"""flash-attn, for all that use it: whether it is there, and whether it is to be trusted."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.errors import ZooWarning

MAX_HEAD_DIM = 256
TOLERANCE = 4  # relative error against SDPA, in roundings of the dtype

Flash = Callable[..., Tensor]


class FlashUser:
    subject: str  # what the warning says will run on SDPA
    function = "flash_attn_varlen_func"

    def __init__(self, arch: int) -> None:
        self._arch = arch
        self._proven: set[tuple[object, ...]] = set()  # the kinds of call that have matched SDPA

    @functools.cached_property
    def flash(self) -> Flash | None:
        if self._arch < 80:
            return None
        try:
            import flash_attn

            return getattr(flash_attn, self.function)
        except Exception as error:  # a build for another torch fails in many ways
            if not (isinstance(error, ModuleNotFoundError) and error.name == "flash_attn"):
                self._warn(f"it did not import ({error})")
            return None

    def _flash_for(self, dtype: torch.dtype, head_dim: int) -> Flash | None:
        return self.flash if dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= MAX_HEAD_DIM else None

    @contextmanager
    def _on_trial(self) -> Iterator[None]:
        """An error inside becomes a warning, and flash-attn is not used again."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.flash = None
            self._warn(str(error))

    def _warn(self, reason: str) -> None:
        warnings.warn(f"{self.subject} on SDPA and not on flash-attn: {reason}.", ZooWarning, stacklevel=4)


def cap_keyword(cap: float) -> dict[str, float]:
    """Releases before 2.6 lack it."""
    return {"softcap": cap} if cap else {}


def starts_of(lengths: Tensor) -> Tensor:
    """What flash-attn calls cu_seqlens."""
    return F.pad(lengths.cumsum(0), (1, 0)).int()


def check_against_sdpa(found: Tensor, expected: Tensor, what: str = "result") -> None:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    if not error <= TOLERANCE * torch.finfo(found.dtype).eps:
        raise ArithmeticError(f"its {what} differs from SDPA's by {error:.1%}")
