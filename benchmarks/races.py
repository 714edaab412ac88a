"""The parts of `peers.py`. Each times zoo and its peers in turn on one model, and names its targets."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import texts
import torch
from lineup import GGUF_TYPES, OPENVINO_FORMATS, Lineup
from llama_cpp_peer import tensor_bytes
from results import Comparison
from torch import Tensor

from zoo import compat
from zoo.observe.speed import Speed, bytes_per_step, time_generate
from zoo.ops import select_backend
from zoo.ops.cpu.bandwidth import BandwidthMeter
from zoo.ops.quantized import Quantized

PRECISIONS, QUANTIZED = ("bf16", "int8", "int4"), ("int8", "int4")
LLAMA_CPP = {"bf16": "llama.cpp 16-bit", "int8": "llama.cpp Q8_0", "int4": "llama.cpp Q4_0"}
OPENVINO = {precision: f"OpenVINO {weights}" for precision, weights in OPENVINO_FORMATS.items()}
LOOKUP_TOKENS = 10
HOPELESS = 0.85
Run = Callable[[], float]


def race(entries: dict[str, list[Run]], rounds: int) -> dict[str, list[float]]:
    """Each entry's rates in its fastest setting, after a round to warm up.

    A setting drops out if its better rate of the first two is far behind both of another's.
    """
    rates: dict[str, dict[Run, list[float]]] = {name: {run: [] for run in runs} for name, runs in entries.items()}
    for index in range(rounds + 1):
        for name, settings in rates.items():
            for run, found in settings.items():
                time.sleep(0.05)  # until the threads of the one before have stopped spinning
                found.append(run())
            if index == 1:
                bar = HOPELESS * max(map(min, settings.values()))
                rates[name] = {run: found for run, found in settings.items() if max(found) >= bar}
    return {name: max((x[1:] for x in settings.values()), key=statistics.median) for name, settings in rates.items()}


def random_prompts(rows: int, length: int) -> Tensor:
    return torch.randint(100, 10000, (rows, length))


def generate(contender: Any, rows: int, length: int, new_tokens: int) -> Speed:
    """On new prompts, so that nobody finds them in a cache."""
    prompts = random_prompts(rows, length)
    if isinstance(contender, torch.nn.Module):
        return time_generate(contender, prompts, new_tokens)
    return contender.time_generate(prompts.tolist(), new_tokens)


def decoding(contenders: dict[str, list[Any]], rows: int, length: int, new_tokens: int) -> dict[str, list[Run]]:
    def rate(contender: Any) -> float:
        return generate(contender, rows, length, new_tokens).tokens_per_second

    return {name: [partial(rate, contender) for contender in settings] for name, settings in contenders.items()}


def beside_llama_cpp(lineup: Lineup, precisions: tuple[str, ...], stack: ExitStack, **sizes: int) -> dict[str, list]:
    contenders = {}
    for precision in precisions:
        contenders[precision] = [lineup.zoo(precision)]
        contenders[LLAMA_CPP[precision]] = lineup.llama_cpp(precision, stack, **sizes)
    return contenders


def decode(lineup: Lineup, rounds: int) -> list[Comparison]:
    with ExitStack() as stack:
        rate = race(decoding(beside_llama_cpp(lineup, QUANTIZED, stack, length=256), 1, 32, 64), rounds)
    return [Comparison(f"Decode, {p}", rate[p], LLAMA_CPP[p], rate[LLAMA_CPP[p]], 1.3) for p in QUANTIZED]


def large(lineup: Lineup, rounds: int) -> list[Comparison]:
    meter, found = BandwidthMeter(select_backend(torch.device("cpu"))), []
    for p in PRECISIONS:
        with ExitStack() as stack:
            runs = decoding(beside_llama_cpp(lineup, (p,), stack, length=256), 1, 4, 8)
            rate = race({"ceiling": [lambda: meter.measure(16) / 1e9]} | runs, rounds)
        read = [tokens * bytes_per_step(lineup.zoo(p)) / 1e9 for tokens in rate[p]]
        found.append(Comparison(f"Decode, {p}", rate[p], LLAMA_CPP[p], rate[LLAMA_CPP[p]], 1.0))
        found.append(Comparison(f"Weights read, {p}", read, "read bandwidth", rate["ceiling"], 0.85, unit="GB/s"))
    return found


def prefill(lineup: Lineup, rounds: int) -> list[Comparison]:
    def prompt_rate(contender: Any) -> float:
        return 512 / generate(contender, 1, 512, 1).first_token_seconds

    runs = {}
    for p, peer in OPENVINO.items():
        runs |= {p: [partial(prompt_rate, lineup.zoo(p))], peer: [partial(prompt_rate, x) for x in lineup.openvino(p)]}
    rate = race(runs, rounds)
    return [Comparison(f"Prefill, {p}", rate[p], peer, rate[peer], 1.0) for p, peer in OPENVINO.items()]


def batch(lineup: Lineup, rounds: int) -> list[Comparison]:
    with ExitStack() as stack:
        contenders = beside_llama_cpp(lineup, PRECISIONS, stack, sequences=8, length=256)
        contenders |= {peer: lineup.openvino(p) for p, peer in OPENVINO.items()}
        rate = race(decoding(contenders, 8, 8, 12), rounds)

    def compare(case: str, precisions: tuple[str, ...]) -> Comparison:
        peers = [names[p] for names in (LLAMA_CPP, OPENVINO) for p in precisions if p in names]
        ours, peer = (max(names, key=lambda name: statistics.median(rate[name])) for names in (precisions, peers))
        return Comparison(f"Batch 8, {case.format(ours)}", rate[ours], peer, rate[peer], 1.2)

    return [*(compare(p, (p,)) for p in PRECISIONS), compare("best of each ({})", PRECISIONS)]


def long(lineup: Lineup, rounds: int) -> list[Comparison]:
    """All but the prompt's last token stay in each cache from round to round."""
    prompt, new_tokens = texts.passages(lineup.tokenizer).repeat(2, 1).view(1, 4096), 16
    prefix = prompt[:, :-1]

    def ours(model: Any, cache: Any) -> float:
        rate = time_generate(model, prompt, new_tokens, **{compat.CACHE: cache}).tokens_per_second
        cache.crop(-new_tokens)
        assert cache.get_seq_length() == prefix.shape[1]
        return rate

    def theirs(peer: Any) -> float:
        return peer.time_generate(prompt.tolist(), new_tokens, held=prefix.shape[1]).tokens_per_second

    with ExitStack() as stack:
        runs = {}
        for p in PRECISIONS:
            model, peers = lineup.zoo(p), lineup.llama_cpp(p, stack, length=4352)
            runs[p] = [partial(ours, model, model(prefix, use_cache=True, logits_to_keep=1)[compat.CACHE])]
            for peer in peers:  # its precisions share a file: the keys' values do not change the work
                peer.hold(prefix[0].tolist(), lineup.gguf("BF16").with_name(f"flash-{peer.flash_attention}.cache"))
            runs[LLAMA_CPP[p]] = [partial(theirs, peer) for peer in peers]
        rate = race(runs, rounds)
    return [Comparison(f"After 4,096 tokens, {p}", rate[p], LLAMA_CPP[p], rate[LLAMA_CPP[p]], 1.15) for p in PRECISIONS]


