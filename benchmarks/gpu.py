"""bf16, int8 and int4 decode at batch 1 on a GPU, beside compiled transformers. Random weights, so no network."""

import argparse
import copy
import functools
import time

import torch
from results import Result, ratios
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

import zoo
from zoo.observe.speed import bytes_per_step, interleaved

PROMPT = 32
SCHEMES = ("int8", "int4")
LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "eos_token_id": None}
# The shape, and the share of copy bandwidth to reach.
SHAPES = {
    "Llama-3.2-1B": (
        LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
        0.6,
    ),
    "Llama-3.1-8B": (LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}, 0.8),
}


def seconds(device: torch.device, work) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def measure(
    shape: dict, share: float, device: torch.device, rounds: int, tokens: int, copy_bytes: int, schemes: tuple = SCHEMES
) -> list[Result]:
    with device:
        plain = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.bfloat16).eval()
    fused = zoo.init_inference(copy.deepcopy(plain), device=device, strict=True)
    quantized = {
        name: zoo.init_inference(copy.deepcopy(plain), device=device, strict=True, quantize=name) for name in schemes
    }
    prompt = torch.randint(shape["vocab_size"], (1, PROMPT), device=device)
    source, sink = torch.empty(2, copy_bytes, dtype=torch.uint8, device=device)

    def copy_bandwidth() -> float:
        """Bytes read and bytes written both count."""
        return 20 * 2 * copy_bytes / seconds(device, lambda: [sink.copy_(source) for _ in range(20)])

    def decode_rate(model: torch.nn.Module, **options) -> float:
        """From two lengths and not from a streamer, which would make transformers wait for the GPU at each token."""
        options |= {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
        long = seconds(device, lambda: model.generate(prompt, max_new_tokens=tokens + 2, **options))
        short = seconds(device, lambda: model.generate(prompt, max_new_tokens=2, **options))
        return tokens / (long - short)

    compiled = {"cache_implementation": "static", "compile_config": CompileConfig(mode="reduce-overhead")}
    compiled["max_cache_len"] = PROMPT + tokens + 2  # one cache shape for both lengths, so one compilation
    runs = {"copy": copy_bandwidth, "zoo": lambda: decode_rate(fused), "peer": lambda: decode_rate(plain, **compiled)}
    runs |= {name: functools.partial(decode_rate, model) for name, model in quantized.items()}
    runs["peer"]()  # reduce-overhead records its graph only on a later run than the one that compiles
    rate = interleaved(runs, rounds)
    for report in map(zoo.report, (fused, *quantized.values())):
        assert (report.backend, report.graph, report.fallbacks) == ("cuda", True, {}), report
    assert device.type != "cuda" or hasattr(plain, "_compiled_call"), "transformers did not compile"

    def share_of_copy(name: str, model: torch.nn.Module) -> list[float]:
        return ratios([per_second * bytes_per_step(model) for per_second in rate[name]], rate["copy"])

    results = [
        Result("copy bandwidth, GB/s", [value / 1e9 for value in rate["copy"]]),
        Result("zoo, tokens/s", rate["zoo"]),
        Result("compiled transformers, tokens/s", rate["peer"]),
        Result("share of copy bandwidth", share_of_copy("zoo", fused), share),
        Result("zoo / compiled transformers", ratios(rate["zoo"], rate["peer"]), 1),
    ]
    for name, model in quantized.items():
        results += [
            Result(f"zoo {name}, tokens/s", rate[name]),
            Result(f"{name}: share of copy bandwidth", share_of_copy(name, model)),
            Result(f"{name} / bf16", ratios(rate[name], rate["zoo"])),
        ]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    device = torch.device("cuda", 0)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, medians of {arguments.rounds} rounds")
    for name in arguments.shape or SHAPES:
        print(name, *measure(*SHAPES[name], device, arguments.rounds, 128, 1 << 30), sep="\n", flush=True)
        torch.compiler.reset()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
