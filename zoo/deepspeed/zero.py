"""`deepspeed.zero`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from zoo.compat.load_hooks import loading_whole_weights
from zoo.deepspeed import parameters, refusals
from zoo.deepspeed.comm import init_distributed
from zoo.deepspeed.parameters import Parameters
from zoo.deepspeed.stand_in import showing
from zoo.errors import InputError, UnsupportedError
from zoo.parallel import World, join_world

__all__ = ["GatheredParameters", "Init"]
__getattr__ = refusals.for_module(__name__)

# The keywords of Init that tune how it would shard, and those that would change results.
_INIT_HINTS = """mem_efficient_linear remote_device pin_memory config_dict_or_path config dtype param_swapper
    tensor_overrides"""
INIT_HINTS = frozenset(_INIT_HINTS.split())
_INIT_REFUSED = """data_parallel_group mpu zero_param_parallel_group sequence_data_parallel_group
    zero_quantized_weights zero_quantized_nontrainable_weights"""
INIT_REFUSED = frozenset(_INIT_REFUSED.split())


class Init:
    """The model is built whole, as without this, and `initialize` shards it."""

    def __init__(self, module: nn.Module | None = None, *, enabled: bool = True, **options: Any) -> None:
        refusals.refuse_unknown("zero.Init", options, ["module", "enabled", *INIT_HINTS, *INIT_REFUSED])
        if not enabled:
            return
        for name in sorted(INIT_REFUSED):
            refusals.refuse_keyword("zero.Init", name, options.get(name), "Leave it out; the config sets the layout.")
        init_distributed()
        refusals.tell(
            "zero.Init saves no memory in zoo: each rank builds the whole model, and initialize shards it. "
            "For a model that does not fit, pass its name or folder to initialize as the model.",
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Inside, `params` are whole. At the end they take the values that `modifier_rank` has left in them."""
    owned: dict[Parameters, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    loose = []
    for parameter in dict.fromkeys([params] if isinstance(params, Tensor) else params) if enabled else ():
        if found := parameters.find(parameter):
            owned[found[0]][found[1]].append(parameter)
        else:
            loose.append(parameter)
    with ExitStack() as stack:
        if loose and modifier_rank is not None and dist.is_initialized():
            stack.enter_context(_shared_afterwards(loose, modifier_rank))
        for known, holders in owned.items():
            if modifier_rank is not None or known.engine.settings.stage == 3:  # or there is nothing to wait for
                stack.enter_context(_gathered(known, holders, modifier_rank))
        yield


@contextmanager
def _shared_afterwards(weights: list[Tensor], source: int) -> Iterator[None]:
    """Before `initialize`, each rank has its own whole weights."""
    world = join_world()
    _require_same(world, [tuple(weight.shape) for weight in weights], source)
    with world.together():
        yield
    for weight in weights:
        weight.data = _from_rank(source, weight.data, world).to(weight.device)


@contextmanager
def _gathered(known: Parameters, holders: dict[str, list[Tensor]], source: int | None) -> Iterator[None]:
    engine, zero, world = known.engine, known.zero, known.zero.layout.world
    if zero.layout.mesh is not None:
        raise UnsupportedError(
            "GatheredParameters works under ZeRO alone, and this model is split in other ways too. "
            "Use engine.full_parameter(name) and engine.set_full_parameter(name, value)."
        )
    for name in holders:
        known.require_closed(f"Gathering {name} again", name)
    zero.meet()
    _require_same(world, list(holders), source)
    wholes, edited = dict[str, Tensor](), dict[str, Tensor]()
    with ExitStack() as stack:
        for name, objects in holders.items():
            whole = shown = engine.module.get_parameter(name)
            if isinstance(shown, DTensor):
                whole = stack.enter_context(_whole_copy(known, name, shown.requires_grad))
            for holder in (shown, *objects):
                stack.enter_context(showing(holder, whole))
            stack.callback(setattr, whole, "data", whole.data)  # ZeRO fills that memory, whatever a script assigns
            wholes[name] = whole
        if known.gathered:
            stack.enter_context(engine.module.register_forward_pre_hook(lambda *_: known.require_unedited()))
        if source is None:
            yield
            return
        stack.enter_context(loading_whole_weights(engine.module))
        shapes = {name: whole.shape for name, whole in wholes.items()}
        with world.together():
            try:
                yield
            finally:
                zero.meet()
            for name, whole in wholes.items() if world.rank == source else ():
                if whole.shape != shapes[name]:
                    raise InputError(f"{name} was given another shape. Resize a weight before initialize.")
                edited[name] = whole.data
    for name in holders:
        master, whole = engine.full_parameter(name), wholes.pop(name)
        value = edited.pop(name, whole.data).to(master.device, whole.dtype)
        if value.dtype != master.dtype:  # a copy in the compute type, so what was left alone keeps its digits
            value = torch.where(value == master.to(value.dtype), master, value)
        engine.set_full_parameter(name, _from_rank(source, value, world))


@contextmanager
def _whole_copy(known: Parameters, name: str, requires_grad: bool) -> Iterator[Tensor]:
    whole = nn.Parameter(known.engine.full_parameter(name), requires_grad)
    if requires_grad:
        whole.register_hook(partial(_refuse_gradient, name))
    before = _checksum(whole)
    known.gathered[name] = lambda: not torch.equal(_checksum(whole), before)
    try:
        yield whole
    finally:
        del known.gathered[name]


def _checksum(weight: Tensor) -> Tensor:
    """Versions do not count edits of `.data`. Integers may overflow, and are summed without a wider copy."""
    bits = weight.detach().flatten().view(torch.int32 if weight.element_size() == 4 else torch.uint8)
    return torch.stack([piece.sum(dtype=torch.int64) for piece in bits.split(1 << 22)]).cpu()


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    raise UnsupportedError(
        f"The loss depends on the copy of {name} that GatheredParameters made, which takes no gradient. Detach it, or "
        "name a module that holds both the weight and its use in zero_optimization.leaf_module."
    )


def _require_same(world: World, weights: list[Any], source: int | None) -> None:
    world.require_same({"the parameters of GatheredParameters": weights, "modifier_rank": source})
    if source is not None and source not in range(world.size):
        raise InputError(f"modifier_rank is {source!r}. Pass a rank from 0 to {world.size - 1}.")


def _from_rank(source: int, value: Tensor, world: World) -> Tensor:
    value = value.to(world.device).contiguous()
    if world.size > 1 and value.numel():
        with world.guard():
            dist.broadcast(value.view(-1).view(torch.uint8), source, world.group)
    return value
