"""The entry point."""

import functools
import inspect
import os
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.checkpoint import StoredWeights, open_or_load
from zoo.errors import ArgumentError, InputError, UnsupportedError, ZooWarning, unknown_keyword
from zoo.inference.api import choose_world
from zoo.inject.install import RECORD, TRAINING, require_unquantized, revert
from zoo.inject.match import unfused_messages
from zoo.inject.report import Report
from zoo.inject.undo import undone_on_error
from zoo.observe import cap
from zoo.ops.training import Kernels, kernels_for
from zoo.parallel import World
from zoo.parallel.holdings import holdings_of
from zoo.parallel.layers import part_of
from zoo.parallel.layout import Layout
from zoo.training import masters
from zoo.training.config import OVERRIDES, Settings, read_settings
from zoo.training.distribute import distribute
from zoo.training.engine import Engine
from zoo.training.fusion.layer_drop import LayerDrop
from zoo.training.fusion.plan import install, plan_fusion
from zoo.training.fusion.state import Training
from zoo.training.offload.activations import ActivationOffload
from zoo.training.optimizer import build_optimizer, check_choices, choose_decay, choose_scheduler, rebind
from zoo.training.parallel.fit import require_fit, require_fit_by_config
from zoo.training.parallel.placement import check_optimizer, place, require_fused
from zoo.training.scaler import LossScaler
from zoo.training.selfcheck import trusted_kernels
from zoo.training.update import Updater
from zoo.training.zero import find_units


def init_training(
    model: Any,
    config: dict[str, Any] | str | os.PathLike[str] | None = None,
    *,
    optimizer: Any = None,
    lr_scheduler: Any = None,
    device: torch.device | str | int | None = None,
    verify: bool = True,
    strict: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **overrides: Any,
) -> Engine:
    """Readies `model` for training on fused kernels, in place, shared among the ranks of this job.

    Args:
        model: Any torch module, or a hub name or folder, which each rank loads only its shard of.
        config: A dict or a file, in DeepSpeed's schema.
        optimizer: Your own: an instance, or a callable that takes the parameters.
        lr_scheduler: Your own: an instance, or a callable that takes the optimizer.
        device: By default the GPU that the model is on, else this rank's GPU, else the CPU.
        verify: Probe the fused blocks against the original ones, and keep the original if they differ.
        strict: Raise instead of leaving something unfused.
        revision, trust_remote_code: As in `from_pretrained`, for a hub name or folder.
        overrides: They win over the config: zero_stage, dtype, lr, weight_decay, gradient_accumulation_steps,
            micro_batch_size, gradient_clipping, offload_optimizer, offload_params, activation_checkpointing,
            decay_norms_and_biases, shard_size, total_steps, keep_checkpoints, async_checkpoints, tp_size, sp_size,
            pp_size, ep_size, pp_chunks, pp_cuts, mlp_tile_size, offload_activations and offload_folder.
    """
    for name in overrides.keys() - set(OVERRIDES):
        raise unknown_keyword("init_training", name, (*inspect.signature(init_training).parameters, *OVERRIDES))
    world = choose_world(device, model)
    with world.together():
        settings = read_settings(config, overrides, world.size)
        cap.apply(world.device, settings.memory_limit)
        require_fit_by_config(model, revision, trust_remote_code, settings, world.size)
        model, stored = _open(model, revision, trust_remote_code)
    if settings.hints and world.rank == 0:
        message = f"These config keys are tuning hints, and have no effect in zoo: {', '.join(settings.hints)}."
        warnings.warn(message, stacklevel=2)
    with undone_on_error(model), world.guard():
        with world.together():
            earlier = _release(model)
            masters.check_parameters(model, is_empty=stored is not None)
            check_choices(model, settings, optimizer, lr_scheduler)
            placement = require_fit(model, settings, world.size)
        dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
        dtypes |= {name: dtype for name, dtype in earlier.items() if name in dtypes}
        dtype = settings.dtype or masters.own_dtype(model, dtypes)
        _require_alike(model, settings, dtype, world)
        kernels, layout = trusted_kernels(world.device, dtype, verify), Layout.of(world, settings.sizes)
        layer_drop = LayerDrop(spec.theta, spec.gamma) if (spec := settings.layer_drop) else None
        report, checkpointing = Report(kernels.name, tp_size=settings.sizes.tp), settings.activation_checkpointing
        training = Training(kernels, report, checkpointing, dtypes, layout, layer_drop, settings.mlp_tile_size)
        with world.together():
            training.activations = ActivationOffload.of(settings, world.device)
        units = _fuse(model, training, settings, dtype, world, stored, verify, strict)

        before = dict(model.named_parameters())
        if layout.mesh is not None:
            place(model, placement, layout, training)
        start_zero = distribute(model, units, settings, dtype, layout, stored)
        successors: dict[Tensor, Tensor] = {old: model.get_parameter(name) for name, old in before.items()}

        @functools.cache
        def kernels_on(device: torch.device) -> Kernels:  # offloaded shards are updated on the CPU
            is_offload = device.type != world.device.type
            return kernels_for(ops.select_backend(device, is_offload=True)) if is_offload else kernels

        with world.together():
            built = build_optimizer(model, settings, optimizer, kernels_on)
            check_optimizer(built, settings.sizes)
            scheduler = choose_scheduler(settings, lr_scheduler, built)
            decay = choose_decay(model, settings, built)
        zero = start_zero(training.count)
        training.announce, training.entering = zero.announce, zero.entering
        scaler = LossScaler(settings.loss_scaling if dtype == torch.float16 else None)
        updater = Updater(built, scheduler, scaler, settings, model, layout, kernels_on, decay)
        engine = Engine(zero, updater, dtype, dtypes)
        if built is optimizer:
            rebind(built, successors, model)
    return engine.train()


