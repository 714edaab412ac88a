"""How long `zoo plan` searches for thousands of devices, without its imports: python benchmarks/plan_time.py"""

import tempfile
import time

import transformers as hf
from results import Result
from typer.testing import CliRunner

from zoo.cli import app

MOST_SECONDS, ROUNDS = 10, 3
LLAMA = hf.LlamaConfig(
    hidden_size=16384,
    intermediate_size=53248,
    num_attention_heads=128,
    num_key_value_heads=8,
    num_hidden_layers=126,
    vocab_size=128256,
)
MIXTRAL = hf.MixtralConfig(hidden_size=6144, intermediate_size=16384, num_attention_heads=48, num_hidden_layers=56)
CASES = [("405B", LLAMA, 16384), ("405B", LLAMA, 3072), ("8x22B", MIXTRAL, 4096), ("8x22B", MIXTRAL, 5040)]


def seconds(folder: str, devices: int) -> float:
    start, options = time.process_time(), f"--devices {devices} --memory 80 --tokens 8192 --json"
    result = CliRunner().invoke(app, ["plan", folder, *options.split()])
    assert result.exit_code == 0, result.exception
    return time.process_time() - start


def main() -> None:
    for name, config, devices in CASES:
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            times = [seconds(folder, devices) for _ in range(ROUNDS)]
        print(Result(f"{name} on {devices} devices, s", times, MOST_SECONDS, at_most=True), flush=True)


if __name__ == "__main__":
    main()
