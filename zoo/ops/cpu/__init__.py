"""The back end that runs the C++ kernels."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.errors import OutOfMemoryError
from zoo.observe import marks
from zoo.ops.abi import abi, args_at
from zoo.ops.cpu.library import has_feature, load
from zoo.ops.native import NativeBackend
from zoo.ops.team import lost_rank

MIN_LIBRARY_ROWS = 32


class CpuBackend(NativeBackend):
    name = "cpu"

    def __init__(self, isa: str) -> None:
        self.detail = isa
        self.library = load(isa)
        # torch's libraries have the matrix units (AMX) and the tuned Arm kernels that zoo lacks.
        faster = {
            torch.bfloat16: has_feature("amx_bf16") and isa == "avx512_bf16",
            torch.float16: has_feature("amx_fp16") and isa == "avx512_bf16",
            torch.float32: isa == "portable",
        }
        self.library_dtypes = {dtype for dtype, wins in faster.items() if wins}

    def library_multiplies(self, rows: int, dtype: torch.dtype) -> bool:
        return rows >= MIN_LIBRARY_ROWS and dtype in self.library_dtypes

    def launch(self, args: ctypes.Structure) -> None:
        self.run(addresses([args]))

    def run(self, ops: "ctypes.Array[ctypes.c_void_p]") -> None:
        if (watcher := marks.watcher) is None:
            return self._run(ops)
        for address in filter(None, ops):  # one at a time, so that each is timed
            alone = (ctypes.c_void_p * 1)(address)
            with watcher.launch(args_at(address)):
                self._run(alone)
        return None

    def _run(self, ops: "ctypes.Array[ctypes.c_void_p]") -> None:
        rank, status = divmod(self.library.zoo_run(ops, len(ops), torch.get_num_threads()), 256)
        if status == abi.RUN_NO_MEMORY:
            raise OutOfMemoryError("A CPU kernel could not allocate its working memory. Free some, and call again.")
        if status != abi.RUN_DONE:
            raise lost_rank(rank, status)

    def threads(self) -> int:
        return int(self.library.zoo_team_size(torch.get_num_threads()))


class Recorder(NativeBackend):
    """Collects launches instead of running them, and keeps alive every tensor that they point to."""

    name = "cpu"

    def __init__(self, backend: CpuBackend) -> None:
        self.detail = backend.detail
        self.launches: list[Any] = []  # structs, and now and then a call of a library
        self.tensors: list[Tensor | None] = []
        self._buffers: list[tuple[Tensor, weakref.ref[Tensor]]] = []

    def empty(self, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Reuses the memory of results that were dropped, so that all layers share a few buffers that stay cached."""
        for index, (memory, user) in enumerate(self._buffers):
            if user() is None and memory.shape == (rows, width) and memory.dtype == dtype:
                del self._buffers[index]
                break
        else:
            memory = super().empty(like, rows, width, dtype)
        result = memory.detach()
        self._buffers.append((memory, weakref.ref(result)))
        return result

    def library_multiplies(self, rows: int, dtype: torch.dtype) -> bool:
        return False  # a call of torch cannot be replayed

    def address(self, tensor: Tensor | None) -> int | None:
        self.tensors.append(None if tensor is None else tensor.detach())
        return super().address(tensor)

    def launch(self, args: ctypes.Structure) -> None:
        self.launches.append(args)

    def call_library(self, function: Callable[[], object]) -> None:
        self.launches.append(function)


def addresses(launches: Sequence[ctypes.Structure]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(launches))(*map(ctypes.addressof, launches))
