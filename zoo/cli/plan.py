"""`zoo plan`: prints what `zoo.planning` finds, as a table or as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from zoo.cli.options import Plan
from zoo.errors import InputError, OutOfMemoryError
from zoo.inference.api import parse_dtype
from zoo.planning.advice import advice, assumptions
from zoo.planning.job import CPU, GB, GPU, Job
from zoo.planning.search import Estimate, Search, count_dimensions
from zoo.planning.shapes import Shapes, read_model

FORMAT_VERSION = 1
ROWS = 10
USUAL_TOKENS, USUAL_SEQUENCES = 2048, 4


def run(given: Plan) -> None:
    per_host = min(given.devices_per_host, given.devices)
    host_memory = 2 * given.memory * per_host if given.host_memory is None else given.host_memory
    for name, size in (("--memory", given.memory), ("--host-memory", host_memory)):
        if not 0 < size * GB < math.inf:
            raise InputError(f"{name} is {size:g}. Pass a number of GB above 0, such as 80.")
    hardware = CPU if given.device == "cpu" else GPU
    compute_type = parse_dtype(given.dtype) or (torch.float32 if hardware is CPU else torch.bfloat16)
    shapes = Shapes(read_model(given.model, given.revision, given.trust_remote_code))
    if given.tokens and (limit := shapes.position_limit) and given.tokens > limit:
        raise InputError(f"--tokens is {given.tokens}, but {given.model} has {limit} positions. Use at most that.")
    tokens = given.tokens or min(USUAL_TOKENS, getattr(shapes.model.config, "max_position_embeddings", USUAL_TOKENS))
    batch = given.batch or USUAL_SEQUENCES * given.devices * (given.micro_batch_size or 1)
    job = Job(hardware, given.devices, given.devices_per_host, tokens, batch, compute_type)

    pins: dict[str, Any] = {"tp": given.tp_size, "sp": given.sp_size, "pp": given.pp_size, "ep": given.ep_size}
    pins |= {"stage": given.zero_stage, "shard_size": given.shard_size, "micro_batch": given.micro_batch_size}
    pins |= {"checkpointing": given.activation_checkpointing, "offload": given.offload}
    pins = {name: value for name, value in pins.items() if value is not None}
    search = Search(shapes, job, given.memory * GB, host_memory * GB, pins)
    found = search.run()
    if given.as_json:
        print(json.dumps(_record(given.model, search, found), indent=2))
    else:
        _show(search, found)
    if not search.fits(found[0]):
        raise OutOfMemoryError(" ".join(advice(search, found[0])))


def _record(model: str, search: Search, found: list[Estimate]) -> dict[str, Any]:
    job, fits = search.job, search.fits(found[0])
    layouts = [
        {
            "config": each.choice.config(job),
            "fits": search.fits(each),
            "memory_bytes": _rounded(asdict(each.memory) | {"total": each.memory.total}),
            "offloaded_bytes": round(each.offloaded),
            "sent_bytes": _rounded(each.sent),
            "relative_time": each.seconds / found[0].seconds,
        }
        for each in found
    ]
    record = {"version": FORMAT_VERSION, "estimate": True, "model": model, "parameters": search.shapes.parameters}
    record |= {"device": job.hardware.name, "devices": job.devices, "devices_per_host": job.per_host}
    record |= {"memory_bytes": round(search.memory), "tokens": job.tokens, "batch": job.batch, "dtype": _type(job)}
    record |= {"config": layouts[0]["config"] if fits else None, "layouts": layouts}
    return record | {"advice": advice(search, found[0]), "assumptions": assumptions(search)}


def _show(search: Search, found: list[Estimate]) -> None:
    job, best, shapes = search.job, found[0], search.shapes
    console = Console(markup=False, highlight=False)
    count = f"{shapes.parameters / 1e9:,.1f}B" if shapes.parameters >= 1e9 else f"{shapes.parameters / 1e6:,.1f}M"
    console.print(
        f"An estimate for {type(shapes.model).__name__} ({count}) on {job.devices:,} x {search.memory / GB:g} GB "
        f"{job.hardware.name.upper()}, {min(job.per_host, job.devices)} a host.\n"
        f"A step takes {job.batch:,} sequences of {job.tokens:,} tokens, in {_type(job)}.\n"
    )
    table = Table("layout", *(Column(name, justify="right", no_wrap=True) for name in ("GB", "GB sent", "time")))
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    for each in _chosen_rows(found):
        time = f"{each.seconds / best.seconds:.2f}" if search.fits(each) else "too big"
        table.add_row(str(each.choice), _gb(each.memory.total), _gb(sum(each.sent.values())), time)
    console.print(table)
    console.print("GB are a rank's: its peak, and what it sends in a step. Time is relative.\n")
    console.print(f"{'Recommended' if search.fits(best) else 'Smallest'}: {best.choice}")
    for title, sizes in (("Memory", asdict(best.memory)), ("Sent", best.sent)):
        console.print(f"{title}, GB: {', '.join(f'{k} {_gb(size)}' for k, size in sizes.items() if size) or 'nothing'}")
    console.print("", "Assumptions:", *(f"- {line}" for line in assumptions(search)), sep="\n")
    if search.fits(best):
        console.print("", *advice(search, best), "The config, for zoo.init_training or zoo train --config:", sep="\n")
        print(json.dumps(best.choice.config(job), indent=2))


def _chosen_rows(found: list[Estimate]) -> list[Estimate]:
    """The best, and then ZeRO and each dimension alone before the other combinations."""
    simple_first = sorted(found[3:], key=lambda each: count_dimensions(each.choice.sizes) > 1)
    chosen = [*found[:3], *simple_first][:ROWS]
    return [each for each in found if each in chosen]


def _rounded(sizes: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in sizes.items()}


def _gb(size: float) -> str:
    return f"{size / GB:,.{0 if size >= 100 * GB else 1 if size >= 10 * GB else 2}f}"


def _type(job: Job) -> str:
    return str(job.dtype).removeprefix("torch.")
