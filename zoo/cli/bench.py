"""`zoo bench`: the speed of generation, beside transformers and the memory's ceiling."""

import functools
import json
import os
import secrets
import statistics
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from zoo.checkpoint import load_model
from zoo.checkpoint.load import find_model
from zoo.cli.bench_disk import bench_disk
from zoo.cli.models import parse_device, require_generation
from zoo.cli.options import Bench
from zoo.errors import InputError
from zoo.inference.api import init_inference
from zoo.inject.report import report
from zoo.observe.speed import Speed, bytes_per_step, interleaved, median_speed, time_generate, time_reading
from zoo.ops import select_backend
from zoo.ops.cpu import CpuBackend, bandwidth
from zoo.ops.quantized import Quantized

FORMAT_VERSION = 1


def run(given: Bench) -> None:
    json_path = given.json_path and given.json_path.expanduser()
    if json_path:
        _check_writable(json_path)
    record = bench_disk(given.disk.expanduser(), given.rounds) if given.disk else _bench_model(given)
    if json_path:
        _write_whole(json_path, json.dumps({"version": FORMAT_VERSION} | record, indent=2) + "\n")


def _bench_model(given: Bench) -> dict[str, Any]:
    """Prints the figures, and returns them."""
    model, quantize, batch, rounds = str(given.model), given.quantize, given.batch, given.rounds
    prompt_tokens, new_tokens = given.prompt_tokens, given.new_tokens
    source: dict[str, Any] = {"revision": given.revision, "trust_remote_code": given.trust_remote_code}
    find_model(model, **source)  # refuses a diffusion model before it is loaded
    fused = init_inference(model, dtype=given.dtype, device=parse_device(given.device), quantize=quantize, **source)
    require_generation(fused, model)
    models = {"zoo": fused}
    if given.baseline:
        models["transformers"] = load_model(model, fused.dtype, **source).to(fused.device)
        if any(isinstance(weight, Quantized) for weight in models["transformers"].parameters()):
            print(f"{model} is stored quantized, which transformers cannot load. There is no baseline.\n")
            del models["transformers"]
    vocab = fused.get_input_embeddings().num_embeddings
    prompt = torch.randint(vocab, (batch, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(fused.device)

    runs: dict[str, Any] = {name: functools.partial(time_generate, m, prompt, new_tokens) for name, m in models.items()}
    runs["ceiling"] = _ceiling_meter(fused.device)
    results = interleaved(runs, rounds)
    ceiling, speeds = statistics.median(results["ceiling"]), {name: median_speed(results[name]) for name in models}
    figures = {name: _figures(speeds[name], bytes_per_step(models[name]), batch, ceiling) for name in models}

    print(found := report(fused), end="\n\n")
    setting = f"{fused.dtype}{f' with {quantize} weights' if quantize else ''} on {fused.device}, batch {batch}"
    print(f"{setting}, {prompt_tokens} + {new_tokens} tokens, median of {rounds}")
    _show(figures, ceiling)
    record: dict[str, Any] = {"model": model, "dtype": str(fused.dtype).removeprefix("torch.")}
    record |= {"quantize": quantize, "device": str(fused.device), "threads": torch.get_num_threads()}
    record |= {"batch": batch, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "rounds": rounds}
    return record | {"report": asdict(found), "ceiling_gb_per_second": ceiling / 1e9, "results": figures}


def _ceiling_meter(device: torch.device) -> Callable[[], float]:
    if isinstance(backend := select_backend(device), CpuBackend):
        return bandwidth.BandwidthMeter(backend, bandwidth.SIZE).measure
    return functools.partial(time_reading, torch.ones(bandwidth.SIZE // 4, dtype=torch.float32, device=device))


def _figures(speed: Speed, step_bytes: int, batch: int, ceiling: float) -> dict[str, float]:
    read = speed.tokens_per_second / batch * step_bytes
    return asdict(speed) | {"bytes_per_step": step_bytes, "gb_per_second": read / 1e9, "share": read / ceiling}


def _show(figures: dict[str, dict[str, float]], ceiling: float) -> None:
    table = Table("", *(Column(name, justify="right") for name in ("tokens/s", "first token", "weights read")))
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    for name, row in figures.items():
        first_token = f"{row['first_token_seconds'] * 1e3:.0f} ms"
        table.add_row(name, f"{row['tokens_per_second']:.1f}", first_token, f"{row['gb_per_second']:.1f} GB/s")
    Console().print(table)
    if "transformers" in figures:
        ratio = figures["zoo"]["tokens_per_second"] / figures["transformers"]["tokens_per_second"]
        print(f"zoo decodes {ratio:.1f} times as fast as transformers.")
    print(
        f"zoo reads weights at {figures['zoo']['share']:.0%} of the {ceiling / 1e9:.1f} GB/s measured on this device."
    )


def _check_writable(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():  # a rename would replace a device or a pipe
        raise InputError(f"--json needs the name of a file, and {path} is something else. Choose another.")
    _write_whole(path, "", keep=False)


def _write_whole(path: Path, text: str, keep: bool = True) -> None:
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".zoo-{secrets.token_hex(8)}.part")
    try:
        try:
            partial.write_text(text)
            if keep:
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"Could not write {path}: {error.strerror}. Pass --json a file in a writable folder."
        ) from error
