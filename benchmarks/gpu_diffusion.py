"""Stable Diffusion 1.5 in float16 on a GPU, beside plain diffusers. Random weights, so it needs no network."""

import argparse
import copy

import stable_diffusion
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline
from gpu import seconds
from results import Result, ratios
from transformers import CLIPTokenizer

import zoo
from zoo.observe.speed import interleaved

TARGET = 2


def pipeline(unet: torch.nn.Module, vae: torch.nn.Module, text_encoder: torch.nn.Module) -> StableDiffusionPipeline:
    vocab = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}
    tokenizer = CLIPTokenizer(vocab=vocab, merges=[], model_max_length=text_encoder.config.max_position_embeddings)
    scheduler = DDIMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1)
    scheduler.register_to_config(clip_sample=False)
    pipe = StableDiffusionPipeline(vae, text_encoder, tokenizer, unet, scheduler, None, None, None, False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def measure(plain: StableDiffusionPipeline, device: torch.device, rounds: int, size: int, steps: int) -> list[Result]:
    """From the prompt to the decoded image, with guidance."""
    plain = plain.to(device, torch.float16)
    fused = zoo.init_inference(copy.deepcopy(plain), device=device, strict=True)

    def time_of(pipe: StableDiffusionPipeline) -> float:
        return seconds(device, lambda: pipe("a", size, size, num_inference_steps=steps, output_type="pt"))

    time_of(fused)  # the VAE is recorded for the second image
    times = interleaved({"zoo": lambda: time_of(fused), "plain": lambda: time_of(plain)}, rounds)
    for model in (fused.text_encoder, fused.unet, fused.vae):
        report = zoo.report(model)
        assert (report.backend, report.graph, report.fallbacks) == ("cuda", True, {}), report
    return [
        Result("zoo, seconds an image", times["zoo"]),
        Result("diffusers, seconds an image", times["plain"]),
        Result("speed, zoo / diffusers", ratios(times["plain"], times["zoo"]), TARGET),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    device = torch.device("cuda", 0)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, medians of {arguments.rounds} rounds")
    with device:
        models = stable_diffusion.unet(), stable_diffusion.vae(), stable_diffusion.text_encoder()
    results = measure(pipeline(*models), device, arguments.rounds, 512, 20)
    print("Stable Diffusion 1.5, 512 x 512, 20 steps", *results, sep="\n")


if __name__ == "__main__":
    main()
