"""Each decoder's bf16 decode at about 150M random weights, against the read bandwidth. Run it on a quiet machine."""

import argparse
import dataclasses
from typing import Any

import torch
import transformers
from results import Result

import zoo
from zoo.observe.speed import bytes_per_step, interleaved, time_generate
from zoo.ops import select_backend
from zoo.ops.cpu.bandwidth import BandwidthMeter
from zoo.policies.registry import built_in_policies

PROMPT, NEW, LAYERS = 32, 64, 16
# Each config takes those that it knows, and keeps its published windows, caps and scales.
SIZES = {
    "vocab_size": 32000,
    "pad_token_id": 0,
    "hidden_size": 768,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "attention_types": [[["global", "local"], LAYERS // 2]],
    "rotary_dim": 16,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 768, "num_hidden_layers": 8},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 192, "num_hidden_layers": 8},
}


def build(model_type: str) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    is_gated = not isinstance(built_in_policies()[model_type].weights.mlp_in, str)
    sizes = SIZES | dict.fromkeys(("intermediate_size", "ffn_dim"), 2304 if is_gated else 3072)
    known = {field.name for field in dataclasses.fields(config_class)}
    options = {name: value for name, value in sizes.items() if config_class.attribute_map.get(name, name) in known}
    config = config_class(**options | EXPERTS.get(model_type, {}))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def measure(model_type: str, rounds: int, meter: BandwidthMeter) -> None:
    model = zoo.init_inference(build(model_type), device="cpu", strict=True)
    prompt = torch.randint(100, 10000, (1, PROMPT), generator=torch.Generator().manual_seed(0))
    runs = {"bandwidth": meter.measure, "zoo": lambda: time_generate(model, prompt, NEW).tokens_per_second}
    found, read = interleaved(runs, rounds), bytes_per_step(model)
    assert not zoo.report(model).fallbacks
    shares = [100 * rate * read / ceiling for rate, ceiling in zip(found["zoo"], found["bandwidth"], strict=True)]
    name = f"{model_type}: {model.num_parameters() / 1e6:.0f}M, {sorted(found['zoo'])[rounds // 2]:.0f} tokens/s"
    print(Result(name, shares, 75), flush=True)


def main() -> None:
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(built_in_policies().keys() & causal.keys()))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, meter = parser.parse_args(), BandwidthMeter(select_backend(torch.device("cpu")))
    print(f"Percent of the read bandwidth, {torch.get_num_threads()} threads, median of {arguments.rounds} rounds")
    for model_type in arguments.types:
        measure(model_type, arguments.rounds, meter)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
