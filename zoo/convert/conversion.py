"""A conversion: detect, check, then stream one tensor at a time."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from zoo.checkpoint import layout
from zoo.checkpoint.empty import empty_model
from zoo.checkpoint.export import parse_size
from zoo.checkpoint.files import find_file
from zoo.checkpoint.load import loading, model_class
from zoo.checkpoint.quantized_files import Manifest
from zoo.checkpoint.rank_shards import rank_file, write_manifest
from zoo.checkpoint.sliced import is_quantized
from zoo.checkpoint.stacked import find_stacks
from zoo.compat import pretrained
from zoo.convert.destination import check_destination, staged
from zoo.convert.detect import Found, detect, quantized_source
from zoo.convert.match import match
from zoo.convert.quantizing import choose_codings, write_quantized
from zoo.convert.source import Source
from zoo.convert.writer import Entry, Writer, write_shards
from zoo.errors import InputError, UnsupportedError
from zoo.inference.tensor_parallel import choose_plan, goes_by_blocks
from zoo.inject.quantizing import parse_scheme
from zoo.ops.cpu.memory import return_freed_memory
from zoo.parallel.split import Split

COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "source.spm", "target.spm", "normalizer.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    max_shard_size: int | str | None = None,
    config: str | None = None,
    tp: int | None = None,
    overwrite: bool = False,
    quantize: str | None = None,
) -> str:
    """Returns a line that says what was done."""
    name, folder = os.path.expanduser(source), Path(destination).expanduser().resolve()
    if tp and max_shard_size:
        raise InputError("--tp writes one file for each rank. Leave --max-shard-size out.")
    if (scheme := parse_scheme(quantize)) and tp:
        raise InputError("Each rank reads only its part of a quantized folder, at any tp_size. Leave --tp out.")
    limit = parse_size("2GB" if max_shard_size is None else max_shard_size)
    check_destination(folder, Path(name), overwrite)
    found = detect(name, config)
    model = _empty_model(name, found)
    if tp or scheme:
        _stack_experts(model, found.source)
    keys, copied = match(model, found.source, found.is_model)
    splits = _splits(model, tp, keys) if tp else {}
    codings, manifest = (choose_codings(model, scheme, keys), Manifest(scheme)) if scheme else ({}, None)
    state, shapes = model.state_dict(), dict(found.source.shapes)
    outline = {entry: state[entry].to("meta") for entry in keys}

    def read(key: str) -> Tensor:
        return_freed_memory()
        with loading(name):
            return found.source.tensors[key]()

    def entries(units: list[layout.Unit]) -> Iterator[Entry]:
        for unit in tqdm(units, desc="Converting", disable=None):
            tensors = unit.convert({entry: read(keys.get(entry, entry)) for entry in unit.names})
            for key in list(tensors):
                casts = dtype and tensors[key].is_floating_point()
                stored = (torch.float32 if pretrained.stays_float32(model, key, dtype) else dtype) if casts else None
                stored = stored or tensors[key].dtype
                written[key] = tensors[key].to("meta", stored)
                yield key, tensors.pop(key), stored

    written: dict[str, Tensor] = {}
    with staged(folder, overwrite) as new:
        units = (layout.plan_quantized if scheme else layout.plan)(model, outline, new)
        if tp:  # a rank's part is cut from the weight as the model holds it
            units = [layout.Unit([entry], dict) for unit in units for entry in unit.names]
        units += [layout.Unit([key], dict) for key in copied if not scheme]  # only zoo reads quantized files
        empty = {key: torch.empty(shapes[key], device="meta") for key in copied} | outline
        shapes = {key: tuple(t.shape) for u in units for key, t in u.convert({n: empty[n] for n in u.names}).items()}
        if tp:
            _write_ranks(new, entries(units), shapes, {key: splits[key] for key in shapes if key in splits}, tp)
            size = sum(tensor.nbytes for tensor in written.values())
        elif manifest:
            size = write_quantized(new, entries(units), shapes, limit, codings, manifest)
        else:
            size = write_shards(new, entries(units), shapes, limit)
        layout.write_configs(model, written, new)  # again, now that the types are known
        if manifest:
            manifest.write(new)
        has_tokenizer = _copy_companions(found.home, new)
    form = scheme or (f"shards for {tp} ranks" if tp else "safetensors")
    return (
        f"Converted {found.source.kind} to {form} in {destination}: {type(model).__name__}, {len(written)} tensors, "
        f"{size / 1e6:,.1f} MB, {'with its' if has_tokenizer else 'found no'} tokenizer."
    )


def _empty_model(name: str, found: Found) -> Any:
    config = found.source.config
    if is_quantized(config):
        raise quantized_source(name)
    with loading(name):
        model = empty_model(name, config, model_class(config, False), None, False)
    if found.generation_config is not None and model.can_generate():
        model.generation_config = found.generation_config
    return model


def _stack_experts(model: Any, source: Source) -> None:
    """Has the source give them as the model holds them."""

    def read(readers: list[Callable[[], Tensor]], shape: tuple[int, ...]) -> Tensor:
        first = readers[0]()
        matrices = first.new_empty(len(readers), *first.shape)
        for matrix, reader in zip(matrices, readers, strict=True):
            matrix.copy_(reader())
        return matrices.view(shape)

    for name, experts in find_stacks(model, source.shapes).items():
        keys, shape = [key for own in experts for key in own], tuple(model.get_parameter(name).shape)
        source.tensors[name] = partial(read, [source.tensors.pop(key) for key in keys], shape)
        source.shapes[name] = shape
        for key in keys:
            del source.shapes[key]


def _splits(model: Any, size: int, keys: dict[str, str]) -> dict[str, Split]:
    if goes_by_blocks(model, None):
        raise UnsupportedError("An encoder has no per-rank shards. Convert without --tp; it is sliced as it loads.")
    splits = choose_plan(model, None, size)[0].parameters(model)
    if reshaped := splits.keys() - keys.keys():
        raise UnsupportedError(f"transformers assembles {min(reshaped)} as it loads. Convert without --tp.")
    return {name: split for name, split in splits.items() if split.dim is not None}


def _write_ranks(
    folder: Path, entries: Iterable[Entry], shapes: dict[str, tuple[int, ...]], splits: dict[str, Split], size: int
) -> None:
    writers = [Writer(folder / rank_file(rank, size), shapes) for rank in range(size)]
    for key, tensor, dtype in entries:
        for rank, writer in enumerate(writers if key in splits else writers[:1]):
            writer.add(key, splits[key].take(tensor, rank) if key in splits else tensor, dtype)
        del tensor  # before the next is read
    for writer in writers:
        writer.finish()
    write_manifest(folder, size, splits)


def _copy_companions(home: str | None, folder: Path) -> bool:
    """Returns whether there were any."""
    # A checkpoint may name a model that is gone. Ask once, since each miss may wait for the network.
    if home is None or not (os.path.isdir(home) or find_file(home, "config.json", None)):
        return False
    paths = {name: path for name in COMPANIONS if (path := find_file(home, name, None))}
    for name, path in paths.items():
        shutil.copyfile(path, folder / name)
    return bool(paths)
