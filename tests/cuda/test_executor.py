"""The executor must fail on the mistakes that it is there to find."""

import multiprocessing
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.cuda import quantized_cases
from tests.cuda.executor import ORDERS, Executor
from tests.cuda.executor.build import ROOT, SOURCES, Builder
from tests.marks import slow
from tests.ops import diffusion_cases, training_cases
from tests.ops import kernel_cases as cases
from tests.ops.test_experts import check_experts
from zoo.errors import KernelError
from zoo.ops.abi import abi
from zoo.ops.cuda import CudaBackend
from zoo.ops.cuda.plans import Card, plan
from zoo.ops.diffusion.cuda import CudaOps
from zoo.ops.training.cuda import CudaKernels

F32, BF16 = torch.float32, torch.bfloat16
CRASH = "the process crashed"
CHECKS = {
    "gemv": lambda cuda: cases.check_linear(cuda, "cpu", BF16, 1, 776, "layer", True, 20, "none", False, True, True),
    "mma": lambda cuda: cases.check_linear(cuda, "cpu", BF16, 9, 552, None, True, 150, "none", False, True, True),
    "attention": lambda cuda: cases.check_attention(cuda, "cpu", F32, 1, 1, 70, 1, 2, 64, False, False, 0, False),
    "sample": lambda cuda: cases.check_sample(cuda, "cpu", 3000, 3.0, False, cases.ops.SampleSettings(False), batch=4),
    "residual_norm": lambda cuda: training_cases.check_residual_norm(
        CudaKernels(cuda), "cpu", F32, True, 2, 776, "both", True, 0.3, "layer", True
    ),
    "group_norm": lambda cuda: diffusion_cases.check_group_norm(
        CudaOps(CudaKernels(cuda)), "cpu", F32, 1, 37, 2, 10, [None] * 4, True, frozen=[0]
    ),
    "experts": lambda cuda: check_experts(cuda, "cpu", F32, 11, 7, 5, 3, 2, False),
    "quantized": lambda cuda: quantized_cases.check_experts(cuda, "cpu", F32, (4, 0, 0), 11, 7, 5, 3, 2),
}


def mutated(folder, file, old, new, occurrence=0):
    shutil.copytree(SOURCES.parent, folder / "src")
    path = folder / "src" / "cuda" / file
    parts = path.read_text().split(old)
    assert len(parts) > occurrence + 1, f"{file} no longer holds {old!r}"
    path.write_text(old.join(parts[: occurrence + 1]) + new + old.join(parts[occurrence + 1 :]))
    return path.parent


def run_check(name, builder):
    for order in ORDERS:
        CHECKS[name](CudaBackend(Executor(builder, Card(90, 1), order)))


def send_failure(name, sources, pipe):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        run_check(name, Builder(sources=sources))
    except AssertionError as error:
        pipe.send(str(error)[:1000] or "assert")  # pytest does not rewrite the asserts here
    else:
        pipe.send("passed")


