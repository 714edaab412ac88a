"""The fields of `TrainingArguments` that zoo refuses or has no use for. transformers' own code honours the rest."""

import warnings
from typing import Any

from zoo.errors import InputError, UnsupportedError
from zoo.parallel import World
from zoo.parallel.layout import Sizes

# Each field that must be off, and what to do instead.
REFUSED = {
    "deepspeed": "It would start DeepSpeed itself. Remove it, and pass the same config to the Trainer as zoo_config=.",
    "fsdp": 'Remove it, and pass zoo_config={"zero_optimization": {"stage": 3}}.',
    "parallelism_config": 'Remove it, and set tp_size, sp_size, pp_size or ep_size in zoo_config\'s section "zoo".',
    "torch_compile": "zoo's kernels take its place. Remove it, with torch_compile_backend and torch_compile_mode.",
    "use_liger_kernel": "zoo's kernels take their place. Remove it.",
    "ddp_broadcast_buffers": "Each rank keeps its own buffers. Remove it.",
    "debug": "Its hooks would send every block to the original code. Debug with transformers.Trainer.",
}
REFUSED_ON_RANKS = {
    "auto_find_batch_size": "One rank might start over alone. Set per_device_train_batch_size; `zoo plan` helps.",
    "enable_jit_checkpoint": "A signal might reach the ranks at different steps. Use save_steps.",
}
# These tune DDP and change no result. Each has its default here.
HINTS = {"ddp_bucket_cap_mb": None, "ddp_static_graph": None, "ddp_timeout": 1800}
CHECKPOINTING_KEYS = {"use_reentrant", "every_n_layers"}


def check_arguments(args: Any) -> None:
    for name, advice in REFUSED.items():
        if getattr(args, name):
            raise _refusal(name, advice)
    for half in ("bf16", "fp16"):
        if getattr(args, f"{half}_full_eval") and args.mixed_precision != half:
            raise _refusal(f"{half}_full_eval", f"It evaluates in the type that it trains in. Set {half}=True too.")
    options = args.gradient_checkpointing_kwargs or {}
    if unknown := [name for name, value in options.items() if value and name not in CHECKPOINTING_KEYS]:
        advice = "Remove it; for offload, set zoo.offload_activations in zoo_config."
        raise _refusal(f"the checkpointing option {unknown[0]}", advice)
    if args.n_gpu > 1:
        raise _refusal(
            f"{args.n_gpu} GPUs in one process", "Start a rank for each with torchrun, or set CUDA_VISIBLE_DEVICES=0."
        )


def check_launch(args: Any, accelerator: Any, world: World, sizes: Sizes) -> None:
    """`accelerate launch` passes its settings in the environment, past the arguments."""
    if plugins := [
        name
        for name, is_on in {
            "DeepSpeed": getattr(accelerator.state, "deepspeed_plugin", None),
            "FSDP": getattr(accelerator.state, "fsdp_plugin", None),
            "Megatron-LM": getattr(accelerator.state, "megatron_lm_plugin", None),
            "parallelism": accelerator.parallelism_config,
            "fp8": accelerator.mixed_precision == "fp8",
        }.items()
        if is_on
    ]:
        raise _refusal(f"accelerate's {plugins[0]} settings", "Launch without them, and pass zoo_config=.")
    if args.world_size != world.size:
        raise InputError(
            f"This job has {world.size} ranks, but TrainingArguments sees {args.world_size}. "
            "On CPUs, pass use_cpu=True. On GPUs, start the ranks with torchrun."
        )
    for name, advice in REFUSED_ON_RANKS.items() if world.size > 1 else ():
        if getattr(args, name):
            raise _refusal(f"{name} on several ranks", advice)
    if args.save_on_each_node and world.size > world.local_size:
        raise _refusal("save_on_each_node", "Remove it, and put output_dir on a file system that all hosts share.")
    if sizes.per_batch > 1:
        by_world_size = {
            'train_sampling_strategy="batch_rebalance"': args.train_sampling_strategy == "batch_rebalance",
            "dispatch_batches": args.accelerator_config.dispatch_batches,
            "eval_use_gather_object": args.eval_use_gather_object,
        }
        for name in filter(by_world_size.get, by_world_size):
            raise _refusal(f"{name} with {sizes}", "It takes each rank to have rows of its own. Remove it.")
    hints = [name for name, default in HINTS.items() if getattr(args, name) not in (default, False)]
    if hints and world.rank == 0:
        advice = " ZOO_TIMEOUT sets how long a rank waits." * ("ddp_timeout" in hints)
        warnings.warn(f"These arguments tune DDP, and have no effect in zoo: {', '.join(hints)}.{advice}", stacklevel=5)


def _refusal(what: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"zoo.Trainer does not take {what}. {advice}")
