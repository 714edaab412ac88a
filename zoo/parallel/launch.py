"""Starts ranks on this host, from a script or a notebook."""

import codecs
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any, TypeVar

import torch

from zoo.errors import ArgumentError, DistributedError, InputError, UnsupportedError
from zoo.parallel import startup, worker
from zoo.parallel.failures import Failure, root_cause

T = TypeVar("T")

# Not multiprocessing's spawn, which runs the user's script again in each process.
# A rank imports zoo before it joins the group. Later, that would count against a call's time-out, and torch modules
# that are imported then keep the group alive at exit.
BOOTSTRAP = (
    "import sys; _, descriptor, parent, folder, *sys.path[:] = sys.argv; del sys.argv[1:]; "
    "import zoo.training.api; from zoo.parallel.worker import serve; serve(int(descriptor), int(parent), folder)"
)
GRACE = 3.0  # seconds to wait for the cause of a failure, when an echo of it arrives first


def launch(fn: Callable[..., T], nproc: int, *args: Any) -> list[T]:
    """Runs `fn(*args)` on `nproc` new processes that form a process group, and returns their results by rank.

    If a rank raises or dies, all are killed, and the error names that rank and holds its traceback.
    """
    call = _pack_call(fn, args)
    with closing(Ranks(nproc)) as ranks:
        return ranks._send(call, None)


def _pack_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    if not callable(fn):
        raise ArgumentError(f"fn is of type {type(fn).__name__}. Pass the function itself: launch(fn, nproc, *args).")
    advice = "Create open files, locks and the like inside the function."
    return worker.pack((fn, args), "The function, its arguments or a global that it uses", advice)


class Ranks:
    """Processes that form a process group and run one function after another. Any failure closes them."""

    def __init__(self, nproc: int) -> None:
        _check_launch(nproc)
        self._folder = tempfile.mkdtemp(prefix="zoo-ranks-")
        self._ranks: list[_Rank] = []
        self._has_started = False
        try:
            for rank in range(nproc):
                self._ranks.append(_Rank(_environment(rank, nproc), self._folder))
        except BaseException:
            self._kill()
            raise

    @property
    def is_closed(self) -> bool:
        return not self._ranks

    def run(self, fn: Callable[..., T], *args: Any, timeout: float | None = None) -> list[T]:
        """Each rank's `fn(*args)`. `timeout` is in seconds, and does not count the start of the processes."""
        return self._send(_pack_call(fn, args), timeout)

    def close(self) -> None:
        """Lets the ranks exit by themselves, so that their files are flushed and their threads finish."""
        try:
            self._tell(None)
            deadline = time.monotonic() + startup.timeout().total_seconds()
            while any(rank.process.poll() is None for rank in self._ranks) and time.monotonic() < deadline:
                self._listen([])
        finally:
            self._kill()

    def _send(self, call: bytes, timeout: float | None) -> list[Any]:
        if self.is_closed:
            raise DistributedError("These ranks were closed, or one of them failed. Start new ones.")
        try:
            if not self._has_started:
                self._collect(None)  # each rank answers once when it has joined the group
                self._has_started = True
            self._tell((sys.path, os.getcwd(), call))
            return [pickle.loads(answer) for answer in self._collect(timeout)]
        except BaseException:
            self._kill()
            raise

    def _tell(self, message: Any) -> None:
        for rank in self._ranks:
            with suppress(OSError):  # `_collect` reports a dead rank
                rank.connection.send(message)

    def _collect(self, timeout: float | None) -> list[bytes]:
        waiting = dict(enumerate(self._ranks))
        results: dict[int, bytes] = {}
        failures: dict[int, Failure] = {}
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while waiting and time.monotonic() < deadline and all(failure.is_echo for failure in failures.values()):
            self._listen([rank.connection for rank in waiting.values()])
            for index, rank in list(waiting.items()):
                if (answer := rank.answer()) is None:
                    continue
                del waiting[index]
                if isinstance(answer, Failure):
                    failures[index], deadline = answer, min(deadline, time.monotonic() + GRACE)
                else:
                    results[index] = answer
        if waiting and all(failure.is_echo for failure in failures.values()):
            for rank in waiting.values():
                rank.process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
            late = f"Still running: rank {', '.join(map(str, waiting))}. Its stack is on stderr."
            if failures:
                error = root_cause(failures)
                raise type(error)(f"{late} {error}")
            raise DistributedError(f"The ranks did not finish within {timeout:g} s. {late}")
        if failures:
            raise root_cause(failures)
        self._listen([], 0)
        return [results[index] for index in sorted(results)]

    def _listen(self, connections: list[Any], seconds: float = 0.1) -> None:
        """Passes output on. A thread would not do: a notebook may show a thread's output under another cell."""
        wait([*connections, *(pipe for rank in self._ranks for pipe in rank.pipes)], seconds)
        for rank in self._ranks:
            rank.forward_output()

    def _kill(self) -> None:
        ranks, self._ranks = self._ranks, []
        for rank in ranks:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.process.pid, signal.SIGKILL)  # with what it started, such as data loaders
        for rank in ranks:
            rank.process.wait()
            rank.forward_output()
            for end in (rank.connection, *rank.pipes):
                end.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Rank:
    """The parent's side of one process."""

    def __init__(self, environment: dict[str, str], folder: str) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", BOOTSTRAP, str(theirs.fileno()), str(os.getpid()), folder, *map(str, sys.path)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the parent, which then kills the ranks
            )
        self.pipes: dict[Any, tuple[str, codecs.IncrementalDecoder]] = {}
        for name in ("stdout", "stderr"):
            pipe = getattr(self.process, name)
            os.set_blocking(pipe.fileno(), False)
            self.pipes[pipe] = name, codecs.getincrementaldecoder("utf-8")("replace")

    def forward_output(self) -> None:
        for pipe, (name, decoder) in list(self.pipes.items()):
            with suppress(BlockingIOError):
                if data := os.read(pipe.fileno(), 1 << 20):
                    print(decoder.decode(data), end="", file=getattr(sys, name), flush=True)
                else:
                    del self.pipes[pipe]
                    pipe.close()

    def answer(self) -> bytes | Failure | None:
        if self.connection.poll():
            with suppress(EOFError, OSError):
                return self.connection.recv()
        if (code := self.process.poll()) is None:
            return None
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
        return Failure(DistributedError.__name__, f"its process {cause}.{hint}")


def _check_launch(nproc: int) -> None:
    if isinstance(nproc, bool) or not isinstance(nproc, int):
        raise ArgumentError(f"nproc is {nproc!r}. Pass the number of ranks: launch(fn, nproc, *args).")
    if nproc < 1:
        raise InputError(f"nproc is {nproc}. Pass 1 or more.")
    if os.name != "posix":
        raise UnsupportedError("zoo.launch needs Linux or macOS. Use torchrun.")
    if worker.is_worker:
        raise InputError("A rank called zoo.launch. If a module does so as it is imported, move the call out of it.")
    if torch.cuda.is_available() and nproc > torch.cuda.device_count():
        raise InputError(
            f"nproc is {nproc}, but the number of GPUs is {torch.cuda.device_count()}. "
            "Start at most one rank per GPU, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    startup.timeout()  # refuses a bad ZOO_TIMEOUT before any process starts


def _environment(rank: int, nproc: int) -> dict[str, str]:
    threads = max(1, torch.get_num_threads() // nproc)
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc}
    numbers |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
    return {**os.environ, **loopback, **{name: str(number) for name, number in numbers.items()}}
