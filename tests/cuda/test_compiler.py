"""The kernels as NVRTC compiles them for real cards, and the cache of the results."""

import functools
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from tests.cuda.quantized_cases import unwritten
from tests.marks import slow
from zoo import ops
from zoo.errors import KernelError
from zoo.ops import training
from zoo.ops.cuda import CudaBackend, compiler
from zoo.ops.cuda.plans import Card, Kernel
from zoo.ops.diffusion import GroupNorm
from zoo.ops.diffusion.cuda import CudaOps
from zoo.ops.training.cuda import CudaKernels

CARDS = [Card(80, 108), Card(89, 128), Card(90, 132), Card(100, 148)]
# hidden size, MLP width, heads, KV heads, vocabulary
SHAPES = {
    "gpt2": (768, 3072, 12, 12, 50257),
    "llama-1b": (2048, 8192, 32, 8, 128256),
    "llama-8b": (4096, 14336, 32, 8, 128256),
    "llama-70b": (8192, 28672, 64, 8, 128256),
}
TRAINING = {"residual_norm", "residual_norm_grad", "rope", "activate_rows", "cross_entropy", "squares", "adam"}
DIFFUSION = {"group_sum", "group_merge", "group_apply", "bias_residual", "fingerprint"}
QUANTIZED = {"quantized_projection", "quantized_experts", "experts_sum", "widen"}
ADVANCE = Kernel("advance", ())


