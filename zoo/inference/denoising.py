"""The methods that keep the ranks in step for a model that is split block by block, and for a pipeline."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zoo import compat, ops
from zoo.errors import InputError, UnsupportedError, unknown_keyword
from zoo.inference import lockstep
from zoo.inference.block_split import FUSE_LORA, BlockSplit, splittable
from zoo.inject.swap import Override, extend
from zoo.parallel import failures, join_world
from zoo.parallel.layers import part_of, total

WEIGHT_NAMES = "_zoo_weight_names"  # on a split model, for each module that holds a chain
MID_CALL = "_zoo_mid_call"  # on an error that has left the other ranks in a sum
FEW_NUMBERS = 256  # such as timesteps or sizes, which are set and not computed
SAME_SEED = "Use the same seed on all ranks, and look for an error on the others."
LOAD_FIRST = "Load an IP-Adapter, or any processor with weights, before init_inference."
REFUSALS = {
    "load_lora_adapter": FUSE_LORA,
    "add_adapter": FUSE_LORA,
    "load_adapter": FUSE_LORA,
    "load_attn_procs": FUSE_LORA,
    "_load_ip_adapter_weights": LOAD_FIRST,
    "fuse_qkv_projections": "zoo has stacked these projections already.",
}
# diffusers passes these on to the models that it holds.
SAVE_DEFAULTS = {"variant": None, "use_flashpack": False, "is_main_process": True, "save_function": None}

_postponed: ContextVar[dict[nn.Module, Any] | None] = ContextVar("zoo_postponed_saves", default=None)


def keep_in_step(model: Any, splits: list[BlockSplit], team: ops.Team) -> None:
    for split in splits:
        names = {chain.module: _weight_names(chain.module) for chain in split.chains}
        vars(split.model).update({lockstep.TEAM: team, WEIGHT_NAMES: names})
        extend(split.model, tuple(pair for pair in MODEL_OVERRIDES if hasattr(type(split.model), pair[0])))
        if not isinstance(split.model, PreTrainedModel):
            extend(split.model, (("forward", agreed_forward),))
            continue
        for entry in map(split.model.get_submodule, split.policy.entries):
            own = {module: found for module, found in names.items() if module in set(entry.modules())}
            vars(entry).update({lockstep.TEAM: team, WEIGHT_NAMES: own})
            extend(entry, (("forward", adapterless_forward), ("forward", lockstep.agreed_forward)))
    for holder in model.modules() if isinstance(model, nn.Module) else ():
        is_outer = isinstance(holder, PreTrainedModel) and lockstep.TEAM not in vars(holder)
        if is_outer and any(map(part_of, holder.modules())):
            vars(holder)[lockstep.TEAM] = team
            extend(holder, (("save_pretrained", lockstep.gathering_save),))
    if not isinstance(model, nn.Module):
        extend(model, (("__call__", agreed_pipeline), ("save_pretrained", saving_pipeline)))


def agreed_forward(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What all ranks compute whole may be rounded differently on each, so the first rank's tensors count."""
    team = vars(model)[lockstep.TEAM]
    with _call(team, type(model).__name__, args, kwargs):
        try:
            args, kwargs = _agreed_inputs(team, (args, kwargs))
            _require_no_adapter(model)
            return compat.map_tensors(lambda x: _first_ranks(team, x), original(model, *args, **kwargs))
        except Exception as error:
            setattr(error, MID_CALL, True)
            raise


