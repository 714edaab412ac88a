"""Prints, as JSON, what `init_inference` costs a fresh process: `setup_cost.py MODEL DTYPE`.

Memory is the growth of the resident set from before the model is loaded until after it has generated,
over the size of the weights. Mapped files count, and so does anything that the cache leaves behind.
"""

import gc
import json
import sys
import time

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from zoo import init_inference  # now, or its imports would be measured too
from zoo.ops.cpu.memory import return_freed_memory


def resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def main(name: str, dtype: str) -> None:
    prompt = torch.arange(100, 132)[None]
    options = {"max_new_tokens": 128, "min_new_tokens": 128, "do_sample": False, "pad_token_id": 0}
    # A plain model of no size runs first, so that torch's and transformers' own code is paged in already.
    config = AutoConfig.from_pretrained(name)
    config.update({"num_hidden_layers": 1, "vocab_size": 256, "bos_token_id": 1, "eos_token_id": 1})
    AutoModelForCausalLM.from_config(config, dtype=dtype).eval().generate(prompt, **options)
    return_freed_memory()

    before = resident()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    start = time.perf_counter()
    init_inference(model, device="cpu", strict=True)
    seconds = time.perf_counter() - start
    model.generate(prompt, **options)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    print(json.dumps({"seconds": seconds, "memory": (resident() - before) / weights}))


if __name__ == "__main__":
    main(*sys.argv[1:])
