"""`Gpu`'s driver calls, through the real cuda-bindings into a fake libcuda."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from zoo import ops
from zoo.errors import ZooWarning
from zoo.ops.abi import abi
from zoo.ops.cuda import compiler
from zoo.ops.cuda.gpu import Gpu

SCRIPT = """
import sys, threading
from dataclasses import replace
from types import SimpleNamespace as Fake
import torch
from zoo.errors import KernelError
from zoo.ops.abi import abi
from zoo.ops.cuda import compiler
from zoo.ops.cuda.gpu import Gpu
from zoo.ops.cuda.plans import Kernel, Launch

torch.cuda.get_device_properties = lambda device: Fake(name="Fake", major=9, minor=0, multi_processor_count=132)
torch.cuda.current_stream = lambda device: Fake(cuda_stream=int(threading.current_thread().name))
gpu, launch = Gpu(torch.device("cuda", 1)), Launch(Kernel("advance", ()), (2, 3, 4), 64, 128)
args, threading.current_thread().name = abi.AdvanceArgs(abi.OP_ADVANCE, 1000, 7, 2000), "0"
gpu.launch(launch, args)
# As in a backward pass: a thread with a stream of its own, and no context.
thread = threading.Thread(target=gpu.launch, args=(launch, args), name=str(2**40))
thread.start(), thread.join()
try:
    gpu.launch(replace(launch, grid=(0, 1, 1)), abi.AdvanceArgs())
except KernelError as error:
    print(error, file=sys.stderr)
"""


def test_launches_reach_the_driver_as_they_were_made(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    compiler.cubin_for(compiler.Kernel("advance", ()), 90)  # or NVRTC would talk to the fake too
    source = Path(__file__).with_name("fake_driver.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert "cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE" in result.stderr, result.stderr
    launch = f"launch grid 2 3 4 block 64 1 1 shared 128 stream {{}} args {abi.OP_ADVANCE} 1000 7 2000"
    assert result.stdout.splitlines() == [
        *("retain 11", "load ELF", "function advance"),
        *(launch.format(0), "pop to 0", launch.format(2**40), "pop to 0", "pop to 0"),
    ]


def test_without_nvrtc_a_gpu_gets_the_reference(monkeypatch, request):
    request.addfinalizer(compiler.nvrtc_version.cache_clear)
    compiler.nvrtc_version.cache_clear()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.warns(ZooWarning, match="reference back end: NVRTC did not load"):
        assert ops.select_backend(torch.device("cuda", 0)).name == "reference"


def test_graphs_share_a_pool_until_a_capture_breaks(monkeypatch):
    """The bookkeeping around torch's capture, with torch.cuda mocked by its real signatures."""
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name)) for name in ("device", "graph", "stream")}
    for name in ("device", "graph"):
        fakes[name].return_value.__exit__.return_value = False
    fakes["stream"].return_value = contextlib.nullcontext()
    fakes |= {name: lambda *args: mock.Mock() for name in ("CUDAGraph", "Stream", "current_stream")}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    gpu = object.__new__(Gpu)
    vars(gpu).update(device="cpu", _anchor=None, _replaying=threading.Lock(), _replay_stream=None)

    collecting = []
    gpu.capture(lambda: collecting.append(gc.isenabled()))()
    with pytest.raises(ZeroDivisionError):
        gpu.capture(lambda: 1 / 0)
    gpu.capture(list)
    assert (collecting, gc.isenabled()) == ([False], True)

    captures = fakes["graph"].call_args_list
    first, second = captures[0].args[0].pool(), gpu._anchor.pool()
    assert [call.kwargs["pool"] for call in captures] == [None, first, first, None, second]
    assert [call.args[0].replay.call_count for call in captures] == [0, 1, 0, 0, 0]