def _open(model: Any, revision: str | None, trust_remote_code: bool) -> tuple[nn.Module, StoredWeights | None]:
    if isinstance(model, nn.Module):
        if revision is not None:
            raise InputError("revision applies to a hub name, but this model is loaded already. Leave it out.")
        if any(compat.is_sharded(module) or part_of(module) or holdings_of(module) for module in model.modules()):
            raise InputError("This model is sharded already. Load it again, or resume from a checkpoint.")
        require_unquantized(model, "trained")
        return model, None
    if compat.is_from_diffusers(model, "DiffusionPipeline"):
        raise ArgumentError("init_training() trains a model, not a pipeline. Pass a part of it, such as pipe.unet.")
    if not isinstance(model, (str, os.PathLike)):
        raise ArgumentError(f"init_training() takes a torch module, hub name or folder, not a {type(model).__name__}.")
    opened, stored = open_or_load(model, revision, trust_remote_code, takes_pipeline=False)
    if stored and stored.scheme:
        raise UnsupportedError(f"{model} is quantized to {stored.scheme}, and cannot be trained. Train the original.")
    require_unquantized(opened, "trained")
    return opened, stored


def _release(model: nn.Module) -> dict[str, torch.dtype]:
    """Undoes an earlier call of either entry point. Returns the types that the weights had before one of training."""
    earlier = vars(model).get(TRAINING)
    if any(vars(module).keys() & {RECORD, TRAINING} for module in model.modules()):
        revert(model)
    return earlier.dtypes if earlier else {}


def _require_alike(model: nn.Module, settings: Settings, dtype: torch.dtype, world: World) -> None:
    """Ranks that differ here would wait for each other for ever."""
    mine = {f"the parameter {name}": (tuple(p.shape), p.dtype, p.requires_grad) for name, p in model.named_parameters()}
    mine |= {f"the buffer {name}": (tuple(b.shape), b.dtype) for name, b in model.named_buffers()}  # type: ignore[misc]
    shared = {name: value for name, value in vars(settings).items() if name not in ("watch", "memory_limit", "hints")}
    world.require_same(mine | shared | {"dtype": dtype})


def _fuse(
    model: nn.Module,
    training: Training,
    settings: Settings,
    dtype: torch.dtype,
    world: World,
    stored: StoredWeights | None,
    verify: bool,
    strict: bool,
) -> list[nn.Module]:
    """Returns the model's units."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def read(parameter: Tensor) -> Tensor:
        return stored.read(names[id(parameter)]) if stored and parameter.is_meta else parameter.detach()

    plan = plan_fusion(model, training, dtype, world, read if verify else None)
    for path, message in unfused_messages(model, plan.skipped).items():
        if strict:
            raise UnsupportedError(f"{message} Pass strict=False to train it on its original code.")
        if world.rank == 0 and path in plan.refused:
            warnings.warn(message, ZooWarning, stacklevel=3)
    if settings.layer_drop and not plan.called:
        reasons = "".join(f" ({reason})" for reason in list(plan.skipped.values())[:1])
        raise UnsupportedError(
            f"progressive_layer_drop works on the blocks of a fused decoder, and this model has none{reasons}. "
            "Switch it off."
        )
    require_fused(settings, plan.skipped, bool(plan.called))
    units = find_units(model, plan.units(), settings)
    by_blocks = [
        name for name in ("activation_checkpointing", "offload_activations") if getattr(settings, name) != "none"
    ]
    if by_blocks and not units:
        raise UnsupportedError(
            f"{by_blocks[0]} found no blocks to work on. Keep them in an nn.ModuleList, "
            "or name their class in zero_optimization.leaf_module."
        )
    install(model, plan, units, training)
    return units
