"""Reads the float32 master weights of a DeepSpeed ZeRO checkpoint."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.convert.pickles import RECOPY, Stored, load, pointed_at, understood
from zoo.convert.source import Source
from zoo.errors import CheckpointError, UnsupportedError

Shape = tuple[int, ...]
Run = tuple[Stored, int, int]  # a tensor in a file, and the range of its elements that is meant
Layout = dict[str, tuple[Shape, list[Run]]]

WAY_OUT = "Load it in DeepSpeed and save the whole model from there."
REFUSED = {
    r"layer_\d+-model_.*": "pipeline parallelism",
    r".*expert_\d+_.*|expp_rank_.*": "a mixture of experts",
    r".*mp_rank_(?!00_)\d+_.*": "tensor parallelism",
    r"offloaded_tensors": "NVMe offload",
}


def open_deepspeed(path: Path) -> Source | None:
    """`path` is the folder with `latest`, or one tag's folder. Gives None for anything else."""
    folder = pointed_at(path / "latest") if (path / "latest").is_file() else path
    if not any(folder.glob("*mp_rank_*_states.pt")):
        if folder != path:
            raise CheckpointError(f"{folder}, which `latest` names, holds no *_states.pt files. {RECOPY}")
        return None
    for file in sorted(folder.iterdir()):
        for pattern, feature in REFUSED.items():
            if re.fullmatch(pattern, file.name):
                raise UnsupportedError(f"{file} is from a run with {feature}, which zoo cannot merge. {WAY_OUT}")
    with understood(folder):
        kind, layout = _layout(folder)
    tensors: dict[str, Callable[[], Tensor]] = {name: partial(read_runs, *entry) for name, entry in layout.items()}
    return Source(kind, tensors, {name: shape for name, (shape, _) in layout.items()})


def _layout(folder: Path) -> tuple[str, Layout]:
    optimizers = read_optimizers(folder)
    is_stage_3 = optimizers[0].get("zero_stage") == 3 if optimizers else any(folder.glob("zero_*_model_states.pt"))
    files = [folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(len(optimizers) or 1)]
    files = files if is_stage_3 else [folder / "mp_rank_00_model_states.pt"]
    models = [load(file) for file in files]
    model = models[0]
    if model.get("mp_world_size", 1) != 1 or "checkpoint_version" in model:
        raise UnsupportedError(f"{files[0]} is from a model-parallel or Megatron-DeepSpeed run. {WAY_OUT}")
    for file, other in zip(files, models, strict=True):
        if other.get("global_steps") != model.get("global_steps"):
            raise CheckpointError(f"{file} is from another step than {files[0].name}. {RECOPY}")
    groups = model.get("param_shapes")
    if groups and not optimizers:
        raise CheckpointError(f"{folder} lacks the *_optim_states.pt files, which hold the master weights. {RECOPY}")
    if optimizers and not isinstance(groups, list):
        raise UnsupportedError(f"{files[0]} does not list the shapes of its parameter groups. {WAY_OUT}")

    saved = {name: value for name, value in model["module"].items() if not name.endswith("_extra_state")}
    layout = trained_layout(groups, optimizers) if optimizers else {}
    if is_stage_3:
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            pieces = [other["frozen_param_fragments"][name] for other in models]
            layout[name] = shape, _cut([(piece, 0, piece.numel) for piece in pieces], 0, math.prod(shape))
        whole = [name for name in model["buffer_names"] if name in saved]  # the parameters there are placeholders
    else:
        whole = list(saved)  # buffers, and parameters that no optimizer holds
    for alias, name in _ties(model, {} if is_stage_3 else saved):
        if (name in layout) != (alias in layout):
            layout[alias] = layout[name] = layout.get(name) or layout[alias]
    for name in whole:
        if name not in layout and isinstance(tensor := saved[name], Stored):
            layout[name] = tensor.shape, [(tensor, 0, tensor.numel)]
    if lost := [name for name in saved if name not in layout]:
        raise UnsupportedError(f"{files[0]} names {lost[0]}, but the checkpoint holds no values for it. {WAY_OUT}")
    if not optimizers:
        return "DeepSpeed checkpoint without ZeRO", layout
    stage = optimizers[0].get("zero_stage", 1)
    return f"DeepSpeed ZeRO-{stage} checkpoint of {len(optimizers)} rank{'s' * (len(optimizers) > 1)}", layout


