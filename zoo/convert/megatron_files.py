"""Finds each tensor's pieces in the two formats that Megatron-LM saves, and gives them one set of names."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.convert.pickles import RECOPY, Stored, load, load_pickle, understood
from zoo.errors import CheckpointError, UnsupportedError

# Legacy, core and Transformer Engine names, rewritten in this order.
RENAMES = {
    r"^(module\.)*(language_model\.)?((encoder|transformer|decoder|embedding)\.)?": "",
    r"(input_(layer)?norm\.|self_attention\.linear_qkv\.layer_norm_)": "attn_norm.",
    r"((post_attention|pre_mlp)_(layer)?norm\.|mlp\.linear_fc1\.layer_norm_)": "mlp_norm.",
    r"(self_)?attention\.(query_key_value|linear_qkv)\.": "qkv.",
    r"(self_)?attention\.(dense|linear_proj)\.": "attn_out.",
    r"mlp\.(dense_h_to_4h|linear_fc1)\.": "mlp_in.",
    r"mlp\.(dense_4h_to_h|linear_fc2)\.": "mlp_out.",
    r"^final_layernorm\.": "final_norm.",
    r"self_attention\.([qk])_layernorm\.": r"\1_norm.",
    r"mlp\.router\.": "router.",
    r"mlp\.experts\.experts\.linear_fc1\.": "experts_in.",
    r"mlp\.experts\.experts\.linear_fc2\.": "experts_out.",
}
# An expert's matrix in a list of MLPs and in Transformer Engine's grouped layers, and all of a GroupedMLP's in one.
EXPERT_LAYOUTS = (
    r"(?P<mlp>.*mlp\.)experts\.local_experts\.(?P<index>\d+)\.linear_fc(?P<fc>[12])\.weight",
    r"(?P<mlp>.*mlp\.)experts\.linear_fc(?P<fc>[12])\.weight(?P<index>\d+)",
    r"(?P<mlp>.*mlp\.)experts\.weight(?P<fc>[12])(?P<index>)",
)
NOT_WEIGHTS = re.compile(r"_extra_state|inv_freq$|^word_embeddings_for_head|^(chained_\d+\.)?optimizer|^rng_state")


@dataclass(frozen=True)
class Piece:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


@dataclass
class Saved:
    file: Path  # the one that holds the arguments
    args: dict[str, Any]
    version: float
    is_core: bool
    split: str
    pieces: dict[str, list[Piece]]  # by tensor rank, with the layers numbered through all stages


def _rename(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _args(state: dict[str, Any]) -> dict[str, Any]:
    args = state.get("args")
    return dict(args if isinstance(args, dict) else getattr(args, "state", None) or {})


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None and not NOT_WEIGHTS.search(prefix + name):
            yield prefix + name, value


def read_ranks(folder: Path) -> Saved:
    """The `torch` format: a file for each tensor rank, pipeline stage and expert rank."""
    names = sorted(path.name for path in folder.iterdir() if re.fullmatch(r"mp_rank_\d+(_\d+)*", path.name))
    first = folder / names[0] / "model_optim_rng.pt"
    head = load(first)
    args, places = _args(head), [[*map(int, name.split("_")[2:]), 0] for name in names]
    ep = args.get("expert_model_parallel_size") or 1
    tp = args.get("tensor_model_parallel_size") or args.get("model_parallel_size") or 1 + max(p[0] for p in places)
    pp = args.get("pipeline_model_parallel_size") or 1 + max(place[1] for place in places)
    if len(names) > (count := tp * pp * ep):
        raise CheckpointError(f"{folder} has {len(names)} mp_rank folders for {count} ranks. Remove other runs'.")
    if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, tp):
        raise UnsupportedError(
            f"{first} splits its experts over other tensor ranks than the rest. "
            "Have Megatron save it again with --ckpt-format torch_dist."
        )
    chunks: dict[tuple[int, int], list[dict[str, Piece]]] = defaultdict(list)
    for stage, rank in itertools.product(range(pp), range(tp)):
        by_chunk = defaultdict(list)
        for part in range(ep):
            file = folder / (f"mp_rank_{rank:02}" + f"_{stage:03}" * (pp > 1) + f"_{part:03}" * (ep > 1)) / first.name
            with understood(file):
                state = head if file == first else load(file)
                if state.get("iteration") != head.get("iteration"):
                    raise CheckpointError(f"{file} is from another iteration than {first}. {RECOPY}")
                if not (keys := [key for key in state if re.fullmatch(r"model\d*", key)]):
                    raise ValueError("it holds no model")
                for key in keys:
                    by_chunk[int(key[5:] or 0)].append(dict(_flatten(state[key])))
        for chunk, states in by_chunk.items():
            chunks[chunk, stage].append(_join_expert_ranks(folder, states))
    pieces: dict[str, list[Piece]] = {}
    layers = 0
    for (_, stage), ranks in sorted(chunks.items()):  # a token passes every stage once for each virtual stage
        if len(ranks) != tp or any(rank.keys() != ranks[0].keys() for rank in ranks):
            raise ValueError(f"the ranks of stage {stage} hold different tensors")
        numbers = sorted({int(found[1]) for key in ranks[0] if (found := re.search(r"layers\.(\d+)\.", key))})
        for key in ranks[0]:
            name = _rename(key)
            if found := re.match(r"layers\.(\d+)\.(.*)", name):
                name = f"layers.{layers + numbers.index(int(found[1]))}.{found[2]}"
            pieces.setdefault(name, [rank[key] for rank in ranks])
        layers += len(numbers)
    is_core = not any("language_model." in key for ranks in chunks.values() for key in ranks[0])
    version = head.get("checkpoint_version", 3 if is_core else 0)
    split = f"tensor split {tp}, pipeline split {pp}" + f", expert split {ep}" * (ep > 1)
    return Saved(first, args, version, is_core, split, pieces)


def _join_expert_ranks(folder: Path, states: list[dict[str, Stored]]) -> dict[str, Piece]:
    """The first one's tensors, with the experts of all stacked as `torch_dist` has them."""
    if any(state.keys() != states[0].keys() for state in states):
        raise ValueError("the expert ranks hold different tensors")
    pieces, stacks = {}, defaultdict[tuple[str, str], dict[int, str]](dict)
    for key, tensor in states[0].items():
        if found := next(filter(None, (re.fullmatch(layout, key) for layout in EXPERT_LAYOUTS)), None):
            stacks[found["mlp"], found["fc"]][int(found["index"] or -1)] = key
        else:
            pieces[key] = Piece(tensor.shape, tensor.dtype, tensor.read)
    for (mlp, fc), keys in stacks.items():
        parts = [state[keys[index]] for state in states for index in sorted(keys)]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"the experts of {mlp[:-1]} differ in shape")
        shape, is_grouped = (len(parts), *parts[0].shape), -1 in keys
        if is_grouped:
            count, hidden = states[0][f"{mlp}router.weight"].shape
            features = len(parts) * parts[0].numel // (count * hidden)
            shape = (count, features, hidden) if fc == "1" else (count, hidden, features)
        read = partial(_stack, folder, shape, parts, is_grouped)
        pieces[f"{mlp}experts.experts.linear_fc{fc}.weight"] = Piece(shape, parts[0].dtype, read)
    return pieces


