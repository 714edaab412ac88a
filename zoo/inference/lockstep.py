"""The methods that keep the ranks of a split model in step: one input, one random stream, one decision to stop."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor, nn

from zoo import checkpoint, compat, ops
from zoo.errors import UnsupportedError, unknown_keyword
from zoo.inject.quantizing import scheme_of
from zoo.inject.swap import Override, extend
from zoo.inject.watch import find_obstacle
from zoo.parallel import join_world
from zoo.parallel.layers import part_of

TEAM = "_zoo_team"
SAMPLED_ELEMENTS = 1 << 16
DETERMINISTIC = (hf.MaxLengthCriteria, hf.EosTokenCriteria, hf.StopStringCriteria)


def overrides_for(model: nn.Module) -> tuple[Override, ...]:
    methods = {
        "forward": agreed_forward,
        "generate": agreed_generate,
        compat.CRITERIA_METHOD: agreed_criteria,
        "save_pretrained": gathering_save,
        "resize_token_embeddings": refused_resize,
    }
    return tuple((name, method) for name, method in methods.items() if hasattr(type(model), name))


def keep_in_step(model: nn.Module, team: ops.Team) -> None:
    vars(model)[TEAM] = team
    extend(model, overrides_for(model))


def digest(value: Any) -> str:
    """What of an argument must be the same on all ranks."""
    if isinstance(value, Tensor):
        flat = value.detach().flatten()
        sample = flat[:: max(1, len(flat) // SAMPLED_ELEMENTS)] if flat.is_floating_point() else flat
        return f"{tuple(value.shape)} {zlib.crc32(sample.cpu().double().numpy().tobytes())}"
    if isinstance(value, Mapping):
        return str(sorted((str(k), digest(v)) for k, v in value.items() if k != "streamer" and v is not None))
    if isinstance(value, (list, tuple)):
        return str([digest(item) for item in value])
    if isinstance(value, hf.Cache):
        return f"{type(value).__name__} {value.get_seq_length()}"
    return repr(value) if isinstance(value, (int, float, str, hf.GenerationConfig)) else type(value).__name__


def _call(model: Any, what: str, *arguments: Any) -> Any:
    def describe() -> str:
        # These decide between the fused code and the original, whose sums differ.
        path = bool(find_obstacle(model.named_modules())), compat.ambient_mode(next(model.parameters()).device)
        return digest([*path, *arguments])

    return vars(model)[TEAM].call(what, describe)


def agreed_forward(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _call(model, "forward", args, kwargs):
        config = getattr(model, "config", None)
        wants_weights = kwargs.get("output_attentions") or getattr(config, "output_attentions", False)
        if wants_weights and any(part.is_local for part in map(part_of, model.modules()) if part):
            raise UnsupportedError("Each rank has only some of the heads, so output_attentions would lack the others.")
        return original(model, *args, **kwargs)


def agreed_generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _call(model, "generate", args, kwargs, getattr(model, "generation_config", None))
    with call, first_ranks_generators(vars(model)[TEAM], next(model.parameters()).device):
        return original(model, *args, **kwargs)


def default_generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's, and a GPU's own."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@contextmanager
def first_ranks_generators(team: ops.Team, device: torch.device) -> Iterator[None]:
    """All draw as the team's first rank does. Those that had other streams get them back afterwards."""
    replaced = []
    for generator in default_generators(device):
        own = generator.get_state()
        with team.guard():
            dist.broadcast(first := own.clone(), group=team.group, group_src=0)
        if not torch.equal(first, own):
            replaced.append((generator, own))
            generator.set_state(first)
    try:
        yield
    finally:
        for generator, state in replaced:
            generator.set_state(state)


class Agreed(hf.StoppingCriteria):
    """Stops a row on all ranks once a criterion stops it on any, as a clock or a user's code may tell them apart."""

    def __init__(self, criterion: Any, largest: Callable[..., list[int]]) -> None:
        self._criterion, self._largest = criterion, largest

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_criterion"), name)

    def __call__(self, input_ids: Tensor, scores: Any, **options: Any) -> Tensor:
        stops = torch.as_tensor(self._criterion(input_ids, scores, **options)).expand(len(input_ids))
        return torch.tensor(self._largest(*stops.tolist()), dtype=torch.bool, device=input_ids.device)


def agreed_criteria(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return agreeing(original(model, *args, **kwargs), vars(model)[TEAM].largest)


def agreeing(criteria: Any, largest: Callable[..., list[int]]) -> Any:
    return hf.StoppingCriteriaList(c if type(c) in DETERMINISTIC else Agreed(c, largest) for c in criteria)


def gathering_save(
    original: Callable[..., Any],
    model: nn.Module,
    /,
    save_directory: Any,
    max_shard_size: int | str = "2GB",
    **others: Any,
) -> None:
    """All ranks of the job call it, and rank 0 writes."""
    for name in others.keys() - {"safe_serialization"}:
        raise unknown_keyword("save_pretrained", name, ["max_shard_size"])
    with _call(model, "save_pretrained"):
        world = join_world(next(model.parameters()).device)
        checkpoint.save_pretrained(model, save_directory, world, {}, max_shard_size, scheme_of(model))


def refused_resize(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("The embedding is split over ranks. Resize it before init_inference.")
