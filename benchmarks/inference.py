"""zoo beside llama.cpp and transformers on a CPU, against zoo's targets. Run it with nothing else running."""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers
from llama_cpp_peer import LlamaCpp, build_features, write_gguf
from results import Result, ratios
from transformers import AutoModelForCausalLM

import zoo
from zoo.observe.speed import bytes_per_step, interleaved, time_generate
from zoo.ops import select_backend
from zoo.ops.cpu.bandwidth import BandwidthMeter

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
PROMPT, NEW, PREFILL = 32, 128, 512
TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0, "temperature": 1.0}  # no top-k to narrow the search


def load_pair(name: str, dtype: torch.dtype) -> tuple[torch.nn.Module, torch.nn.Module]:
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return plain, zoo.init_inference(copy.deepcopy(plain), device="cpu", strict=True)


def random_prompt(length: int) -> torch.Tensor:
    return torch.randint(100, 10000, (1, length), generator=torch.Generator().manual_seed(0))


def load_peers(plain: torch.nn.Module, folder: Path) -> list[LlamaCpp]:
    """With and without flash attention; the faster one counts."""
    write_gguf(plain, folder / "model.gguf")
    peers, prompt = [LlamaCpp(folder / "model.gguf", flash) for flash in (False, True)], random_prompt(PROMPT)
    with torch.no_grad():
        expected = plain(prompt).logits[0, -1].float()
    for peer in peers:
        agreement = torch.corrcoef(torch.stack([expected, peer.logits(prompt[0].tolist())[-1]]))[0, 1]
        assert agreement > 0.98, "llama.cpp is not running the same model"
    return peers


def measure_bf16(name: str, rounds: int, meter: BandwidthMeter, folder: Path) -> list[Result]:
    plain, fused = load_pair(name, torch.bfloat16)
    peers, prompt, long_prompt = load_peers(plain, folder), random_prompt(PROMPT), random_prompt(PREFILL)
    decode = {
        "bandwidth": meter.measure,
        "zoo": lambda: time_generate(fused, prompt, NEW).tokens_per_second,
        "top-p": lambda: time_generate(fused, prompt, NEW, **TOP_P).tokens_per_second,
        "llama.cpp": lambda: peers[0].time_generate(prompt.tolist(), NEW).tokens_per_second,
        "llama.cpp flash": lambda: peers[1].time_generate(prompt.tolist(), NEW).tokens_per_second,
        "transformers": lambda: time_generate(plain, prompt, NEW).tokens_per_second,
    }
    prefill = {
        "zoo": lambda: PREFILL / time_generate(fused, long_prompt, 1).first_token_seconds,
        "transformers": lambda: PREFILL / time_generate(plain, long_prompt, 1).first_token_seconds,
    }
    rate, prompt_rate = interleaved(decode, rounds), interleaved(prefill, rounds)
    assert not zoo.report(fused).fallbacks
    peer = max(rate["llama.cpp"], rate["llama.cpp flash"], key=statistics.median)
    read = [tokens * bytes_per_step(fused) for tokens in rate["zoo"]]
    return [
        Result("read bandwidth, GB/s", [value / 1e9 for value in rate["bandwidth"]]),
        Result("bf16 decode, zoo, tokens/s", rate["zoo"]),
        Result("bf16 decode, llama.cpp, tokens/s", peer),
        Result("bf16 decode, transformers, tokens/s", rate["transformers"]),
        Result("bf16 decode, zoo / llama.cpp", ratios(rate["zoo"], peer), 1.15),
        Result("bf16 decode, share of read bandwidth", ratios(read, rate["bandwidth"]), 0.8),
        Result("bf16 decode, top-p / greedy", ratios(rate["top-p"], rate["zoo"]), 0.95),
        Result("bf16 prefill, zoo, tokens/s", prompt_rate["zoo"]),
        Result("bf16 prefill, transformers, tokens/s", prompt_rate["transformers"]),
        Result("bf16 prefill, zoo / transformers", ratios(*prompt_rate.values()), 1.3),
    ]


def measure_fp32(name: str, rounds: int) -> list[Result]:
    (plain, fused), prompt = load_pair(name, torch.float32), random_prompt(PROMPT)
    decode = {
        "zoo": lambda: time_generate(fused, prompt, NEW).tokens_per_second,
        "transformers": lambda: time_generate(plain, prompt, NEW).tokens_per_second,
    }
    rate = interleaved(decode, rounds)
    assert not zoo.report(fused).fallbacks
    return [
        Result("fp32 decode, zoo, tokens/s", rate["zoo"]),
        Result("fp32 decode, transformers, tokens/s", rate["transformers"]),
        Result("fp32 decode, zoo / transformers", ratios(*rate.values()), 3),
    ]


def measure_setup(name: str, dtype: str, rounds: int) -> list[Result]:
    command = [sys.executable, str(Path(__file__).with_name("setup_cost.py")), name, dtype]
    runs = [json.loads(subprocess.run(command, check=True, capture_output=True).stdout) for _ in range(rounds)]
    return [
        Result(f"{dtype} init_inference, s", [run["seconds"] for run in runs], 2, at_most=True),
        Result(f"{dtype} settled memory / weights", [run["memory"] for run in runs], 1.15, at_most=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    backend = select_backend(torch.device("cpu"))
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads, zoo on {backend.detail}")
    print(", ".join(f"{library.__name__} {library.__version__}" for library in (torch, transformers, llama_cpp)))
    print(f"llama.cpp: {build_features()}\nMedians of {arguments.rounds} rounds, with their ranges.")
    meter = BandwidthMeter(backend)
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            results = measure_bf16(name, arguments.rounds, meter, Path(folder)) + measure_fp32(name, arguments.rounds)
        for dtype in ("bfloat16", "float32"):
            results += measure_setup(name, dtype, min(3, arguments.rounds))
        print(name, *results, sep="\n", flush=True)


if __name__ == "__main__":
    main()
