"""Peak memory of loading a random 1B model on 2 ranks, and of converting it. Needs Linux, and 5 GB of disk.

python benchmarks/loading.py
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from results import Result
from transformers import LlamaConfig, LlamaForCausalLM

from zoo import init_inference, launch  # now, or their imports would be measured too
from zoo.convert.conversion import convert
from zoo.convert.writer import write_shards

SHARD_BYTES = 600 * 10**6
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


def make_model(folder: Path) -> int:
    """Returns the bytes of its weights. They are cut from one random run, which is quick."""
    config = LlamaConfig(**LLAMA_1B, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: parameter.shape for name, parameter in LlamaForCausalLM(config).named_parameters()}
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()

    def values(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        return noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)

    write_shards(folder, ((name, values(shape), torch.bfloat16) for name, shape in shapes.items()), shapes, 10**10)
    return 2 * sum(shape.numel() for shape in shapes.values())


def peak_growth(action: Callable[[], object]) -> int:
    """Of resident memory, mapped files included, in a process that has only imported."""

    def read(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def measure_conversion(source: Path, destination: Path) -> int:
    return peak_growth(lambda: convert(source, destination, max_shard_size=SHARD_BYTES))


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "model")
        size = make_model(folder)
        print(f"A random bfloat16 LLaMA of {size / 1e9:.2f} GB. Peak resident memory over the bare import:")
        peaks = launch(peak_growth, 2, lambda: init_inference(folder, tp_size=2, device="cpu"))
        print(Result("loading on 2 ranks: largest rank / weights", [max(peaks) / size], 0.65, at_most=True))
        (peak,) = launch(measure_conversion, 1, folder, Path(root, "converted"))
        print(Result("converting: peak / one 600 MB shard", [peak / SHARD_BYTES], 2, at_most=True))


if __name__ == "__main__":
    main()
