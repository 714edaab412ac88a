"""A rank that `Ranks` started: runs each function that its parent sends, and answers with a result or a Failure."""

import faulthandler
import io
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from zoo.errors import ArgumentError
from zoo.parallel import startup
from zoo.parallel.failures import Failure, guard

is_worker = False


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if hasattr(value, "device_mesh"):
                raise TypeError("a DTensor is only one rank's part; use its full_tensor()")
            if not (value.is_cpu or value.is_meta):
                copy = value.detach().cpu()
                if isinstance(value, torch.nn.Parameter):
                    copy = torch.nn.Parameter(copy, value.requires_grad)
                return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def pack(value: Any, what: str, advice: str) -> bytes:
    """Pickles for another process: tensors by value and on the CPU, and code that cannot be imported by value."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception as error:
        raise ArgumentError(f"{what} cannot be sent between processes ({error}). {advice}") from error
    return buffer.getvalue()


def serve(descriptor: int, parent: int, folder: str) -> None:
    global is_worker
    is_worker = True
    threading.Thread(target=_follow, args=(parent, folder), daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)  # the parent asks where a late rank is
    for stream in (sys.stdout, sys.stderr):  # whole lines, so that the ranks' output does not mix
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True, write_through=False)
    connection = Connection(descriptor)
    place = startup.find_place()
    assert place is not None
    task = None
    while True:
        try:
            with guard(place.rank, startup.timeout()):
                result = _start(place, folder) if task is None else _run(*task)
            answer: bytes | Failure = pack(result, "The result", "Return plain data, such as numbers and tensors.")
        except BaseException as error:
            # This rank stays, or its peers would report broken connections before the parent has the cause.
            answer = Failure.of(error, f"{type(error).__name__}: {error}\n\n{traceback.format_exc()}")
        sys.stdout.flush()
        sys.stderr.flush()
        try:
            connection.send(answer)
            task = connection.recv()
        except (EOFError, OSError):
            _abandon(folder)
        if task is None:
            return


def _start(place: startup.Place, folder: str) -> Any:
    startup.claim_device(None, place)
    startup.start_group(place.rank, place.size, dist.FileStore(os.path.join(folder, "store"), place.size))


def _run(path: list[str], directory: str, call: bytes) -> Any:
    sys.path[:] = path
    os.chdir(directory)
    function, arguments = pickle.loads(call)
    return function(*arguments)


def _follow(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _abandon(folder)


def _abandon(folder: str) -> None:
    """Ends this rank, and what it started, once the parent is gone."""
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
