"""A limit on this process's memory, at which allocations fail. Without one, Linux kills the process instead."""

import errno
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import psutil
import torch

from zoo.errors import InputError, OutOfMemoryError, UnsupportedError, ZooError

P = ParamSpec("P")
T = TypeVar("T")
VARIABLE = "ZOO_MEMORY_LIMIT"
UNITS = {f"{letter}b": 1000**power for power, letter in enumerate(("", *"kmgt"))}
UNITS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}
REFUSED_ALLOCATION = re.compile(r"(can't|cannot) allocate memory|bad_alloc|can't start new thread", re.IGNORECASE)
LEAST_ROOM = 64 << 20  # with less, the interpreter's own allocations would be the first to fail

_limits: dict[torch.device, int] = {}  # in bytes


class CapExceeded(OutOfMemoryError, torch.OutOfMemoryError):
    """Code that catches torch's error, to try a smaller batch, catches this one too."""


def parse_limit(value: object, name: str = "zoo.memory_limit") -> int | float:
    """Bytes as an int, or a share of the device's memory as a float."""
    number, unit = 0.0, ""
    if isinstance(value, str) and (found := re.fullmatch(r"([\d.]+(?:e\d+)?) *([a-z]*)", value.strip().lower())):
        number, unit = float(found[1]) if re.fullmatch(r"\d*\.?\d+(e\d+)?", found[1]) else 0.0, found[2]
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        number = value
    if not unit and 0 < number <= 1:
        return float(number)
    if 1 << 20 <= (size := number * UNITS.get(unit or "b", 0)) < 1 << 62:
        return int(size)
    raise InputError(
        f"{name} is {value!r}. Give a size of 1 MiB or more, such as '12GB' or '1.5GiB', or a share such as 0.8."
    )


def apply(device: torch.device, limit: object = None) -> None:
    """Caps `device` for the rest of the process: at `limit`, or at ZOO_MEMORY_LIMIT if it has no cap yet."""
    if limit is not None:
        parsed = parse_limit(limit)
    elif (text := os.environ.get(VARIABLE)) and _named_in_full(device) not in _limits:
        parsed = parse_limit(text, VARIABLE)
    else:
        return
    if device.type != "cuda" and (device.type != "cpu" or sys.platform != "linux"):
        raise UnsupportedError(f"Memory can be capped only on CUDA GPUs, and on CPUs under Linux. Unset {VARIABLE}.")
    device = _named_in_full(device)
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    size = parsed if isinstance(parsed, int) else int(parsed * total)
    if _limits.get(device) == size:
        return
    if device.type == "cpu":
        torch.ones(1 << 20, device=device).sum()  # starts OpenMP's threads, which end the process if they cannot start
    if (held := _held(device)) + LEAST_ROOM > size:
        raise OutOfMemoryError(
            f"The memory cap of {size / 1e9:,.2f} GB leaves no room: this process holds {held / 1e9:,.2f} GB on "
            f"{device} already. Raise {VARIABLE}, or zoo.memory_limit in the config."
        )
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total), device)
    else:
        import resource  # Windows has none

        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))
    _limits[device] = size


def room(device: torch.device) -> int | None:
    """The bytes that are left under the cap, if there is one."""
    limit = _limits.get(_named_in_full(device)) if _limits else None
    return None if limit is None else max(0, limit - _held(device))


def explain(error: BaseException) -> None:
    """Raises zoo's error in the place of an allocation that failed under a cap."""
    if not _limits or isinstance(error, ZooError):
        return
    on_gpu = isinstance(error, torch.OutOfMemoryError)
    on_host = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    on_host |= isinstance(error, RuntimeError) and bool(REFUSED_ALLOCATION.search(str(error)))
    for device, limit in _limits.items():
        if on_gpu if device.type == "cuda" else on_host:
            raise CapExceeded(
                f"This process needs more than its memory cap of {limit / 1e9:,.2f} GB on {device}. Use a smaller "
                f"batch or model, or raise {VARIABLE} or zoo.memory_limit. The allocator said: {error}"
            ) from error


def explained(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def explaining(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (MemoryError, OSError, RuntimeError) as error:
            explain(error)
            raise

    return explaining


def _held(device: torch.device) -> int:
    """On a CPU, what RLIMIT_DATA counts: all private memory that can be written, whether it was touched or not."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().data


def _named_in_full(device: torch.device) -> torch.device:
    if device.type != "cuda":
        return torch.device(device.type)
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
