"""bf16 training with fp32 masters on a GPU, beside transformers with and without Liger-Kernel. Needs no network."""

import argparse
import gc
import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from gpu import SHAPES, seconds
from results import Result, ratios
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

import zoo
from zoo.observe.speed import interleaved

LR, WARM_UP_STEPS = 1e-5, 2
Step = Callable[[dict], float]  # a batch to its loss


@dataclass
class Turn:
    first_loss: float
    tokens_per_second: float
    peak_gb: float


@contextmanager
def with_zoo(model: torch.nn.Module) -> Iterator[Step]:
    engine = zoo.init_training(model, dtype=torch.bfloat16, lr=LR, gradient_clipping=1.0)
    yield lambda batch: engine.train_step(batch).loss
    report = zoo.report(engine)
    assert (report.backend, report.skipped, report.fallbacks) == ("cuda", {}, {}), report


@contextmanager
def with_transformers(model: torch.nn.Module) -> Iterator[Step]:
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)

    def step(batch: dict) -> float:
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    yield step


@contextmanager
def with_liger(model: torch.nn.Module) -> Iterator[Step]:
    """Even for one instance Liger rebinds globals, RoPE among them. They are put back after its turn."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model)
        with with_transformers(model) as step:
            yield step


def take_turn(trainer: Callable, shape: dict, batch: dict, steps: int) -> Turn:
    """Each turn has a new model, alone on the card, so that the peak is its own."""
    device = batch["input_ids"].device
    gc.collect()
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, use_cache=False), dtype=torch.float32).train()
    with trainer(model) as step:
        losses = [step(batch) for _ in range(WARM_UP_STEPS)]
        if on_gpu := device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        rate = steps * batch["input_ids"].numel() / seconds(device, lambda: [step(batch) for _ in range(steps)])
    return Turn(losses[0], rate, torch.cuda.max_memory_allocated(device) / 1e9 if on_gpu else math.nan)


def measure(shape: dict, device: torch.device, rounds: int, steps: int, sequences: int, tokens: int) -> list[Result]:
    ids = torch.randint(shape["vocab_size"], (sequences, tokens), device=device)
    batch, trainers = {"input_ids": ids, "labels": ids}, {"zoo": with_zoo, "transformers": with_transformers}
    if importlib.util.find_spec("liger_kernel"):
        trainers["Liger"] = with_liger
    else:
        print("Liger-Kernel is not installed, so the target is not measured. Install it with: pip install liger-kernel")
    turns = interleaved({name: partial(take_turn, one, shape, batch, steps) for name, one in trainers.items()}, rounds)
    losses = {name: own[0].first_loss for name, own in turns.items()}
    assert all(math.isclose(loss, losses["transformers"], rel_tol=0.01) for loss in losses.values()), losses
    rate = {name: [turn.tokens_per_second for turn in own] for name, own in turns.items()}
    targets = {"transformers": None, "Liger": 1.1}
    return [
        *(Result(f"{name}, tokens/s", rate[name]) for name in turns),
        *(Result(f"{name}, peak GB", [turn.peak_gb for turn in own]) for name, own in turns.items()),
        *(Result(f"zoo / {peer}", ratios(rate["zoo"], rate[peer]), targets[peer]) for peer in targets if peer in rate),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--rounds": 3, "--steps": 5, "--sequences": 4, "--tokens": 2048}.items():
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    device, name = torch.device("cuda", 0), "Llama-3.2-1B"
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, medians of {arguments.rounds} rounds")
    print(f"{name}, {arguments.sequences} x {arguments.tokens} tokens a step", flush=True)
    print(*measure(SHAPES[name][0], device, **vars(arguments)), sep="\n")


if __name__ == "__main__":
    main()
