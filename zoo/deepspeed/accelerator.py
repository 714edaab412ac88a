"""`deepspeed.accelerator`: the device that zoo computes on, which is this rank's GPU or else the CPU."""

from typing import Any, NoReturn

import psutil
import torch

from zoo.deepspeed import refusals
from zoo.deepspeed.comm import get_local_rank
from zoo.inference.api import choose_device
from zoo.parallel import startup

__all__ = ["get_accelerator"]
__getattr__ = refusals.for_module(__name__)


class Accelerator:
    def __init__(self, kind: str) -> None:
        self._kind, self._torch = kind, torch.get_device_module(kind)

    def device_name(self, device_index: int | None = None) -> str:
        return self._kind if device_index is None or self._kind == "cpu" else f"cuda:{device_index}"

    def current_device(self) -> int:
        return get_local_rank() if self._kind == "cpu" else self._torch.current_device()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def set_device(self, device_index: Any) -> None:
        self._torch.set_device(device_index)

    def device_count(self) -> int:
        return self._torch.device_count()

    def is_available(self) -> bool:
        return True

    def is_bf16_supported(self) -> bool:
        return self._kind == "cpu" or self._torch.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def communication_backend_name(self) -> str:
        return "gloo" if self._kind == "cpu" else startup.gpu_backend()

    def manual_seed(self, seed: int) -> None:
        (torch if self._kind == "cpu" else self._torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.manual_seed if self._kind == "cpu" else self._torch.manual_seed_all)(seed)

    def synchronize(self, device_index: int | None = None) -> None:
        self._torch.synchronize(device_index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()  # which does nothing while no GPU is in use

    def memory_allocated(self, device_index: int | None = None) -> int:
        """On a CPU, that of the whole process."""
        return psutil.Process().memory_info().rss if self._kind == "cpu" else self._torch.memory_allocated(device_index)

    def __getattr__(self, name: str) -> NoReturn:
        raise refusals.MissingAttribute(f"zoo.deepspeed has no get_accelerator().{name}. Use torch.{self._kind}.")


def get_accelerator() -> Accelerator:
    return Accelerator(choose_device(None, None).type)
