"""Stable Diffusion on a CPU: zoo beside diffusers, as it is and under channels_last and torch.compile.

python benchmarks/diffusion.py [--only unet|vae|setup] [--rounds N] [--latents N] [--as-is]
"""

import argparse
import copy
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import diffusers
import psutil
import stable_diffusion as sd
import torch
import torch._inductor.config
from results import Result, ratios
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import zoo
from zoo.observe.speed import interleaved
from zoo.ops.cpu.library import has_feature
from zoo.ops.cpu.memory import return_freed_memory

SMALL = {"block_out_channels": (32,) * 4, "layers_per_block": 1}
Call = Callable[[Any, torch.dtype], Tensor]


def step(latents: int) -> Call:
    """With classifier-free guidance, the batch is 2."""
    sample, prompt = torch.randn(2, 4, latents, latents), torch.randn(2, sd.PROMPT_TOKENS, sd.PROMPT_WIDTH)
    timestep = torch.tensor(500)
    return lambda unet, dtype: unet(sample.to(dtype), timestep, prompt.to(dtype), return_dict=False)[0]


def decode(latents: int) -> Call:
    sample = torch.randn(1, 4, latents, latents)
    return lambda vae, dtype: vae.decode(sample.to(dtype), return_dict=False)[0]


def compiled(model: Any) -> Any:
    torch._inductor.config.freezing = True  # lets it pack the weights for oneDNN
    model = model.to(memory_format=torch.channels_last)
    getattr(model, "decoder", model).compile()
    return model


def race(model: Any, call: Call, target: float, options: Any) -> list[Result]:
    model = model.bfloat16().float().requires_grad_(False)  # so that all contenders hold the same numbers
    with FlopCounterMode(display=False) as counter:
        expected = call(model, torch.float32)
    fused = zoo.init_inference(copy.deepcopy(model), dtype=torch.bfloat16, device="cpu", strict=True)
    contenders = {"zoo": (fused, torch.bfloat16)}
    contenders["diffusers"] = copy.deepcopy(model).to(options.peer_dtype), options.peer_dtype
    contenders["torch.compile"] = compiled(model.to(options.peer_dtype)), options.peer_dtype

    def timed(contender: Any, dtype: torch.dtype) -> tuple[float, float]:
        start = time.perf_counter()
        out = call(contender, dtype)
        return time.perf_counter() - start, float(torch.dist(out.float(), expected) / expected.norm())

    runs = interleaved({name: functools.partial(timed, *pair) for name, pair in contenders.items()}, options.rounds)
    assert not zoo.report(fused).fallbacks
    seconds = {name: [run[0] for run in found] for name, found in runs.items()}
    results = [Result(f"{name}, seconds", found) for name, found in seconds.items()]
    results += [Result(f"{name}, error against float32, %", [100 * found[-1][1]]) for name, found in runs.items()]
    results.append(Result("zoo, nominal GFLOP/s", [counter.get_total_flops() / 1e9 / s for s in seconds["zoo"]]))
    for name, wanted in {"diffusers": target, "torch.compile": 1.0}.items():
        results.append(Result(f"speed over {name}", ratios(seconds[name], seconds["zoo"]), wanted))
    return results


def resident() -> int:
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


def setup(options: Any) -> list[Result]:
    """Of all three models. Memory is the growth of the resident set until after a step and a decode."""
    before = resident()
    builders = functools.partial(sd.unet, **options.sizes), functools.partial(sd.vae, **options.sizes), sd.text_encoder
    unet, vae, _ = models = torch.nn.ModuleList(build().bfloat16() for build in builders)
    start = time.perf_counter()
    zoo.init_inference(models, device="cpu", strict=True)
    seconds = time.perf_counter() - start
    step(options.latents)(unet, torch.bfloat16)
    decode(options.latents)(vae, torch.bfloat16)
    copies = (resident() - before) / sum(parameter.nbytes for parameter in models.parameters())
    return [Result("seconds", [seconds], 15, at_most=True), Result("memory over weights", [copies], 1.15, at_most=True)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["unet", "vae", "setup"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--latents", type=int, default=32, help="their height and width")
    parser.add_argument("--as-is", action="store_true", help="keep the peers in bfloat16 on any processor")
    parser.add_argument("--small", action="store_true", help="narrow models, to try the benchmark out")
    options = parser.parse_args()
    diffusers.utils.logging.set_verbosity_error()
    options.sizes = SMALL if options.small else {}
    has_bfloat16 = has_feature("avx512_bf16") or has_feature("bf16")
    options.peer_dtype = torch.bfloat16 if options.as_is or has_bfloat16 else torch.float32
    if options.peer_dtype == torch.float32:
        print("This processor has no bfloat16, so the peers run in float32, which is much faster for them.")

    parts = {
        "setup": ("Set-up", lambda: setup(options)),
        "unet": ("UNet step", lambda: race(sd.unet(**options.sizes), step(options.latents), 1.6, options)),
        "vae": ("VAE decode", lambda: race(sd.vae(**options.sizes), decode(options.latents), 1.25, options)),
    }
    for key, (title, measure) in parts.items():
        if options.only in (None, key):
            print(title, *measure(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
