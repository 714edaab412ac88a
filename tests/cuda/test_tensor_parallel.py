"""A split model through the CUDA kernels and graph replay. On the executor, gloo stands in for NCCL."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zoo
from tests.cuda.executor import Executor
from tests.cuda.executor.build import Builder
from tests.models import FAMILIES, assert_close, assert_fused, fuse, left_padded, tiny
from zoo.errors import ZooWarning
from zoo.ops import backends
from zoo.ops.cuda import CudaBackend


@contextlib.contextmanager
def on_cuda(on_gpu):
    if on_gpu:
        yield torch.device("cuda", dist.get_rank())
        return
    with mock.patch.object(backends, "_select_cpu", return_value=CudaBackend(Executor(Builder()))):
        yield torch.device("cpu")


def check(family, device, graph=True):
    plain = tiny(family).requires_grad_(False).to(device)
    model, batch = fuse(plain, tp_size=dist.get_world_size()), {k: v.to(device) for k, v in left_padded(2, 7).items()}
    assert_close(model(**batch).logits, plain(**batch).logits)
    assert model.generate(**batch, max_new_tokens=4).tolist() == plain.generate(**batch, max_new_tokens=4).tolist()
    assert_fused(model)
    report = zoo.report(model)
    assert (report.backend, report.graph, report.tp_size) == ("cuda", graph, dist.get_world_size())


@pytest.mark.parametrize(
    ("size", "family"),
    [
        (n, f) if (n, f) == (2, "llama") else pytest.param(n, f, marks=pytest.mark.slow)
        for n in (2, 3, 4)
        for f in FAMILIES
    ],
)
def test_a_split_model_equals_one_process(ranks, on_gpu, family, size):
    if on_gpu and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")

    def run():
        with on_cuda(on_gpu) as device:
            check(family, device)

    ranks(size).run(run, timeout=400)


def test_a_capture_that_fails_on_one_rank_is_given_up_on_all(ranks, on_gpu):
    if on_gpu:
        pytest.skip("needs the executor")

    def run():
        capture = mock.Mock(side_effect=RuntimeError("out of memory")) if dist.get_rank() else Executor.capture
        warns = pytest.warns(ZooWarning, match="without CUDA graphs")
        with on_cuda(False) as device, mock.patch.object(Executor, "capture", capture), warns:
            check("llama", device, graph=False)

    ranks(2).run(run, timeout=400)
