"""Decoding on 2 CPU ranks of one thread, beside zoo on 1 rank of two threads and beside DeepSpeed's AutoTP.

python benchmarks/tensor_parallel.py [MODEL] [--rounds N]
"""

import argparse
import functools
import os
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.distributed as dist
import trainers
from results import Result, ratios
from transformers import AutoModelForCausalLM, logging

import zoo
from zoo.observe.speed import interleaved, time_generate
from zoo.parallel import Ranks

PROMPT, NEW_TOKENS, THREADS = 32, 128, 2


def with_zoo(name: str) -> Any:
    return zoo.init_inference(name, dtype="bfloat16", tp_size=dist.get_world_size(), strict=True)


def with_autotp(name: str) -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return deepspeed.init_inference(
        model, tensor_parallel={"tp_size": dist.get_world_size()}, dtype=torch.bfloat16
    ).module


def start(load: Any, name: str) -> None:
    logging.disable_progress_bar()
    torch.set_num_threads(THREADS // dist.get_world_size())
    trainers.running["model"] = load(name)  # this file's own globals are copied anew for each call


def decode() -> float:
    model = trainers.running["model"]
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    return time_generate(model, prompt, NEW_TOKENS).tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    contenders = {"zoo, 2 ranks": (with_zoo, 2), "zoo, 1 rank": (with_zoo, 1), "AutoTP, 2 ranks": (with_autotp, 2)}
    with ExitStack() as stack:
        runs = {}
        for name, (load, size) in contenders.items():
            ranks = stack.enter_context(closing(Ranks(size)))
            ranks.run(start, load, options.model)
            runs[name] = functools.partial(lambda ranks: min(ranks.run(decode)), ranks)
        split, whole, peer = (rates := interleaved(runs, options.rounds)).values()
    results = [Result(f"{name}, tokens/s", found) for name, found in rates.items()]
    results += [
        Result("2 ranks over 1 rank", ratios(split, whole), 0.85),
        Result("over AutoTP", ratios(split, peer), 3),
    ]
    print(f"{options.model}, bfloat16 decode", *results, sep="\n")


if __name__ == "__main__":
    main()
