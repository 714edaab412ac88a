"""Named ranges for torch's profiler and for NVTX, and the Chrome trace."""

import contextlib
import json
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from zoo.compat.profiling import trace_range
from zoo.errors import InputError

UNSAFE_IN_JSON = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')  # torch writes names as they are


class Ranges:
    def __init__(self, device: torch.device) -> None:
        self._has_nvtx = device.type == "cuda"
        self._open: list[Any] = []

    def open(self, name: str) -> None:
        self._open.append(opened := trace_range(name := UNSAFE_IN_JSON.sub("_", name)))
        opened.__enter__()
        if self._has_nvtx:
            torch.cuda.nvtx.range_push(name)

    def close_last(self) -> None:
        if self._has_nvtx:
            torch.cuda.nvtx.range_pop()
        self._open.pop().__exit__(None, None, None)

    def close(self) -> None:
        while self._open:
            self.close_last()


@contextlib.contextmanager
def torch_profiler(device: torch.device) -> Iterator[torch.profiler.profile]:
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():  # some releases say this even of a first and only cycle
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            profiler = stack.enter_context(torch.profiler.profile(activities=activities))
        yield profiler


def trace_of(profiler: torch.profiler.profile) -> bytes:
    """torch gives it only once, as a file, and does not raise if that is cut short. Empty if there is none."""
    with contextlib.suppress(OSError, RuntimeError), tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        return Path(path).read_bytes()
    return b""


def require_whole(trace: bytes) -> None:
    try:
        json.loads(trace)
    except ValueError:
        raise InputError(
            f"torch could not write the whole trace to {tempfile.gettempdir()}. Free some space there, or set TMPDIR, "
            "and profile again."
        ) from None


def write_whole(path: str | os.PathLike[str], data: bytes) -> Path:
    """Whatever fails, the file is either as it was or holds all of `data`."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.exists(target) and not os.path.isfile(target):  # a rename would replace a device or a pipe
        raise InputError(f"{path} is not a file. Give the name of one.")
    partial = target.with_name(f".zoo-{secrets.token_hex(8)}.part")
    try:
        partial.write_bytes(data)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror}. Choose a writable folder with room.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return target