def kernels_of(card, dtype, shapes=SHAPES, batches=(1, 8, 16, 32)):
    """What a decode step and a training step launch. Nothing runs, so the weights are never given any memory."""
    found = set()
    gpu = SimpleNamespace(name="", card=card, device=torch.device("cpu"), launch=lambda one, _: found.add(one.kernel))
    backend = CudaBackend(gpu)
    backend._library_products = lambda x, norm, linears: dict.fromkeys(linears, x) if len(x) > 16 else {}

    def linear(features, width):
        return ops.Linear(torch.empty(features, width, dtype=dtype))

    for name in shapes:
        hidden, inner, heads, kv_heads, vocab = SHAPES[name]
        dim, norm = hidden // heads, ops.Norm("rms", 0, torch.empty(hidden, dtype=dtype))
        norm = ops.Norm("layer", 0, norm.weight, norm.weight) if name == "gpt2" else norm
        qkv = ops.QKV(*(ops.Heads(linear(n * dim, hidden), n, 0, dim) for n in (heads, kv_heads, kv_heads)))
        for batch in batches:
            cache = ops.CacheView(ops.CacheLayout(1, kv_heads, dim, dtype, torch.device("cpu")), batch, 1)
            ids, head, up = torch.zeros(batch, dtype=torch.int64), linear(vocab, hidden), linear(inner, hidden)
            with ops.using(backend):
                x, rope = ops.embed(ids, head.weight), ops.rope_table(ids, torch.empty(dim // 2), 1)
                attended = ops.attention(ops.qkv(x, qkv, cache, 0, norm=norm, rope=rope), ops.Scoring(1), cache, 0)
                x = ops.linear(attended, linear(hidden, hidden), residual=x)
                y = ops.linear(x, up, norm=norm, gate=None if name == "gpt2" else up, dtype=dtype)
                x = ops.linear(y, linear(hidden, inner), residual=x)
                ops.norm(x, norm, dtype)
                ops.sample(ops.linear(x, head, norm=norm), ops.SampleState(ids, vocab))
                ops.advance(ids, cache)
    with ops.using(backend):  # what the other architectures add, on the last shape
        query, head_norm = torch.empty(batch, hidden, dtype=dtype), ops.Norm("rms", 0, torch.empty(hidden, dtype=dtype))
        key_norm = ops.Norm("rms", 0, head_norm.weight[: kv_heads * dim])
        ops.rotate(query, cache, 0, rope, norms=ops.HeadNorms(head_norm, key_norm, (1, 1)))
        learned = ops.LearnedBias(torch.empty(1, heads, dtype=dtype), torch.zeros(1, dtype=torch.int32))
        for scoring in (ops.Scoring(1, cap=1), ops.Scoring(1, learned=learned)):
            ops.attention(query, scoring, cache, 0)
        ops.linear(x[:1], up, norm=ops.Norm("rms_plus_one", 0, norm.weight), gate=up, dtype=dtype)
        weights = torch.empty(2, 16, hidden, dtype=dtype), torch.empty(2, hidden, 8, dtype=dtype)
        ops.experts(x[:1], torch.empty(1, 2), ops.Experts(*weights, "silu", 2, True))
        coded = [unwritten(weight.shape, 4, dtype) for weight in (up.weight, *weights)]
        ops.linear(ops.embed(ids[:1], coded[0]), ops.Linear(coded[0]), norm=norm)
        ops.experts(x[:1], torch.empty(1, 2), ops.Experts(*coded[1:], "silu", 2, True))
    train(CudaKernels(backend), dtype, 2048, 128256, "silu")
    diffuse(gpu, dtype, (1, 2, 320))
    return sorted(found, key=repr)


def train(kernels, dtype, width, vocab, activation, weight_dtype=torch.float32):
    x, weight = torch.empty(1, width, dtype=dtype, requires_grad=True), torch.empty(width, dtype=weight_dtype)
    branch = training.Branch(x, weight)
    _, normed = kernels.residual_norm(None, branch, training.NO_DROPOUT, ops.Norm("rms", 0, weight), dtype)
    normed.sum().backward()
    kernels.activate(branch, branch if activation == "silu" else None, activation)
    kernels.rope(torch.empty(1, 1, 64, dtype=dtype), torch.empty(1, 64))
    kernels.cross_entropy(torch.empty(1, vocab, dtype=dtype), torch.zeros(1, dtype=torch.int64), None)
    kernels.squares([master := weight.float()])
    kernels.adam([training.AdamTensor(*[master] * 4, 1)], training.AdamStep(1, (0, 0), 0, 0, True, 1))


def diffuse(gpu, dtype, shape):
    gpu.follow = lambda earlier: None
    diffusion, x = CudaOps(CudaKernels(CudaBackend(gpu))), torch.empty(shape, dtype=dtype, requires_grad=True)
    branch = training.Branch(x, torch.empty(shape[-1], dtype=dtype))
    diffusion.group_norm(branch, GroupNorm(32 if shape[-1] % 32 == 0 else 1, 0)).backward(x)
    diffusion.bias_residual(branch, x)
    diffusion.fingerprint([x])


def disassemble(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    tool = next(file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm").locate()
    return subprocess.check_output([tool, "-c", folder / "kernel.cubin"], text=True)


def check_unpacking(kernel, code):
    """A round's codes are all asked for, in wide loads, before the first is unpacked. None is converted."""
    macros = dict(macro.removeprefix("ZOO_").split("=") for macro in kernel.macros)
    loads = list(re.finditer(r"LDG\S*\.NA\S*", code))
    assert len(loads) == int(macros["UNROLLED"]) * {"4": 1, "6": 3, "8": 2}[macros["BITS"]], kernel
    assert all(".128" in load[0] for load in loads), kernel
    assert not re.search(r"\b(PRMT|HMMA)\b", code[loads[0].start() : loads[-1].start()]), kernel
    assert ("HMMA.16816" in code) == (macros["TENSOR_CORES"] == "1"), kernel
    assert "I2F" not in code[loads[0].start() : code.index("STS", loads[-1].start())], kernel


def check_compiled(kernels, arch, folder, wide_training=False, wide_quantized=False):
    """Disassembling is slow, so the training and quantized kernels' accesses are looked at only if asked."""
    with ThreadPoolExecutor(2) as pool:
        compiled = list(pool.map(lambda kernel: compiler.compile_kernel(kernel, arch, "--ptxas-options=-v"), kernels))
    for kernel, (cubin, log) in zip(kernels, compiled, strict=True):
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, (kernel, log)
        assert "warning" not in log, log
        if kernel.name in ("gemv", "mma", "attention"):
            code = disassemble(cubin, folder)
            # Only weights, keys and values are loaded past L1 (.NA). The loop holds several at once.
            streamed = re.findall(r"LDG\S*\.NA\S*", code)
            unrolled = dict(macro.split("=") for macro in kernel.macros).get("ZOO_UNROLLED", 4)
            assert len(streamed) >= 2 * int(unrolled) and all(".128" in load for load in streamed), (kernel, streamed)
            assert ("HMMA.16816" in code) == (kernel.name == "mma"), kernel
            assert not re.search(r"\b(LDL|STL)\b", code), kernel
        elif kernel.name in QUANTIZED:
            assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}, (kernel, log)
            if wide_quantized and kernel.name.startswith("quantized"):
                check_unpacking(kernel, disassemble(cubin, folder))
        elif kernel.name in TRAINING | DIFFUSION:
            assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}, (kernel, log)
            if wide_training and "ZOO_N=1" not in kernel.macros and kernel.name != "group_merge":
                code = disassemble(cubin, folder)
                wide = set(re.findall(r"\b(LD|ST)G?\.E(?:\.NA)?\.128", code))
                assert wide == ({"LD"} if kernel.name in ("squares", "group_sum", "fingerprint") else {"LD", "ST"}), (
                    kernel
                )
                assert not re.search(r"\b(ATOM|RED)[GS]?\b", code), kernel


@pytest.mark.parametrize(
    ("card", "shapes"), [(CARDS[2], ["llama-8b"]), *(slow(card, list(SHAPES)) for card in CARDS)], ids=str
)
def test_every_kernel_compiles_without_spills_and_with_wide_loads(card, shapes, tmp_path):
    kernels = kernels_of(card, torch.bfloat16, shapes)
    assert {kernel.name for kernel in kernels} == {path.stem for path in compiler.source_folder().glob("*.cu")}
    check_compiled(kernels, card.arch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_other_dtypes_compile(dtype, tmp_path):
    check_compiled(kernels_of(CARDS[2], dtype, ["llama-8b"], (1, 16)), 90, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("card", [CARDS[0], *CARDS[2:]])
def test_training_at_other_widths(card, tmp_path):
    found = set()
    gpu = SimpleNamespace(name="", card=card, device=torch.device("cpu"), launch=lambda one, _: found.add(one.kernel))
    for width, activation in ((768, "gelu_tanh"), (16384, "gelu"), (16383, "silu")):
        train(CudaKernels(CudaBackend(gpu)), torch.bfloat16, width, 101, activation, torch.bfloat16)
    check_compiled(sorted(found, key=repr), card.arch, tmp_path, wide_training=True)


@pytest.mark.slow
@pytest.mark.parametrize("card", [CARDS[0], CARDS[2], CARDS[3]], ids=lambda card: f"sm_{card.arch}")
def test_diffusion_has_wide_accesses_and_no_atomics(card, tmp_path):
    found = set()
    gpu = SimpleNamespace(name="", card=card, device=torch.device("cpu"), launch=lambda one, _: found.add(one.kernel))
    for width in (320, 35):
        diffuse(gpu, torch.float16, (1, 2, width))
    train(CudaKernels(CudaBackend(gpu)), torch.float16, 1280, 101, "gelu", torch.float16)
    check_compiled(sorted(found, key=repr), card.arch, tmp_path, wide_training=True)


@pytest.mark.parametrize("shape", [(1, 4096, 320), (1, 1024, 640), (1, 256, 1280), (1, 4096, 512), (1, 2**18, 128)])
def test_group_norm_fills_an_h100_at_batch_one(shape):
    launches = []
    gpu = SimpleNamespace(
        name="", card=CARDS[2], device=torch.device("cpu"), launch=lambda one, _: launches.append(one)
    )
    diffuse(gpu, torch.float16, shape)
    assert min(one.grid[0] for one in launches if one.kernel.name in ("group_sum", "group_apply")) >= 132


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("card", [Card(75, 40), *CARDS, Card(120, 170)], ids=lambda card: f"sm_{card.arch}")
def test_every_dtype_on_every_card(card, dtype, tmp_path):
    check_compiled(kernels_of(card, dtype), card.arch, tmp_path)


@pytest.mark.parametrize("name", SHAPES)
def test_projections_fill_an_h100_at_batch_one(name):
    hidden, inner, *_ = SHAPES[name]
    grids = []
    gpu = SimpleNamespace(name="", card=CARDS[2], launch=lambda launch, args: grids.append(launch.grid[0]))
    with ops.using(CudaBackend(gpu)):
        for features, width in ((hidden, hidden), (hidden, inner), (inner, hidden)):
            weight = torch.empty(features, width, dtype=torch.bfloat16)
            ops.linear(weight[:1], ops.Linear(weight))
    assert min(grids) >= 132


def test_a_compile_error_names_the_kernel_and_the_cause():
    with pytest.raises(KernelError, match=r"(?s)embed\.cu for sm_90.*Nonsense"):
        compiler.compile_kernel(Kernel("embed", ("ZOO_T=Nonsense", "ZOO_N=1")), 90)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@functools.cache
def good_cubin():
    return compiler.compile_kernel(ADVANCE, 90)[0]


def test_a_kernel_is_compiled_once_for_each_card_and_source(cache, monkeypatch):
    assert compiler.cubin_for(ADVANCE, 90) == good_cubin()
    assert compiler.cubin_for(ADVANCE, 80) != good_cubin()
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: (b"anew", ""))
    assert compiler.cubin_for(ADVANCE, 90) == good_cubin()
    monkeypatch.setattr(compiler, "source_digest", lambda folder: "edited")
    assert compiler.cubin_for(ADVANCE, 90) == b"anew"


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_file_is_replaced(cache, damage):
    compiler.cubin_for(ADVANCE, 90)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert compiler.cubin_for(ADVANCE, 90) == good_cubin()
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written(cache, monkeypatch):
    def read_only(*args, **kwargs):  # permission bits would not stop root
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", read_only)
        assert compiler.cubin_for(ADVANCE, 90) == good_cubin()
    assert not list(cache.iterdir())
    cache.rmdir()
    cache.write_text("a file is in the way")
    assert compiler.cubin_for(ADVANCE, 90) == good_cubin()


COMPILE = """
import os, signal, sys
from zoo.ops.cuda import compiler
if sys.argv[1] == "die":  # at the worst moment: the file is written but not yet in place
    os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
print("ready", flush=True)
sys.stdin.read()
print(compiler.cubin_for(compiler.Kernel("advance", ()), 90).hex())
"""


def compile_in_processes(*fates):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", COMPILE, fate], **pipes) for fate in fates]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * len(fates)
    for process in processes:
        process.stdin.close()
    return [(process.stdout.read().strip(), process.wait()) for process in processes]


@pytest.mark.slow
def test_a_killed_process_and_two_at_once(cache):
    assert compile_in_processes("die") == [("", -signal.SIGKILL)]
    assert [path.suffix for path in cache.iterdir()] == [".part"]
    assert compile_in_processes("live", "live") == [(good_cubin().hex(), 0)] * 2
    assert sorted(path.suffix for path in cache.iterdir()) == ["", ".part"]
