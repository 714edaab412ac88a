"""Finds and loads the build of the CPU kernels that suits this processor."""

import ctypes
import functools
import os
from pathlib import Path

import torch  # first, so that the kernels join its OpenMP threads and start none of their own

from zoo.ops.abi import find_native

_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Best first, each with the processor features that it needs.
INSTRUCTION_SETS = {"avx512_bf16": (*_AVX512, "avx512_bf16"), "avx512": _AVX512, "avx2": _AVX2, "portable": ()}


def has_feature(name: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(name))


def library_path(isa: str) -> Path | None:
    return find_native(f"libzoo_cpu_{isa}.so")


@functools.cache
def usable_isas() -> tuple[str, ...]:
    """Those that were built and that this processor runs, best first."""
    return tuple(isa for isa, needs in INSTRUCTION_SETS.items() if all(map(has_feature, needs)) and library_path(isa))


@functools.cache
def _survive_forks() -> None:
    """OpenMP's threads do not exist in a forked child, which would wait for them for ever."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def load(isa: str) -> ctypes.CDLL:
    _survive_forks()
    library = ctypes.CDLL(str(library_path(isa)))
    library.zoo_run.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    library.zoo_team_size.argtypes = [ctypes.c_int64]
    library.zoo_run.restype = library.zoo_team_size.restype = ctypes.c_int64
    return library