def _stack(folder: Path, shape: tuple[int, ...], parts: list[Stored], is_transposed: bool) -> Tensor:
    with understood(folder):
        whole = torch.empty(shape, dtype=parts[0].dtype)
        for target, part in zip((whole.mT if is_transposed else whole).chunk(len(parts)), parts, strict=True):
            target.copy_(part.read().reshape(target.shape))
        return whole


def read_distributed(folder: Path) -> Saved:
    """The `torch_dist` format: blocks of whole tensors, with the layers stacked along a first axis."""
    common, index = load(folder / "common.pt"), load_pickle(folder / ".metadata").state
    blocks = defaultdict(list)
    for key, place in index["storage_data"].items():
        if NOT_WEIGHTS.search(key.state["fqn"]):
            continue
        name, start, size = (place.state[field] for field in ("relative_path", "offset", "length"))
        if Path(name).name != name:
            raise CheckpointError(f"{folder / '.metadata'} points outside its folder, at {name}. {RECOPY}")
        if (folder / name).stat().st_size < start + size:
            raise CheckpointError(f"{folder / name} is truncated. {RECOPY}")
        blocks[key.state["fqn"]].append((key.state.get("offset"), folder / name, start, size))
    pieces = {}
    for key, entry in index["state_dict_metadata"].items():
        if NOT_WEIGHTS.search(key) or not entry.name.endswith(".TensorStorageMetadata"):
            continue
        name, shape = _rename(key), entry.state["size"]
        parts = [(corner, load(*place)) for corner, *place in blocks[key]]
        if sum(part.numel for _, part in parts) != math.prod(shape):
            raise ValueError(f"the blocks of {key} do not cover it")
        if re.match(r"layers\.\D", name):
            for layer in range(shape[0]):
                own = [(corner[1:], part) for corner, part in parts if corner[0] == layer]
                pieces[f"layers.{layer}.{name[7:]}"] = [_whole(folder, shape[1:], own)]
        else:
            pieces[name] = [_whole(folder, shape, parts)]
    return Saved(folder / "common.pt", _args(common), 3, True, "torch_dist", pieces)


def _whole(folder: Path, shape: tuple[int, ...], parts: list[tuple[tuple[int, ...], Stored]]) -> Piece:
    return Piece(shape, parts[0][1].dtype, partial(_assemble, folder, shape, parts))


def _assemble(folder: Path, shape: tuple[int, ...], parts: list[tuple[tuple[int, ...], Stored]]) -> Tensor:
    with understood(folder):
        whole = torch.empty(shape, dtype=parts[0][1].dtype)
        for corner, part in parts:
            block, target = part.read().reshape(part.shape[-len(shape) :]), whole
            for axis, start in enumerate(corner):
                target = target.narrow(axis, start, block.shape[axis])
            target.copy_(block)
        return whole