def failure_of(name, sources):
    """A broken kernel may write anywhere, so each gets a process of its own, forked from one that has the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    results, pipe = context.Pipe(duplex=False)
    process = context.Process(target=send_failure, args=(name, sources, pipe))
    process.start()
    process.join(timeout=120)
    status = process.exitcode
    process.kill()
    assert status is not None, "the kernel hangs"
    assert status <= 0, "the check could not be run"
    return results.recv() if results.poll() else CRASH


BARRIERS = [
    ("input.cuh", 0, "gemv"),
    ("gemv.cu", 0, "gemv"),
    ("mma.cu", 0, "mma"),
    ("mma.cu", 1, "mma"),
    ("attention.cu", 0, "attention"),
    ("block.cuh", 0, "sample"),
    ("block.cuh", 1, "sample"),
    ("block.cuh", 0, "residual_norm"),
    ("block.cuh", 1, "residual_norm"),
    ("group_sum.cu", 0, "group_norm"),
    ("route.cu", 0, "experts"),
    ("experts_down.cu", 0, "experts"),
    ("quantized.cuh", 0, "quantized"),
    ("quantized_experts.cu", 0, "quantized"),
]


@pytest.mark.parametrize("name", CHECKS)
def test_the_checks_pass_on_the_shipped_source(builder, name):
    run_check(name, builder)


def test_every_barrier_is_listed():
    listed = {(file, occurrence) for file, occurrence, _ in BARRIERS}
    assert sum(path.read_text().count("__syncthreads();") for path in SOURCES.iterdir()) == len(listed)


@pytest.mark.parametrize(("file", "occurrence", "name"), BARRIERS)
def test_a_removed_barrier_fails(tmp_path, file, occurrence, name):
    sources = mutated(tmp_path, file, "__syncthreads();", "", occurrence)
    failure = failure_of(name, sources)
    writes_wildly = (file, occurrence, name) == ("block.cuh", 1, "sample")  # it marks a token past the vocabulary
    assert re.match("assert|tokens|divergent", failure) or (writes_wildly and failure == CRASH)


@pytest.mark.parametrize(
    ("file", "old", "new", "name", "message"),
    [
        ("attention.cu", "key >= end ?", "key >= end - 1 ?", "attention", "^assert"),
        ("gemv.cu", "  __syncthreads();", "  if (lane_index()) __syncthreads();", "gemv", "^divergent barrier"),
        (
            "gemv.cu",
            "= warp_sum(totals[i / SUMS][i % SUMS])",
            "= lane_index() ? warp_sum(totals[i / SUMS][i % SUMS]) : 0",
            "gemv",
            "^divergent warp",
        ),
    ],
)
def test_a_wrong_index_or_divergence_fails(tmp_path, file, old, new, name, message):
    assert re.match(message, failure_of(name, mutated(tmp_path, file, old, new)))


def test_a_wild_write_ends_only_the_kernels_own_process(tmp_path):
    sources = mutated(tmp_path, "sample.cu", "args.seen[row * args.vocab + token]", "args.seen[token + (1LL << 55)]")
    assert failure_of("sample", sources) == CRASH
    assert failure_of("sample", SOURCES) == "passed"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        # Loaded but never used, so only the sanitizer can tell.
        ("dots.cuh", "+ k, is_inside(k, width))", "+ k, is_inside(k - 1, width))", "heap-buffer-overflow"),
        slow("dots.cuh", "stream(weights[w] + k,", "stream(weights[w] + k + 1,", "misaligned address"),
        slow("gemv.cu", "() + STATISTICS_FLOATS;", "() + STATISTICS_FLOATS + 1;", "heap-buffer-overflow"),
    ],
)
def test_the_sanitizers_catch_an_index_off_by_one(tmp_path, file, old, new, message):
    sources = mutated(tmp_path, file, old, new)
    names = ("libasan.so", "libstdc++.so")
    libraries = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    script = f"from tests.cuda.test_executor import *; run_check('gemv', Builder(True, type(ROOT)({str(sources)!r})))"
    environment = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    "change", [{"grid": (1, 65536, 1)}, {"grid": (0, 1, 1)}, {"threads": 2048}, {"shared_bytes": (48 << 10) + 4}]
)
def test_cudas_limits_hold(executor, change):
    args = abi.AdvanceArgs(op=abi.OP_ADVANCE)
    (launch,) = plan(args, executor.card, None)
    with pytest.raises(KernelError, match="CUDA would refuse"):
        executor.launch(replace(launch, **change), args)


def test_a_graph_runs_nothing_while_capturing_and_freezes_pointers(cuda, executor):
    table, ids = torch.arange(6.0).view(3, 2), [torch.tensor([0])]
    out = cuda.embed(ids[0], table, None).fill_(-1)
    replay = executor.capture(lambda: out.copy_(cuda.embed(ids[0], table, None) * 2))
    assert out.tolist() == [[-1, -1]]
    ids[0].fill_(1)
    ids.insert(0, torch.tensor([2]))
    replay()
    assert out.tolist() == [[4, 6]]
