import copy
import functools
import statistics
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from zoo.checkpoint import load_model
from zoo.checkpoint.load import find_model
from zoo.cli.options import Device, Dtype, Model, Revision, TrustRemoteCode, require_generation
from zoo.inference.api import init_inference, parse_dtype
from zoo.inject.report import report
from zoo.observe.speed import bytes_per_step, interleaved, median_speed, time_generate
from zoo.ops import select_backend
from zoo.ops.cpu import CpuBackend
from zoo.ops.cpu.bandwidth import BandwidthMeter


def bench(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 32,
    new_tokens: Annotated[int, typer.Option(min=2)] = 128,
    batch: Annotated[int, typer.Option(min=1)] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds, after one to warm up.")] = 3,
    baseline: Annotated[bool, typer.Option(help="Also time plain transformers, on a second copy.")] = True,
    dtype: Dtype = None,
    device: Device = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Print the report, and time greedy generation beside plain transformers."""
    find_model(model, revision, trust_remote_code)  # refuses a diffusion model before it is loaded
    fused = load_model(model, parse_dtype(dtype), revision, trust_remote_code)
    require_generation(fused, model)
    plain = copy.deepcopy(fused) if baseline else None
    init_inference(fused, device=device)
    models = {"zoo": fused} if plain is None else {"zoo": fused, "transformers": plain.to(fused.device)}
    vocab = fused.get_input_embeddings().num_embeddings
    prompt = torch.randint(vocab, (batch, prompt_tokens), generator=torch.Generator().manual_seed(0)).to(fused.device)

    runs: dict[str, Any] = {name: functools.partial(time_generate, m, prompt, new_tokens) for name, m in models.items()}
    if isinstance(backend := select_backend(fused.device), CpuBackend):
        runs["bandwidth"] = BandwidthMeter(backend).measure
    results = interleaved(runs, rounds)
    speeds = {name: median_speed(results[name]) for name in models}
    read = {name: speed.tokens_per_second / batch * bytes_per_step(fused) for name, speed in speeds.items()}

    table = Table("", *(Column(name, justify="right") for name in ("tokens/s", "first token", "weights read")))
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    for name, speed in speeds.items():
        first_token = f"{speed.first_token_seconds * 1e3:.0f} ms"
        table.add_row(name, f"{speed.tokens_per_second:.1f}", first_token, f"{read[name] / 1e9:.1f} GB/s")
    print(report(fused), end="\n\n")
    print(f"{fused.dtype} on {fused.device}, batch {batch}, {prompt_tokens} + {new_tokens} tokens, median of {rounds}")
    Console().print(table)
    if baseline:
        print(f"zoo decodes {read['zoo'] / read['transformers']:.1f} times as fast as transformers.")
    if "bandwidth" in results:
        ceiling = statistics.median(results["bandwidth"])
        print(f"That is {read['zoo'] / ceiling:.0%} of the {ceiling / 1e9:.1f} GB/s that this machine can read.")
