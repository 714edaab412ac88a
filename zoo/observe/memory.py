"""How much memory is left. Linux grants any allocation and kills the process later, so zoo asks first."""

from pathlib import Path

import psutil
import torch

from zoo.errors import OutOfMemoryError

ALWAYS_FITS = 32 << 20  # asking takes longer than allocating this much
CGROUP = Path("/sys/fs/cgroup")


def available_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    available = psutil.virtual_memory().available
    try:
        usage = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):  # not in a container with a limit
        return available


def fits(size: int, device: torch.device) -> bool:
    return size <= ALWAYS_FITS or (available := available_bytes(device)) is None or size <= available


def require_memory(size: int, device: torch.device, what: str, advice: str) -> None:
    if not fits(size, device):
        free = available_bytes(device) or 0
        raise OutOfMemoryError(
            f"{what} needs {size / 1e9:,.2f} GB, but {device} has {free / 1e9:,.2f} GB of memory free. {advice}"
        )
