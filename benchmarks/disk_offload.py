"""Trains a random LLaMA of a billion parameters with its state on disk, and checks memory and speed.

    python benchmarks/disk_offload.py FOLDER

It needs 22 GB in FOLDER, which it frees again, and for the compute time 7 GB of memory in another process.
"""

import argparse
import gc
import json
import multiprocessing
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from results import Result
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import zoo
from zoo.training.config import DiskSpec
from zoo.training.offload.speed import DiskMeter, Rates

MOST_GB, MOST_RATIO = 4, 1.3
FEW = 1, 4


def write_model(folder: Path, layers: int, width: int) -> int:
    """One tensor to a file, so that it is never held whole. Returns the number of parameters."""
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    config = LlamaConfig(**shape, num_attention_heads=width // 64, num_key_value_heads=4, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    noise = (torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes)) * 0.02).bfloat16()
    for index, (name, shape) in enumerate(shapes.items()):
        values = noise[index:][: shape.numel()].view(shape) + (len(shape) == 1)
        save_file({name: values}, folder / f"{name}.safetensors", {"format": "pt"})
    files = {name: f"{name}.safetensors" for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return sum(shape.numel() for shape in shapes.values())


def counters(path: str) -> dict[str, int]:
    lines = (line.split() for line in Path(path).read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


def train(model: Path, config: dict, lengths: list[int], seconds: float) -> dict[int, dict]:
    """Repeats a step of each length for about `seconds`, after one that finds no moments to read."""
    engine = zoo.init_training(str(model), config, dtype="bfloat16", strict=True)
    ids = torch.randint(engine.config.vocab_size, (1, max(lengths)), generator=torch.Generator().manual_seed(0))
    stamps, cached, runs = [], [counters("/proc/meminfo")["Cached"]], {}
    engine.optimizer.register_step_pre_hook(lambda *_: stamps.append(time.perf_counter()))

    def step(tokens: int) -> tuple[float, float]:
        start, first = time.perf_counter(), len(stamps)
        assert not engine.train_step({"input_ids": ids[:, :tokens], "labels": ids[:, :tokens]}).skipped
        return time.perf_counter() - start, time.perf_counter() - stamps[first]

    def watch() -> None:
        while True:
            cached.append(counters("/proc/meminfo")["Cached"])
            time.sleep(0.2)

    step(min(lengths))
    threading.Thread(target=watch, daemon=True).start()
    for tokens in sorted(lengths):
        before, times = counters("/proc/self/io"), []
        while sum(whole for whole, _ in times) < seconds:
            times.append(step(tokens))
        steps, updates = zip(*times, strict=True)
        whole, update = statistics.median(steps), statistics.median(updates)
        moved = {name: (count - before[name]) / len(times) for name, count in counters("/proc/self/io").items()}
        memory = {"peak": counters("/proc/self/status")["VmHWM"] * 1024, "cached": (max(cached) - cached[0]) * 1024}
        runs[tokens] = {"steps": steps, "seconds": whole, "update": update} | moved | memory
    assert not zoo.report(engine).fallbacks
    return runs


def compute_seconds(work: Path, layers: int, width: int, lengths: list[int]) -> dict[int, float]:
    """From shallower models in memory, as the whole one is not meant to fit."""
    runs = []
    for count in FEW:
        write_model(folder := work / f"{count}-blocks", count, width)
        runs.append(train(folder, {}, lengths, 4))
        gc.collect()
    pairs = {tokens: [run[tokens]["seconds"] for run in runs] for tokens in lengths}
    return {tokens: a + (b - a) * (layers - FEW[0]) / (FEW[1] - FEW[0]) for tokens, (a, b) in pairs.items()}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 128, 1024], help="in a step")
    parser.add_argument("--seconds", type=float, default=25, help="for which to repeat a step of each length")
    parser.add_argument("--block-size", type=int, default=DiskSpec.block_size)
    parser.add_argument("--queue-depth", type=int, default=DiskSpec.queue_depth)
    options = parser.parse_args()
    work = Path(tempfile.mkdtemp(dir=options.folder))
    try:
        count = write_model(work, options.layers, options.width)
        print(f"{count / 1e9:.2f} B parameters, {16 * count / 1e9:.1f} GB of state", flush=True)
        compute = apart(compute_seconds, work, options.layers, options.width, options.tokens)
        aio = {"block_size": options.block_size, "queue_depth": options.queue_depth}
        offload = {"device": "nvme", "nvme_path": str(work)}
        config = {"zero_optimization": {"offload_optimizer": offload, "offload_param": offload}, "aio": aio}
        meter, spec = DiskMeter(work, min(2 << 30, 4 * count)), DiskSpec(None, **aio)
        before = meter.measure(spec, min(3.0, options.seconds))
        runs = apart(train, work, config, options.tokens, options.seconds)
        after = meter.measure(spec, min(3.0, options.seconds))
        rates = Rates((before.read + after.read) / 2, (before.write + after.write) / 2)
    finally:
        shutil.rmtree(work)
    print(f"the disk reads {rates.read / 1e9:.2f} GB/s and writes {rates.write / 1e9:.2f} GB/s")
    for tokens, run in runs.items():
        read, written = run["read_bytes"], run["write_bytes"]
        disk = rates.seconds(read, written)
        print(f"{tokens} tokens: a step takes {run['seconds']:.1f} s, of which the update is {run['update']:.1f}")
        print(f"  compute {compute[tokens]:.1f} s, scaled up from {FEW} blocks in memory; disk {disk:.1f} s")
        print(f"  read {read / 1e9:.2f} GB and wrote {written / 1e9:.2f} GB, by /proc/self/io")
        print(f"  the page cache grew by at most {run['cached'] / 1e9:.2f} GB")
        print(Result("peak memory, GB", [run["peak"] / 1e9], MOST_GB, at_most=True))
        ratios = [seconds / max(compute[tokens], disk) for seconds in run["steps"]]
        print(Result("step / the larger of compute and disk", ratios, MOST_RATIO, at_most=True))


if __name__ == "__main__":
    main()