def adapterless_forward(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    _require_no_adapter(model)
    return original(model, *args, **kwargs)


@contextmanager
def _call(team: ops.Team, what: str, *arguments: Any) -> Iterator[None]:
    def outline(x: Tensor) -> Any:
        return (*x.shape, str(x.dtype)) if _is_computed(x) else x

    with ExitStack() as stack:
        try:
            stack.enter_context(team.call(what, lambda: lockstep.digest(compat.map_tensors(outline, arguments))))
        except InputError as error:
            raise InputError(f"{error} {SAME_SEED}") from None
        yield


def _is_computed(x: Tensor) -> bool:
    return x.dtype in ops.DTYPES and x.numel() > FEW_NUMBERS


def _first_ranks(team: ops.Team, x: Tensor) -> Tensor:
    """As a sum with zeros, which unlike a broadcast notices that a rank has left the call."""
    return total(team, torch.zeros_like(x) if team.rank else x.detach()) if x.dtype in ops.DTYPES else x


def _agreed_inputs(team: ops.Team, inputs: Any) -> Any:
    pairs = [(x, _first_ranks(team, x)) for x in compat.tensors_in(inputs) if _is_computed(x)]
    unequal = [(own, first) for own, first in pairs if not torch.equal(own, first)]
    if team.largest(not all(itertools.starmap(_differ_by_rounding, unequal)))[0]:
        raise InputError(
            "The ranks that share this model were given different tensors, such as latents or prompts. "
            "Use the same seed and inputs on all ranks."
        )
    firsts = {id(own): first for own, first in unequal}
    return compat.map_tensors(lambda x: firsts.get(id(x), x), inputs) if firsts else inputs


def _differ_by_rounding(own: Tensor, first: Tensor) -> bool:
    a, b = (x.detach().double().nan_to_num(0, 0, 0) for x in (own, first))
    allowed = max(1e-4, 4 * torch.finfo(own.dtype).eps) * b.norm()
    return torch.equal(own.isfinite(), first.isfinite()) and bool(torch.dist(a, b) <= allowed)


def _weight_names(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters()]


def _require_no_adapter(model: nn.Module) -> None:
    """PEFT's functions and `set_attn_processor` get past the methods that are refused."""
    for module, names in vars(model)[WEIGHT_NAMES].items():
        if (now := _weight_names(module)) != names:
            raise UnsupportedError(
                f"A split {type(module).__name__} has been given weights that are not split, such as "
                f"{min(set(now) ^ set(names), default=now[0])}. Unload them. {FUSE_LORA} {LOAD_FIRST}"
            )


def _refusal(name: str, advice: str) -> Override:
    def refuse(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(f"This model is split over ranks, so {name.lstrip('_')} cannot change it. {advice}")

    return name, refuse


def agreed_pipeline(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Without a generator, all ranks draw as the first does. Each call of a split model is checked by itself."""
    if not (models := _split_models(pipeline)):
        return original(pipeline, *args, **kwargs)
    team = vars(models[0])[lockstep.TEAM]
    with _call(team, type(pipeline).__name__, args, kwargs):
        pass
    with lockstep.first_ranks_generators(team, next(models[0].parameters()).device):
        try:
            result = original(pipeline, *args, **kwargs)
        except Exception as error:
            if not (hasattr(error, MID_CALL) or failures.lost_contact(error)):
                _leave(team)
            raise
    _leave(team)
    return result


def _leave(team: ops.Team) -> None:
    """A rank that goes on to another step finds that the calls differ, raises, and so comes here too."""
    while True:
        with suppress(InputError), team.call("the end of a pipeline", str):
            return


def _split_models(pipeline: Any) -> list[nn.Module]:
    return [model for _, model, _ in splittable(pipeline) if WEIGHT_NAMES in vars(model)]


def saving_model(
    original: Callable[..., Any], model: nn.Module, /, save_directory: Any, *args: Any, **options: Any
) -> None:
    if (postponed := _postponed.get()) is not None:
        postponed[model] = save_directory
        return
    with join_world(next(model.parameters()).device).together():
        _require_no_adapter(model)
    options = {name: value for name, value in options.items() if (name, value) not in SAVE_DEFAULTS.items()}
    lockstep.gathering_save(original, model, save_directory, *args, **options)


def saving_pipeline(original: Callable[..., Any], pipeline: Any, /, save_directory: Any, **options: Any) -> None:
    """All ranks of the job call it. Rank 0 writes what is whole, and so learns where the split models go."""
    if not (models := _split_models(pipeline)):
        original(pipeline, save_directory, **options)
        return
    world, folders = join_world(next(models[0].parameters()).device), dict[nn.Module, Any]()
    with world.together(), ExitStack() as stack:
        for name in options.keys() - {"safe_serialization", "max_shard_size"}:
            raise unknown_keyword("save_pretrained", name, ["max_shard_size"])
        stack.callback(_postponed.reset, _postponed.set(folders))
        if world.rank == 0:
            original(pipeline, save_directory, **options)
    for model, folder in zip(models, world.gather([folders.get(model) for model in models])[0], strict=True):
        if folder is not None:
            saving_model(original, model, folder, options.get("max_shard_size") or "2GB")


MODEL_OVERRIDES: tuple[Override, ...] = (
    ("save_pretrained", saving_model),
    *itertools.starmap(_refusal, REFUSALS.items()),
)
