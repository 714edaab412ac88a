"""Sees each exchange between ranks.

FSDP2, DDP, DTensor and pipelines all end in torch.distributed's operators. A kernel on those alone costs the other
operators nothing, which a dispatch mode or torch's profiler would.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zoo.observe import clock

SHARED_MEMORY = "shared memory"
HOST = torch.device("cpu")
OPERATORS = {
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_gather": ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "broadcast": ("broadcast_",),
    "reduce": ("reduce_",),
    "gather": ("gather_",),
    "scatter": ("scatter_",),
    "send": ("send",),
    "recv": ("recv_", "recv_any_source_"),
    "barrier": ("barrier", "monitored_barrier_"),
}


@dataclass
class Exchange:
    name: str
    transport: str
    bytes: int  # of the whole tensor: a gather's result, or a scatter's input
    start: clock.Moment
    end: clock.Moment = None  # until it is through


receivers: list[Callable[[Exchange], None]] = []

_UNMARKED = nullcontext()
_thread = threading.local()
_libraries: "weakref.WeakSet[torch.library.Library]" = weakref.WeakSet()


def intercept() -> object:
    """torch.distributed's exchanges reach the `receivers` for as long as somebody holds the result."""
    if not dist.is_available():
        return None
    for library in _libraries:
        return library
    library = torch.library.Library("c10d", "IMPL")
    for name, operators in OPERATORS.items():
        for operator in operators:
            kernel = functools.partial(_kernel, name, getattr(torch.ops.c10d, operator).default)
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)  # the last key before the device's
    _libraries.add(library)
    return library


def through_shared_memory(name: str, size: int) -> AbstractContextManager[None]:
    """Around one of zoo's own. What it waits on through gloo is a part of it."""
    return _own(name, size) if receivers else _UNMARKED


@contextmanager
def _own(name: str, size: int) -> Iterator[None]:
    exchange, _thread.is_in_own = _begin(name, SHARED_MEMORY, size, HOST), True
    try:
        yield
    finally:
        exchange.end, _thread.is_in_own = clock.now(HOST), False


def _begin(name: str, transport: str, size: int, device: torch.device) -> Exchange:
    exchange = Exchange(name, transport, size, clock.now(device))
    for receive in list(receivers):
        receive(exchange)
    return exchange


def _kernel(name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(operator.redispatch, keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
    if not receivers or getattr(_thread, "is_in_own", False):
        return run()
    place = next(index for index, arg in enumerate(args) if isinstance(arg, torch.ScriptObject))
    sides = [side for side in map(_tensors, args[:place]) if side]
    device = sides[0][0].device if sides else HOST
    if device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return run()
    transport = _transport(dist.ProcessGroup.unbox(args[place]), device)
    timeline = device if transport == "nccl" else HOST
    size = max((sum(x.numel() * x.itemsize for x in side) for side in sides), default=0)
    exchange, result = _begin(name, transport, 0 if name == "barrier" else size, timeline), run()

    def finish(future: object = None) -> None:
        exchange.end = clock.now(timeline)  # a CUDA future calls this on a stream that follows the exchange

    boxed = result[-1] if isinstance(result, tuple) else result
    try:
        work = None if boxed is None else dist.Work.unbox(boxed)  # NCCL has none for a call that blocks its stream
        finish() if work is None else work.get_future().add_done_callback(finish)
    except RuntimeError:  # gloo has no future for a send, a receive or a reduce-scatter
        finish()
    return result


def _transport(group: Any, device: torch.device) -> str:
    try:
        return str(group._get_backend(device).name())
    except RuntimeError:  # a group that is written in Python
        return "other"


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for each in value for x in _tensors(each)]
