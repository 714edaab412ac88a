"""Each command's arguments, and the checks that need nothing else. `--help` waits for whatever this imports."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from zoo.errors import InputError

Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. By default the model's own.")]
Quantize = Annotated[str | None, Option(help="Store the weights as int8 or int4.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:0. By default a GPU if there is one.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with the model.")]
Recomputing = Literal["none", "selective", "full"]
FIXED = "Fixes this part of the layout."
Fixed = Annotated[int | None, Option(min=1, help=FIXED)]


def require_peft(what: str) -> None:
    if not importlib.util.find_spec("peft"):
        raise InputError(f"{what} needs peft. Install it with: pip install peft")


@dataclass(frozen=True)
class Generate:
    """Stream a model's answer.

    Any sampling option turns sampling on; with none, the model's own settings hold.
    """

    model: Annotated[str, Argument(help="A hub name, or the folder of a model or a LoRA adapter.")]
    prompt: Annotated[str, Argument(help="The text to answer or continue; - reads standard input.")]
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 256
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(min=0, help="0 keeps all tokens.")] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Keep the likeliest tokens up to this sum.")] = None
    min_p: Annotated[float | None, Option(min=0, max=1, help="Drop tokens below this share of the best.")] = None
    repetition_penalty: Annotated[float | None, Option(min=0.01, help="1 is none.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    chat: Annotated[bool, Option(help="Apply the tokenizer's chat template, if it has one.")] = True
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None
    dtype: Dtype = None
    quantize: Quantize = None
    offload: Annotated[str | None, Option(help="Stream the layers from cpu or disk.")] = None
    device: Device = None
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False
    tp: Annotated[int, Option("--tp", "--tp-size", min=1, help="Start this many ranks, and split the model.")] = 1

    def __post_init__(self) -> None:
        if not -(2**63) <= (self.seed or 0) < 2**64:
            raise InputError(f"--seed is {self.seed}. Pass a number that fits in 64 bits.")


@dataclass(frozen=True)
class Train:
    """Fine-tune a causal language model.

    For several ranks: torchrun --nproc-per-node N -m zoo train ...
    """

    model: Annotated[str, Argument(help="A hub name or a folder.")]
    data: Annotated[Path, Option(help="Plain text; JSON Lines of texts, completions or chats; or Megatron's .bin.")]
    output: Annotated[Path, Option(help="The folder for the trained model and its checkpoints.")] = Path("trained")
    resume: Annotated[bool, Option("--resume", help="Continue from the newest checkpoint, if there is one.")] = False
    steps: Annotated[int | None, Option(min=1, help="Optimizer steps in all, instead of --epochs.")] = None
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data. By default 1.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="Rows in a step, over all ranks. By default 8.")] = None
    micro_batch_size: Annotated[int | None, Option(min=1, help="Rows that a rank computes at once.")] = None
    seq_len: Annotated[int | None, Option(min=2, help="Tokens in a row. By default 1024, if the model can.")] = None
    packing: Annotated[bool, Option(help="Put several documents into a row.")] = True
    eod_mask_loss: Annotated[bool, Option(help="In Megatron's data, put no loss on what follows EOS.")] = True
    lr: Annotated[float | None, Option(min=0, help="The learning rate. By default 5e-5.")] = None
    config: Annotated[Path | None, Option(help="A config in DeepSpeed's JSON schema. Options win over it.")] = None
    zero_stage: Annotated[int | None, Option(min=0, max=3, help="By default 0 on one rank, else 2.")] = None
    tp_size: Annotated[int | None, Option(min=1, help="Ranks that split each layer.")] = None
    sp_size: Annotated[int | None, Option(min=1, help="Ranks that share out the tokens of each row.")] = None
    pp_size: Annotated[int | None, Option(min=1, help="Ranks that form a pipeline.")] = None
    ep_size: Annotated[int | None, Option(min=1, help="Ranks that share out the experts.")] = None
    activation_checkpointing: Annotated[Recomputing | None, Option(help="Recompute, to save memory.")] = None
    lora_rank: Annotated[int | None, Option(min=1, help="Train a LoRA adapter of this rank.")] = None
    save_every: Annotated[int, Option(min=0, help="Steps between checkpoints; 0 saves none.")] = 500
    keep: Annotated[int | None, Option(min=1, help="Checkpoints to keep. By default 2.")] = None
    eval_data: Annotated[Path | None, Option(help="A file to evaluate on.")] = None
    eval_fraction: Annotated[float, Option(min=0, max=1, help="The share of --data to hold out instead.")] = 0
    eval_every: Annotated[int, Option(min=0, help="Steps between evaluations; 0 for first and last only.")] = 100
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Sets the order, dropout and an adapter's start.")] = 0
    dtype: Dtype = None
    device: Device = None
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False

    def __post_init__(self) -> None:
        if self.steps and self.epochs:
            raise InputError("--steps and --epochs both set the length of the run. Pass one.")
        if self.eval_data and self.eval_fraction:
            raise InputError("--eval-data and --eval-fraction both choose what to evaluate on. Pass one.")
        if self.lora_rank:
            require_peft("--lora-rank")


@dataclass(frozen=True)
class Plan:
    """Recommend a layout for training.

    Estimates each layout's memory and communication from the model's config alone.
    """

    model: Annotated[str, Argument(help="A hub name, a folder or a config.json.")]
    devices: Annotated[int, Option(min=1, max=1 << 17, help="GPUs, or CPU ranks, in all.")]
    memory: Annotated[float, Option(help="GB of each.")]
    tokens: Annotated[
        int | None, Option(min=1, max=1 << 30, help="Of a sequence. By default 2048, or the model's limit.")
    ] = None
    batch: Annotated[
        int | None, Option(min=1, max=1 << 30, help="Sequences in a step, in all. By default 4 a device.")
    ] = None
    dtype: Annotated[str | None, Option(help="By default bfloat16 on GPUs and float32 on CPUs.")] = None
    device: Annotated[Literal["gpu", "cuda", "cpu"], Option(help="What the job is to run on.")] = "gpu"
    devices_per_host: Annotated[int, Option(min=1, help="Those that share a fast link.")] = 8
    host_memory: Annotated[
        float | None, Option(help="GB of a host, for offload. By default twice that of its devices.")
    ] = None
    as_json: Annotated[bool, Option("--json", help="Print all figures as JSON instead.")] = False
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False
    tp_size: Fixed = None
    sp_size: Fixed = None
    pp_size: Fixed = None
    ep_size: Fixed = None
    zero_stage: Annotated[int | None, Option(min=0, max=3, help=FIXED)] = None
    shard_size: Fixed = None
    micro_batch_size: Fixed = None
    activation_checkpointing: Annotated[Recomputing | None, Option(help=FIXED)] = None
    offload: Annotated[Literal["none", "cpu", "disk"] | None, Option(help=FIXED)] = None


@dataclass(frozen=True)
class Convert:
    """Convert, quantize or shard a model or a checkpoint.

    Writes a Hugging Face safetensors folder, a quantized folder, or shards for tensor parallelism.
    """

    source: Annotated[str, Argument(help="A checkpoint of zoo, DeepSpeed or Megatron-LM, a model, or a hub name.")]
    destination: Annotated[Path, Argument(help="The folder to make.")]
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. By default the source's.")] = None
    max_shard_size: Annotated[str | None, Option(help="Such as 500MB. By default 2GB.")] = None
    config: Annotated[str | None, Option(help="A hub name or folder with the config and tokenizer.")] = None
    tp: Annotated[int | None, Option("--tp", "--tp-size", min=2, help="Write a file for each of so many ranks.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model folder, with all it holds.")] = False
    quantize: Quantize = None


@dataclass(frozen=True)
class Bench:
    """Time generation, or a disk.

    Prints the report, and times greedy generation beside plain transformers.
    """

    model: Annotated[str | None, Argument(help="A hub name or a folder. Leave it out with --disk.")] = None
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the random prompt.")] = 32
    new_tokens: Annotated[int, Option(min=2, help="Tokens to generate in a round.")] = 128
    batch: Annotated[int, Option(min=1, help="Sequences at once.")] = 1
    rounds: Annotated[int, Option(min=1, help="Timed rounds, after one to warm up.")] = 3
    baseline: Annotated[bool, Option(help="Also time plain transformers, on a second, unquantized copy.")] = True
    dtype: Dtype = None
    device: Device = None
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False
    quantize: Quantize = None
    json_path: Annotated[Path | None, Option("--json", help="Also write the figures to this file.")] = None
    disk: Annotated[Path | None, Option(help="Instead, find the best settings for offload to this folder.")] = None

    def __post_init__(self) -> None:
        if (self.model is None) == (self.disk is None):
            raise InputError("bench times a MODEL, or with --disk PATH a disk. Give one of the two.")


@dataclass(frozen=True)
class Doctor:
    """Check the installation.

    Shows what zoo will run on here, and tries it on a tiny model.
    """
