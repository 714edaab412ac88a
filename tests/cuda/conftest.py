"""The tests here run on the executor, or with --gpu on a real card."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.executor import ORDERS, Executor
from tests.cuda.executor.build import Builder
from tests.cuda.flash_double import flash_attn_func, flash_attn_varlen_func
from zoo.ops import backends
from zoo.ops.cuda import CudaBackend
from zoo.ops.cuda.gpu import Gpu
from zoo.ops.training.cuda import CudaKernels


@pytest.fixture(scope="session")
def on_gpu(pytestconfig):
    return pytestconfig.getoption("--gpu")


@pytest.fixture(scope="session")
def builder(pytestconfig):
    return Builder(pytestconfig.getoption("--sanitize"))


@pytest.fixture
def cuda(on_gpu, builder, monkeypatch):
    """A fresh CUDA back end, which `init_inference` selects for models on `cuda.gpu.device`."""
    backend = CudaBackend(Gpu(torch.device("cuda", 0)) if on_gpu else Executor(builder))
    monkeypatch.setattr(backends, "cuda_backend" if on_gpu else "_select_cpu", lambda *device: backend)
    return backend


@pytest.fixture
def tells_of_captures(monkeypatch, on_gpu):
    if not on_gpu:  # transformers asks, and then does not read the mask
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: torch._C._len_torch_dispatch_stack() > 0)


@pytest.fixture
def kernels(cuda):
    return CudaKernels(cuda)


@pytest.fixture
def executor(on_gpu, request):
    if on_gpu:
        pytest.skip("needs the executor")
    return request.getfixturevalue("cuda").gpu


@pytest.fixture
def in_every_order(cuda, on_gpu):
    """Runs check(backend, device, ...) with the threads and blocks taken in each order."""

    def run(check, *args, **kwargs):
        for order in ORDERS[:1] if on_gpu else ORDERS:
            cuda.gpu.order = order
            check(cuda, cuda.gpu.device, *args, **kwargs)

    return run


@pytest.fixture
def install(monkeypatch):
    """Makes functions importable as flash-attn's, and returns the list of their calls."""

    def put(function=flash_attn_varlen_func, dense=flash_attn_func):
        calls = []
        module = SimpleNamespace(flash_attn_varlen_func=lambda *a, **k: (calls.append(k), function(*a, **k))[1])
        module.flash_attn_func = lambda *a, **k: (calls.append(k), dense(*a, **k))[1]
        monkeypatch.setitem(sys.modules, "flash_attn", module)
        return calls

    return put
