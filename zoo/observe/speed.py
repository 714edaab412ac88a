"""Times `generate`."""

import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
READ_ONCE = re.compile(r"(EncDecAttention|encoder_attn)\.[kv]")  # cross-attention's keys and values


@dataclass(frozen=True)
class Speed:
    first_token_seconds: float
    tokens_per_second: float  # after the first token, over the whole batch


class _Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []  # speculation may bring several at once

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def time_generate(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> Speed:
    """Greedy unless `options` say otherwise. No token ends the run early."""
    clock, options = _Clock(), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, **options}
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, streamer=clock, **options)
    _, first, *rest = clock.times  # the prompt is streamed too
    return Speed(first - start, sum(clock.counts[2:]) / (rest[-1] - first) if rest else 0.0)


def time_reading(data: Tensor, passes: int = 32) -> float:
    """The bytes a second at which torch sums `data`, on any device."""
    float(data.sum())  # waits for earlier work
    start = time.perf_counter()
    float(torch.stack([data.sum() for _ in range(passes)])[-1])
    return passes * data.nbytes / (time.perf_counter() - start)


def interleaved(runs: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Takes the runs in turn, after a warm-up round, so that a machine's slow spells hit all alike."""
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds + 1)][1:]
    return {name: [result[name] for result in results] for name in runs}


def median_speed(speeds: list[Speed]) -> Speed:
    first, rate = zip(*((speed.first_token_seconds, speed.tokens_per_second) for speed in speeds), strict=True)
    return Speed(statistics.median(first), statistics.median(rate))


def bytes_per_step(model: Any) -> int:
    """The weights that one sequence's decode step reads: of an embedding one row, and of experts the chosen ones."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    unread = {module.weight for module in decoder.modules() if isinstance(module, nn.Embedding)}
    unread |= {weight for name, weight in decoder.named_parameters() if READ_ONCE.search(name)}
    weights = (set(decoder.parameters()) - unread) | set(head.parameters())
    chosen = getattr(decoder.config, "num_experts_per_tok", None)
    sizes = {weight: getattr(weight, "stored_bytes", weight.nbytes) for weight in weights}
    return sum(size * chosen // len(x) if chosen and x.ndim == 3 else size for x, size in sizes.items())
