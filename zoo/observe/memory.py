"""How much memory is left. Linux grants any allocation and kills the process later, so zoo asks first."""

import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from zoo.errors import OutOfMemoryError
from zoo.observe import cap

ALWAYS_FITS = 32 << 20  # asking takes longer than allocating this much
CGROUP = Path("/sys/fs/cgroup")


class Usage(NamedTuple):
    now: int
    peak: int  # since the process started


def usage(device: torch.device) -> Usage:
    """In bytes: what torch has allocated on a GPU, and otherwise the process's resident memory."""
    if device.type == "cuda":
        return Usage(torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device))
    info = psutil.Process().memory_info()
    if sys.platform == "win32":
        return Usage(info.rss, info.peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(info.rss, max(info.rss, peak))


def available_bytes(device: torch.device) -> int | None:
    return min((size for size in (_free_bytes(device), cap.room(device)) if size is not None), default=None)


def _free_bytes(device: torch.device) -> int | None:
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
        capped = "" if cap.room(device) is None else " under this process's memory cap"
        raise OutOfMemoryError(
            f"{what} needs {size / 1e9:,.2f} GB, but {device} has {free / 1e9:,.2f} GB of memory free{capped}. {advice}"
        )
