"""Tells what a source is, and opens it."""

import json
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from zoo.checkpoint import quantized_files
from zoo.checkpoint.files import find_file, find_weights, has_rank_shards
from zoo.checkpoint.load import find_model, loading
from zoo.checkpoint.sliced import read_generation_config
from zoo.checkpoint.stored import Pickled, Stored, read_headers
from zoo.convert.deepspeed import open_deepspeed
from zoo.convert.megatron import open_megatron
from zoo.convert.source import Source
from zoo.errors import InputError, LoadError, UnsupportedError
from zoo.training.checkpoints.folder import choose, is_checkpoint, survey
from zoo.training.checkpoints.manifest import Manifest
from zoo.training.checkpoints.reader import Reader


@dataclass
class Found:
    """A source, and what goes with its weights."""

    source: Source
    home: str | None = None  # the hub name or folder that has the tokenizer
    generation_config: Any = None
    is_model: bool = False  # weights that were published with their config, so that spare ones are no mistake


def detect(name: str, config_name: str | None) -> Found:
    """The source comes back with a config."""
    home, config, _ = find_model(config_name, None, False) if config_name else (None, None, None)
    with loading(name):
        found = _open(name, config)
        source = found.source
        if any(".lora_" in key or ".base_layer." in key or "prompt_encoder." in key for key in source.tensors):
            raise UnsupportedError(
                f"{name} holds a PEFT adapter, such as LoRA, and zoo converts only whole models. Resume the run and "
                "call save_pretrained for the adapter; PEFT's merge_and_unload then gives a whole model."
            )
        if home is None and source.config is None:
            # Trainers leave the config beside the weights, or one folder up.
            nearby = (name, os.path.dirname(os.path.abspath(name))) if os.path.exists(name) else (name,)
            folders = [place for place in nearby if not os.path.isfile(place) and find_file(place, CONFIG_NAME, None)]
            if not folders:
                raise InputError(f"{name} ({source.kind}) has no config. Pass --config with a hub name or folder.")
            home, config, _ = find_model(folders[0], None, False)
        if home is None:
            return found
        source.config = config
        return Found(source, home, read_generation_config(home, None), found.is_model and not config_name)


def quantized_source(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is quantized, and zoo converts only plain weights. Convert the original.")


def _open(name: str, config: Any) -> Found:
    path = Path(name)
    if not path.exists() and (path.is_absolute() or name.startswith(".")):
        raise LoadError(f"There is no {name}. Check the path.")
    if not path.is_file() and find_file(name, ADAPTER_CONFIG_NAME, None):
        raise UnsupportedError(f"{name} holds a PEFT adapter. Merge it with merge_and_unload, and convert the result.")
    if not path.is_file() and (stored := find_weights(name, None)):
        return Found(_of_files(stored, has_rank_shards(name)), is_model=True)
    if not path.is_file() and find_file(name, quantized_files.MANIFEST, None):
        raise quantized_source(name)
    if not path.exists():
        raise LoadError(f"{name} is no folder, and no model with weights was found on the hub. Check the name.")
    if is_checkpoint(path) or survey(path):
        return _of_training(path / choose(path, None))
    if source := open_deepspeed(path) or open_megatron(path, config):
        return Found(source)
    if path.is_file():
        return Found(_of_files(read_headers([name]), False))
    raise LoadError(
        f"{name} holds no weights that zoo knows. Pass a folder with safetensors or .bin files, "
        "or a checkpoint of zoo, DeepSpeed or Megatron-LM."
    )


def _of_files(stored: dict[str, Stored], by_rank: bool) -> Source:
    is_bin = any(isinstance(tensor, Pickled) for tensor in stored.values())
    kind = "per-rank shards" if by_rank else ".bin files" if is_bin else "safetensors"
    return Source(kind, {key: t.read for key, t in stored.items()}, {key: t.shape for key, t in stored.items()})


def _of_training(path: Path) -> Found:
    manifest = Manifest.read(path)
    manifest.check_sizes(path)
    manifest.check_hashes(path, 0, 1)
    reader = Reader(path, manifest)
    saved = reader.index["model"]
    keys = saved["tensors"] | {alias: saved["tensors"][name] for alias, name in saved["ties"].items()}
    readers = {key: partial(reader.whole, key) for key in keys.values()}
    source = Source(
        f"the zoo checkpoint {manifest.tag}",
        {name: readers[key] for name, key in keys.items()},
        {name: reader.describe(key)[1] for name, key in keys.items()},
    )
    if not (origin := saved.get("origin")):
        return Found(source)
    with tempfile.TemporaryDirectory() as folder:  # transformers decodes infinities only from a file
        Path(folder, CONFIG_NAME).write_text(json.dumps(origin["config"]))
        source.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    generation = origin["generation_config"]
    return Found(source, origin["name"] or None, None if generation is None else GenerationConfig.from_dict(generation))
