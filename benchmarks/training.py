"""Training on a CPU: zoo beside transformers in one process, and beside DeepSpeed and FSDP2 on two ranks.

python benchmarks/training.py [MODEL] [--only single|stage2|stage3|state] [--rounds N]
"""

import argparse
import functools
import statistics
from contextlib import ExitStack
from typing import Any

import trainers
from model_state import model_state
from results import Result, ratios

from zoo.observe.speed import interleaved
from zoo.ops.cpu.library import has_feature
from zoo.parallel import Ranks

ROWS = 4
STATE_RANKS = 4
# Bytes a parameter in the ZeRO paper, with float32 gradients: those that stay whole, and those that are sharded.
FORMULA = {0: (2 + 4 + 12, 0), 1: (2 + 4, 12), 2: (2, 4 + 12), 3: (0, 2 + 4 + 12)}


def race(options: Any, size: int, stage: int, peers: dict[str, tuple[Any, float | None, float | None]]) -> list[Result]:
    """`peers` have a trainer, the target for zoo's speed over theirs, and that for its memory over theirs."""
    with ExitStack() as stack:

        def step(ranks: Ranks) -> tuple[float, float, float]:
            seconds, losses, peaks = zip(*ranks.run(trainers.timed_step, ROWS, options.tokens), strict=True)
            return ROWS * options.tokens / max(seconds), statistics.mean(losses), max(peaks) / 1e9

        runs = {}
        for name, trainer in {"zoo": trainers.with_zoo, **{name: peer[0] for name, peer in peers.items()}}.items():
            ranks = Ranks(size)
            stack.callback(ranks.close)
            widened = options.widened and trainer not in (trainers.with_zoo, trainers.with_float32)
            ranks.run(trainers.start, trainer, options.model, stage, widened)
            runs[name] = functools.partial(step, ranks)
        steps = interleaved(runs, options.rounds)
    speed, loss, memory = ({name: [step[i] for step in found] for name, found in steps.items()} for i in range(3))
    results = [Result(f"{name}, tokens/s", speed[name]) for name in steps]
    results += [Result(f"{name}, peak GB a rank", memory[name][-1:]) for name in steps]
    results += [Result(f"{name}, last loss", loss[name][-1:]) for name in steps]
    for name, (_, faster, smaller) in peers.items():
        results.append(Result(f"speed over {name}", ratios(speed["zoo"], speed[name]), faster))
        results.append(Result(f"memory over {name}", ratios(memory["zoo"], memory[name])[-1:], smaller, at_most=True))
    return results


def states(options: Any) -> list[Result]:
    results, ranks = [], Ranks(STATE_RANKS)
    for stage, (whole, sharded) in FORMULA.items():
        peaks, (total, *_), (gathered, *_) = zip(*ranks.run(model_state, options.model, stage), strict=True)
        formula, blocks = total * (whole + sharded / STATE_RANKS), 2 * gathered * (stage == 3)
        results.append(Result(f"stage {stage}, peak MB", [max(peaks) / 1e6]))
        results.append(
            Result(
                f"stage {stage}, over the formula's {formula / 1e6:.0f} MB",
                [(max(peaks) - blocks) / formula],
                1.15,
                at_most=True,
            )
        )
    ranks.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=["single", "stage2", "stage3", "state"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=512, help="in each of the four rows")
    parser.add_argument("--as-is", action="store_true", help="never widen the peers' products")
    options = parser.parse_args()
    options.widened = not (options.as_is or has_feature("avx512_bf16") or has_feature("bf16"))
    if options.widened:
        print("This processor has no bfloat16, so the peers' products are widened to float32, which speeds them up.")

    single = {
        "transformers": (trainers.with_torch, 1.5, 0.6),
        "transformers in float32": (trainers.with_float32, None, None),
    }
    sharded = {"DeepSpeed": (trainers.with_deepspeed, 1.3, 1.0), "FSDP2": (trainers.with_torch, 1.3, 1.0)}
    parts = {
        "single": ("1 process", lambda: race(options, 1, 0, single)),
        "stage2": ("2 ranks, stage 2", lambda: race(options, 2, 2, sharded)),
        "stage3": ("2 ranks, stage 3", lambda: race(options, 2, 3, sharded)),
        "state": (f"Model state on {STATE_RANKS} ranks, accumulation 2", lambda: states(options)),
    }
    for key, (title, measure) in parts.items():
        if options.only in (None, key):
            print(title, *measure(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
