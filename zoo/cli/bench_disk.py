"""`zoo bench --disk`: which block size and queue depth suit a disk."""

import itertools
import json
import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from zoo.errors import InputError
from zoo.training.config import DiskSpec
from zoo.training.offload.files import choose_folder
from zoo.training.offload.speed import DiskMeter, Rates

BLOCK_SIZES = (128 << 10, 512 << 10, 1 << 20, 4 << 20, 8 << 20)
QUEUE_DEPTHS = (1, 4, 8, 32)
FILE_BYTES = 1 << 30
SECONDS = 0.2  # for each direction, setting and round
READ, WRITTEN = 24, 16  # bytes a parameter in a step of stage 3


def bench_disk(folder: Path, rounds: int) -> dict[str, Any]:
    """Prints the rates and the config to use, and returns both."""
    if not folder.is_dir():
        raise InputError(f"--disk needs a folder on the disk to time, and {folder} is none. Create it first.")
    meter = DiskMeter(choose_folder(str(folder)), FILE_BYTES)
    settings = list(itertools.product(BLOCK_SIZES, QUEUE_DEPTHS))
    taken = [[meter.measure(DiskSpec(None, *setting), SECONDS) for setting in settings] for _ in range(rounds)]
    rates = {
        setting: Rates(statistics.median(each.read for each in own), statistics.median(each.write for each in own))
        for setting, own in zip(settings, zip(*taken, strict=True), strict=True)
    }
    best = min(settings, key=lambda setting: rates[setting].seconds(READ, WRITTEN))
    offload = {"device": "nvme", "nvme_path": str(folder.resolve())}
    config = {
        "zero_optimization": {"stage": 3, "offload_optimizer": offload, "offload_param": offload},
        "aio": {"block_size": best[0], "queue_depth": best[1]},
    }

    print(f"GB/s read / written in {folder}, median of {rounds}")
    table = Table("block size", *(Column(f"depth {depth}", justify="right") for depth in QUEUE_DEPTHS))
    table.box, table.show_edge, table.pad_edge = box.SIMPLE_HEAD, False, False
    for size in BLOCK_SIZES:
        row = (rates[size, depth] for depth in QUEUE_DEPTHS)
        table.add_row(f"{size >> 10} KiB", *(f"{rate.read / 1e9:.2f} / {rate.write / 1e9:.2f}" for rate in row))
    Console().print(table)
    seconds = rates[best].seconds(READ * 1e9, WRITTEN * 1e9)
    print(f"With this config the disk needs about {seconds:.0f} s a step for each billion parameters:")
    print(json.dumps(config, indent=2))
    results = [
        {"block_size": size, "queue_depth": depth}
        | {"read_gb_per_second": rate.read / 1e9, "write_gb_per_second": rate.write / 1e9}
        for (size, depth), rate in rates.items()
    ]
    return {"disk": str(folder), "rounds": rounds, "results": results, "config": config}
