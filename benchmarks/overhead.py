"""What all monitors and timers cost together, with the real clients offline: `python -m benchmarks.overhead`."""

import argparse
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import zoo
from benchmarks.results import Result, ratios

TARGET_PERCENT = 2.0
SHAPE = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
ROWS, TOKENS, VOCAB = 4, 128, 2048
# A round. The engines take turns step by step, so a slow spell hits both. The monitors write when it ends, on the
# clock, and so more often than they would by themselves.
TURNS = ("on", "off", "off", "on") * 3


def offline(folder: Path) -> dict[str, str]:
    """The variables under which neither client reaches for any host. Set them before the clients are imported."""
    wandb = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "DISABLE_GIT": "true", "CONSOLE": "off"}
    wandb |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "X_DISABLE_VIEWER"), "true")
    wandb |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(folder))
    comet = {"START_ONLINE": "0", "OFFLINE_DIRECTORY": str(folder / "comet"), "LOGGING_CONSOLE": "error"}
    comet |= {"ERROR_TRACKING_ENABLE": "false", "CONFIG": str(folder / "comet.config"), "DISPLAY_SUMMARY_LEVEL": "0"}
    comet |= {f"AUTO_LOG_{name}": "false" for name in ("ENV_DETAILS", "CO2", "GIT_METADATA", "GIT_PATCH", "CODE")}
    return {f"WANDB_{name}": each for name, each in wandb.items()} | {f"COMET_{n}": each for n, each in comet.items()}


def measure(folder: Path, rounds: int) -> dict[str, list[float]]:
    """Seconds a step, with everything on and off."""
    files = {"enabled": True, "output_path": str(folder)}
    watched = {"tensorboard": files, "csv_monitor": files, "wall_clock_breakdown": True, "memory_breakdown": True}
    watched |= {"wandb": {"enabled": True}, "comet": {"enabled": True, "online": False}}
    watched |= {"comms_logger": {"enabled": True}, "steps_per_print": 1}
    log = logging.getLogger("zoo")
    log.addHandler(logging.FileHandler(folder / "log.txt"))
    log.setLevel(logging.INFO)

    def start(config: dict):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, **SHAPE))
        return zoo.init_training(model, config | {"zero_optimization": {"stage": "auto"}})

    engines, ids = (
        {"off": start({}), "on": start(watched)},
        torch.randint(VOCAB, (ROWS // dist.get_world_size(), TOKENS)),
    )
    times = {name: [] for name in engines}
    for _ in range(rounds + 1):
        spent = dict.fromkeys(engines, 0.0)
        for index, name in enumerate(TURNS, 1):
            begun = time.perf_counter()
            engines[name].train_step({"input_ids": ids, "labels": ids})
            if index == len(TURNS):
                engines[name].monitor.flush()
            spent[name] += time.perf_counter() - begun
        for name, seconds in spent.items():
            times[name].append(seconds / TURNS.count(name))
    engines["on"].monitor.close()
    assert not zoo.report(engines["on"]).fallbacks
    return {name: seconds[1:] for name, seconds in times.items()}  # the first round starts the clients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(offline(folder := Path(name)))
        times = zoo.launch(measure, options.ranks, folder, options.rounds)[0]
        if failures := [line for line in (folder / "log.txt").read_text().splitlines() if "The monitor" in line]:
            raise SystemExit("\n".join(failures))
    for name, seconds in times.items():
        print(Result(f"a step with all {name}, ms", [1e3 * each for each in seconds]))
    percents = [100 * (ratio - 1) for ratio in ratios(times["on"], times["off"])]
    print(Result("monitors and timers, % of a step", percents, TARGET_PERCENT, at_most=True))
    low, _, high = statistics.quantiles(percents)
    print(f"  half of the rounds lie between {low:.2f} and {high:.2f}")


if __name__ == "__main__":
    main()
