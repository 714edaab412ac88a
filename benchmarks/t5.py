"""Flan-T5-small on a CPU: zoo beside transformers, in the same dtype.

python benchmarks/t5.py [--rounds N] [--model NAME]
"""

import argparse
import copy
import functools

import torch
import transformers as hf
from results import Result, ratios

import zoo
from zoo.observe.speed import interleaved, time_generate

SOURCE_TOKENS, NEW_TOKENS, TARGET = 64, 48, 3.0


def race(name: str, dtype: torch.dtype, rounds: int) -> list[Result]:
    plain = hf.T5ForConditionalGeneration.from_pretrained(name, dtype=dtype)
    fused = zoo.init_inference(copy.deepcopy(plain), device="cpu", strict=True)
    source = torch.randint(2, plain.config.vocab_size, (1, SOURCE_TOKENS))
    models = {"zoo": fused, "transformers": plain}
    runs = interleaved({x: functools.partial(time_generate, models[x], source, NEW_TOKENS) for x in models}, rounds)
    assert not zoo.report(fused).fallbacks
    rates = {x: [run.tokens_per_second for run in found] for x, found in runs.items()}
    return [
        *(Result(f"{x}, first token, ms", [1000 * run.first_token_seconds for run in runs[x]]) for x in runs),
        *(Result(f"{x}, decode, tokens/s", rates[x]) for x in runs),
        Result("decode speed over transformers", ratios(rates["zoo"], rates["transformers"]), TARGET),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", default="google/flan-t5-small", help="a hub name or a folder")
    options = parser.parse_args()
    for dtype in (torch.float32, torch.bfloat16):
        title = f"{options.model}, {dtype}, batch 1, {SOURCE_TOKENS} tokens in and {NEW_TOKENS} out"
        print(title, *race(options.model, dtype, options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
