"""`zoo train`: checks all that it can before the weights are read, and sets the run up."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.console import Console

from zoo.checkpoint.load import find_model, load_model
from zoo.checkpoint.quantized_files import MARK, holds_quantized
from zoo.cli.models import load_tokenizer, parse_device
from zoo.cli.options import Train
from zoo.cli.train_loop import Loop
from zoo.errors import InputError, UnsupportedError
from zoo.parallel.world import join_world
from zoo.training.api import init_training
from zoo.training.checkpoints.folder import survey
from zoo.training.config import read_settings
from zoo.training.data import Plan, choose_seq_len, keeps_documents_apart, load_data
from zoo.training.data.indexed import find_prefix
from zoo.training.parallel.fit import require_fit_by_config

BATCH_SIZE, KEEP = 8, 2
SIZES = ("tp_size", "sp_size", "pp_size", "ep_size")
OVER_CONFIG = ("lr", "zero_stage", "dtype", "micro_batch_size", "activation_checkpointing", *SIZES)


def run(given: Train) -> None:
    world, output = join_world(parse_device(given.device)), given.output.expanduser()
    model, config, steps, epochs = given.model, given.config, given.steps, given.epochs or 1
    source: dict[str, Any] = {"revision": given.revision, "trust_remote_code": given.trust_remote_code}
    options: dict[str, Any] = {name: getattr(given, name) for name in OVER_CONFIG} | {"keep_checkpoints": given.keep}
    options = {name: value for name, value in options.items() if value is not None}
    if world.rank:
        transformers.logging.disable_progress_bar()

    with world.together():  # all that can be checked without the weights
        resumes = _check_output(output, given.resume)
        settings = read_settings(config, options | {"total_steps": 1}, world.size)
        options["keep_checkpoints"] = settings.keep_checkpoints or KEEP
        batch_size = given.batch_size or _configured_batch_size(config, options, world.size)
        model_config = _language_model_config(model, source)
        require_fit_by_config(model, given.revision, given.trust_remote_code, settings, world.size)
        seq_len, tokenizer = choose_seq_len(given.seq_len, model_config), load_tokenizer(model, source)
        if not (given.eod_mask_loss or find_prefix(given.data.expanduser())):
            raise InputError("--no-eod-mask-loss applies only to Megatron's indexed data. Leave it out.")
        reading = tokenizer, model_config, given.eod_mask_loss
        corpus = load_data(given.data.expanduser(), *reading)
        eval_corpus = load_data(given.eval_data.expanduser(), *reading) if given.eval_data else None
        plan = Plan(corpus, eval_corpus, given.eval_fraction, seq_len, given.packing, batch_size, given.seed)
        plan.check_vocabulary(model_config)
        total = steps or epochs * plan.train.steps_per_epoch
    if changes := [change for order in world.gather(plan.order()) for change in plan.changes(order)]:
        raise InputError(f"From one rank to another, {changes[0]}. Give all the same files and options.")

    def start(total_steps: int) -> Any:
        torch.manual_seed(given.seed)  # every rank draws the same adapter
        trained, loading = (_with_lora(model, given.lora_rank, source), {}) if given.lora_rank else (model, source)
        return init_training(trained, config, device=world.device, total_steps=total_steps, **loading, **options)

    engine, console = start(total), Console(quiet=world.rank > 0, markup=False, highlight=False, soft_wrap=True)
    with engine.monitor.paused():  # the losses of made-up rows
        must_unpack = given.packing and not keeps_documents_apart(engine.evaluate, corpus, seq_len)
    if must_unpack:
        console.print("This model attends across packed documents, so it trains unpacked.")
        plan = replace(plan, packing=False)
        total = steps or epochs * plan.train.steps_per_epoch
        if (settings.scheduler or settings.weight_decay_schedule) and not steps:  # it was given the packed run's length
            del engine
            engine = start(total)
    torch.manual_seed(given.seed + world.rank)  # dropout differs between ranks
    console.print("\n".join(plan.describe()))
    loop = Loop(engine, plan, world, console, output / "checkpoints")
    if resumes:
        loop.resume(total)
    elif given.resume:
        console.print(f"There is no checkpoint in {loop.folder} yet, so this run starts at step 0.")
    loop.train(total, given.save_every, given.eval_every)
    engine.save_pretrained(output)
    with world.together():
        if world.rank == 0:
            tokenizer.save_pretrained(output)
    engine.monitor.close()
    console.print(f"Saved the {'adapter' if given.lora_rank else 'model'} and the tokenizer in {output}")


def _check_output(output: Path, resume: bool) -> bool:
    """Whether there is a checkpoint to resume from."""
    nearest = next(path for path in (output, *output.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{nearest} is not a folder that can be written. Choose another --output.")
    if survey(output / "checkpoints"):  # damaged ones count too
        if not resume:
            raise InputError(f"{output} holds checkpoints. Pass --resume to continue, or choose another --output.")
        return True
    if any((output / name).exists() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"{output} already holds a model, and no checkpoint. Remove it, or choose another --output.")
    return False


def _configured_batch_size(config: Path | None, options: dict[str, Any], ranks: int) -> int:
    """--micro-batch-size has no say, so that lowering it to save memory never changes the result."""
    others = {name: value for name, value in options.items() if name != "micro_batch_size"}
    settings = read_settings(config, others | {"total_steps": 1}, ranks)
    shares = ranks // settings.sizes.per_batch
    return (settings.micro_batch_size or 0) * settings.accumulation * shares or BATCH_SIZE


def _language_model_config(model: str, source: dict[str, Any]) -> Any:
    name, config, loader = find_model(model, **source)
    if holds_quantized(name, getattr(config, MARK, None)):
        raise UnsupportedError(f"{model} is quantized, and cannot be trained. Train the original.")
    is_causal = loader is transformers.AutoModelForCausalLM or issubclass(loader, transformers.GenerationMixin)
    if not is_causal or config.is_encoder_decoder:
        raise InputError(f"{model} loads as {loader.__name__}. Pass a causal language model.")
    return config.get_text_config()


def _with_lora(model: str, rank: int, source: dict[str, Any]) -> Any:
    import peft

    base = load_model(model, None, **source)
    transposed = any(isinstance(module, transformers.Conv1D) for module in base.modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    return peft.get_peft_model(base, config, revision=source["revision"])