def lookup(lineup: Lineup, rounds: int) -> list[Comparison]:
    model, new_tokens, found = lineup.zoo("bf16"), 64, []
    settings = {"plain": {}, "lookup": {"prompt_lookup_num_tokens": LOOKUP_TOKENS}}

    def answer(prompt: Tensor, options: dict[str, int]) -> list[int]:
        greedy = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": new_tokens}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy, **options)[0].tolist()

    def speed(prompt: Tensor, options: dict[str, Any]) -> float:
        torch.manual_seed(0)
        return time_generate(model, prompt, new_tokens, **options).tokens_per_second

    for case, text, target in (("repeats", texts.quoting, 1.8), ("does not repeat", texts.unquoting, 0.95)):
        prompt = text(lineup.tokenizer)
        plain, speculated = (answer(prompt, options) for options in settings.values())
        for tokens in (plain, speculated):
            share = texts.repeated_share(tokens[:-new_tokens], tokens[-new_tokens:])
            assert share >= 0.9 if text is texts.quoting else share <= 0.2, f"{share:.0%} of the answer is a repeat"
        if at := next((i for i, (a, b) in enumerate(zip(plain, speculated, strict=True)) if a != b), None):
            logits = lineup.plain(torch.tensor([plain[:at]])).logits[0, -1]
            gap, rounding = (
                logits[plain[at]] - logits[speculated[at]],
                logits.abs().max() * torch.finfo(model.dtype).eps,
            )
            assert abs(gap) <= rounding, f"lookup changed token {at}, which was no near-tie"
        rate = race({name: [partial(speed, prompt, options)] for name, options in settings.items()}, rounds)
        found.append(Comparison(f"Lookup, {case}", rate["lookup"], "zoo without it", rate["plain"], target))
    # A greedy answer still repeats enough pairs of tokens to gain. This one shows what guessing in vain costs.
    sampling, prompt = {"do_sample": True, "temperature": 1.5, "top_k": 50}, texts.unquoting(lineup.tokenizer)
    rate = race({name: [partial(speed, prompt, sampling | options)] for name, options in settings.items()}, rounds)
    found.append(Comparison("Lookup, sampled", rate["lookup"], "zoo without it", rate["plain"], 0.95))
    return found


def quality(lineup: Lineup, rounds: int) -> list[Comparison]:
    """Nothing is timed, so there is one round."""
    passages, found = texts.passages(lineup.tokenizer)[:2], []
    expected = [lineup.plain(row[None]).logits[0] for row in passages]

    def divergence(logits_of: Callable[[list[int]], Tensor]) -> float:
        total = 0.0
        for row, exact_logits in zip(passages.tolist(), expected, strict=True):
            for pieces in zip(exact_logits.split(8), logits_of(row).split(8), strict=True):  # which stay in the cache
                exact, rough = (piece.float().log_softmax(1) for piece in pieces)
                total += float((exact.exp() * (exact - rough)).sum())
        return total / passages.numel()

    for p in QUANTIZED:
        model, (kind,) = lineup.zoo(p), GGUF_TYPES[p]
        ours = divergence(lambda row, model=model: model(torch.tensor([row])).logits[0])
        with ExitStack() as stack:
            theirs = min(divergence(peer.logits) for peer in lineup.llama_cpp(p, stack, length=512))
        size = sum(
            x.stored_bytes if isinstance(x, Quantized) else x.nbytes for x in (*model.parameters(), *model.buffers())
        )
        sizes = [size / 1e6], LLAMA_CPP[p], [tensor_bytes(lineup.gguf(kind)) / 1e6]
        found.append(Comparison(f"KL divergence, {p}", [ours], LLAMA_CPP[p], [theirs], 1.1, at_most=True, unit="nats"))
        found.append(Comparison(f"Size, {p}", *sizes, 1.05, at_most=True, unit="MB"))
    return found