def _ties(model: dict[str, Any], saved: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from dict(model.get("shared_params") or {}).items()
    # Old releases list no ties, but tied names share their place in the file.
    first: dict[Any, str] = {}
    for name, tensor in saved.items():
        if isinstance(tensor, Stored) and tensor.numel:
            yield name, first.setdefault((tensor.storage.start, tensor.offset, tensor.shape, tensor.stride), name)


def read_optimizers(folder: Path) -> list[dict[str, Any]]:
    """Each rank's optimizer state."""
    found = sorted(folder.glob("*zero_pp_rank_*_optim_states.pt"))
    if not found:
        return []
    prefix = found[0].name.partition("zero_pp_rank_")[0]
    states: list[dict[str, Any]] = []
    count = 1
    while len(states) < count:
        file = folder / f"{prefix}zero_pp_rank_{len(states)}_mp_rank_00_optim_states.pt"
        with understood(file):
            state = load(file)["optimizer_state_dict"]
            counts = state["partition_count"]
            counts = set(counts) if isinstance(counts, list) else {counts}
            if isinstance(stage := state.get("zero_stage", 1), int):
                state["zero_stage"] = stage
            else:
                state["zero_stage"] = stage.args[-1]  # an enum, by its value
            if len(counts) > 1 or state["zero_stage"] not in (1, 2, 3):
                raise UnsupportedError(f"{file} has an unknown stage, or groups on different ranks. {WAY_OUT}")
            if states and (counts, state["zero_stage"]) != ({count}, states[0]["zero_stage"]):
                raise CheckpointError(f"{file} is from another run than rank 0's file. {RECOPY}")
        count = counts.pop()
        states.append(state)
    if len(found) != count:
        raise CheckpointError(
            f"{folder} has {len(found)} *_optim_states.pt files for a run on {count} ranks. Remove those of other runs."
        )
    return states


def trained_layout(groups: list[dict[str, Shape]], optimizers: list[dict[str, Any]]) -> Layout:
    """Where the ranks' flat pieces hold each parameter of `groups`."""
    return dict((_stage_3 if optimizers[0]["zero_stage"] == 3 else _stages_1_and_2)(groups, optimizers))


def _stages_1_and_2(groups: list[dict[str, Shape]], optimizers: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A group's parameters lie end to end, and each rank holds one stretch of that."""
    gaps = optimizers[0].get("param_alignment_paddings") or [[0] * len(shapes) for shapes in groups]
    by_group = zip(*(state["single_partition_of_fp32_groups"] for state in optimizers), strict=True)
    for shapes, paddings, pieces in zip(groups, gaps, by_group, strict=True):
        runs, start = [(piece, 0, piece.numel) for piece in pieces], 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            yield name, (shape, _cut(runs, start, math.prod(shape)))
            start += math.prod(shape) + padding
        if (held := sum(piece.numel for piece in pieces)) >= start + 2 * len(pieces):  # more than the end's padding
            raise ValueError(f"the ranks hold {held} values for a group of {start}")


def _stage_3(groups: list[dict[str, Shape]], optimizers: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each rank holds an equal, padded share of every parameter, end to end."""
    ranks = [[(piece, 0, piece.numel) for piece in state["fp32_flat_groups"]] for state in optimizers]
    start = 0
    for shapes in groups:
        for name, shape in shapes.items():
            share = -(-math.prod(shape) // len(ranks))
            yield name, (shape, _cut([run for runs in ranks for run in _cut(runs, start, share)], 0, math.prod(shape)))
            start += share
    for rank, runs in enumerate(ranks):
        if (held := sum(stop for _, _, stop in runs)) != start:
            raise ValueError(f"rank {rank} holds {held} values instead of {start}")


def _cut(runs: list[Run], start: int, count: int) -> list[Run]:
    """`count` elements from `start` on, of the runs laid end to end."""
    kept = []
    for tensor, begin, end in runs:
        if (taken := min(end - begin - start, count)) > 0:
            kept.append((tensor, begin + start, begin + start + taken))
            count -= taken
        start = max(start - (end - begin), 0)
    if count:
        raise ValueError(f"the ranks' files lack {count} values of a parameter")
    return kept


def read_runs(shape: Shape, runs: list[Run]) -> Tensor:
    dtype = runs[0][0].dtype if runs else torch.float32
    flat = torch.empty(math.prod(shape), dtype=torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype)
    for (tensor, begin, _), out in zip(runs, flat.split([end - begin for _, begin, end in runs]), strict=True):
        tensor.read_into(out, begin)
    return flat.view(shape)
