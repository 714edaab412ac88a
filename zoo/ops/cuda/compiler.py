"""Compiles a kernel with NVRTC for one card, and keeps the result on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from zoo.errors import KernelError
from zoo.ops.abi import find_native
from zoo.ops.cuda.plans import Kernel

DIGEST_BYTES = 32


def source_folder() -> Path:
    folder = find_native("cuda")
    if folder is None:
        raise KernelError("the CUDA sources are missing from zoo's installation")
    return folder


@functools.cache
def source_digest(folder: Path) -> str:
    files = [folder.parent / "ops.h", *sorted(folder.glob("*.cu*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("ZOO_CACHE_DIR"):
        return Path(chosen) / "kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "zoo" / "kernels"


def cubin_for(kernel: Kernel, arch: int) -> bytes:
    """There is no lock: two processes may both compile, and each puts a whole file in place."""
    identity = repr((kernel, _options(kernel, arch), source_digest(source_folder()), nvrtc_version()))
    path = cache_folder() / f"{kernel.name}-sm{arch}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    if cubin := _read(path):
        return cubin
    cubin, _ = compile_kernel(kernel, arch)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        _write(path, cubin)
    return cubin


def compile_kernel(kernel: Kernel, arch: int, *extra: str) -> tuple[bytes, str]:
    """Machine code, and the compiler's log."""
    nvrtc, options = _nvrtc(), [*_options(kernel, arch), f"-I{source_folder()}", *extra]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(f'#include "{kernel.name}.cu"'.encode(), b"zoo.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        log = log.strip("\0\n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"NVRTC could not compile {kernel.name}.cu for sm_{arch} ({status.name}): {log}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def nvrtc_version() -> tuple[int, ...]:
    try:
        return _checked(_nvrtc().nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelError(f"NVRTC did not load ({error}). CUDA builds of torch bring it along") from error


def _options(kernel: Kernel, arch: int) -> list[str]:
    return [f"--gpu-architecture=sm_{arch}", "--std=c++17", "-default-device", *(f"-D{m}" for m in kernel.macros)]


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise KernelError(f"a call of NVRTC failed with {result[0].name}")
    return result[1:]


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _read(path: Path) -> bytes | None:
    """A file is a SHA-256 and then the cubin, as the driver must never see a damaged one."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, cubin = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write(path: Path, cubin: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with open(descriptor, "wb") as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)
