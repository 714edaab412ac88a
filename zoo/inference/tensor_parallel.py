"""Splits a model over ranks: all of them agree, plan, take their parts, and probe."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from zoo import compat, ops
from zoo.checkpoint import StoredWeights, open_or_load
from zoo.checkpoint.coded import Coded, give_codes
from zoo.checkpoint.load import loading
from zoo.compat import pretrained
from zoo.errors import InputError, UnsupportedError, ZooWarning
from zoo.inference import denoising, lockstep
from zoo.inference.block_split import plan_blocks, splittable
from zoo.inference.quantized_io import find_codes, override_saving
from zoo.inference.seq2seq_split import add_seq2seq, forgo_graphs, keep_local, seq2seq_chains
from zoo.inject.blocks.plan import place_blocks
from zoo.inject.blocks.state import FUSION, fusion_of
from zoo.inject.install import RECORD, STRICT_ADVICE, uninject
from zoo.inject.match import find_matches, join, parts_of
from zoo.inject.placement import allocate
from zoo.inject.undo import undone_on_error
from zoo.ops.quantized import Quantized, memory_of
from zoo.parallel import World
from zoo.parallel.layers import Part, attach, part_of
from zoo.parallel.teams import join_team
from zoo.policies.decoder import count_blocks
from zoo.policies.reader import Reader
from zoo.policies.seq2seq import Seq2SeqPolicy
from zoo.policies.sharding import ShardPlan, add_policy, plan_by_styles

PROBE_TOKENS = 8
MUST_PASS = "A split model must pass, so use tp_size=1."


def split_model(model: Any, world: World, options: dict[str, Any], inject: Callable[..., None]) -> Any:
    """`options` are those of `init_inference`. `inject` fuses what is on this rank."""
    with world.together():
        backend = ops.select_backend(world.device)
    # Other kernels would round otherwise, and pick other tokens now and then.
    world.require_same(options | {"the back end": backend.detail if backend.name == "cpu" else backend.name})
    team, stored = join_team(world, options["tp_size"]), None
    with world.together():
        if isinstance(model, (str, os.PathLike)):
            model, stored = open_or_load(model, options["revision"], options["trust_remote_code"])
        if stored and options["dtype"]:
            _cast_empty(model, options["dtype"])
        described = _describe(model, stored)
    world.require_same(described)
    if goes_by_blocks(model, options["tp_plan"]):
        _split_blocks(model, stored, world, team, options, inject)
        return model
    with undone_on_error(model):
        with world.together():
            _make_plain(model)
            plan, is_fused = choose_plan(model, options["tp_plan"], team.size)
            chains = seq2seq_chains(model) if is_fused else []
            _take_codes(model, find_codes(model, stored, options["quantize"]), plan, team, stored, world)
            _take_parts(model, plan, team, stored, world)
            keep_local(chains)
        with world.together(), team.call("init_inference", str), warnings.catch_warnings():
            if not is_fused and (world.rank or options["tp_plan"]):
                warnings.simplefilter("ignore", ZooWarning)
            try:
                # A recording would hide what `_keep_features_local` changes.
                how = {"strict": is_fused or options["strict"], "graph": is_fused and options["graph"]}
                inject(model, dtype=None if stored else options["dtype"], **how)
            except UnsupportedError as error:
                reason = f"{str(error).partition(STRICT_ADVICE)[0]} {MUST_PASS}" if is_fused else str(error)
                raise UnsupportedError(reason) from error
            _keep_features_local(model, plan, world.device)
            forgo_graphs(model)
        override_saving(model)
        lockstep.keep_in_step(model, team)
    return model


def goes_by_blocks(model: Any, styles: dict[str, str] | None) -> bool:
    if not isinstance(model, nn.Module):
        return True
    if compat.is_from_diffusers(model, "ModelMixin"):
        return styles is None or bool(splittable(model))
    configs = (module.config for module in model.modules() if isinstance(module, PreTrainedModel))
    has_other_plan = any(find_matches(model, {})) or any(config.base_model_tp_plan for config in configs)
    return styles is None and bool(splittable(model)) and not has_other_plan


def _split_blocks(
    model: Any,
    stored: StoredWeights | None,
    world: World,
    team: ops.Team,
    options: dict[str, Any],
    inject: Callable[..., None],
) -> None:
    """For an encoder, a diffusion model or a pipeline. What has no chains stays whole, and is fused as on one rank."""
    names = {id(parameter): name for name, parameter in model.named_parameters()} if stored else {}

    def read(weight: Tensor) -> Tensor:
        if weight in codes:
            return codes[weight].read()
        return stored.read(names[id(weight)]).to(dtype or weight.dtype) if stored else weight.detach()

    dtype = options["dtype"]
    with ExitStack() as undo:
        for part in parts_of(model).values():
            undo.enter_context(undone_on_error(part))
        with world.together():
            if options["tp_plan"] is not None:
                raise InputError("zoo splits this model's attention and feed-forward layers. Leave tp_plan out.")
            _make_plain(model)
            splits, codes = plan_blocks(model, team.size), find_codes(model, stored, options["quantize"])
            checks = [(split, split.results(world.device, read)) for split in splits if options["verify"]]
        # A hook or a processor keeps a layer whole.
        world.require_same(
            {f"the split layers of {x.path or 'the model'}": sorted(x.plan.parameters(x.model)) for x in splits}
        )
        with world.together():
            plan = ShardPlan(team.size, {layer: how for x in splits for layer, how in x.plan.layers.items()})
            _take_codes(model, codes, plan, team, stored, world)
            if stored:
                _take_parts(model, plan, team, stored, world, is_local=True)
            for split in splits:
                if not stored:
                    _take_parts(split.model, split.plan, team, None, world, is_local=True)
                for chain in split.chains:
                    chain.shrink()
        with world.together(), team.call("init_inference", str):
            found = [split.results(world.device) for split, _ in checks]
        with world.together():
            for (split, expected), results in zip(checks, found, strict=True):
                split.require_same(results, expected)
            _inject_or_refuse(model, inject, None if stored else dtype, options["strict"])
    for split in splits:
        fusion = vars(split.model)[FUSION]
        fusion.team = team
        for layer_part in filter(None, map(part_of, split.plan.layers)):
            layer_part.backend_on = fusion.backend_on
    override_saving(model)
    denoising.keep_in_step(model, splits, team)
    for part in parts_of(model).values():  # only now does nothing else hold the old weights
        if any(map(fusion_of, part.modules())):
            place_blocks(part, huge_pages=True)


def _inject_or_refuse(model: Any, inject: Callable[..., None], dtype: torch.dtype | None, strict: bool) -> None:
    """A user's processor or an unknown component is only warned of, as on one rank. A failed probe raises."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        inject(model, dtype=dtype, strict=strict)
    for module in (module for part in parts_of(model).values() for module in part.modules()):
        if (fusion := fusion_of(module)) and (fault := fusion.failed_probe()):
            raise UnsupportedError(f"The probe found that {fault}. {MUST_PASS}")
    for warning in caught:
        warnings.warn(warning.message, stacklevel=5)


def _cast_empty(model: Any, dtype: torch.dtype) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not pretrained.stays_float32(model, name, dtype):
            parameter.data = parameter.data.to(dtype)
    model.config.dtype = dtype


def _make_plain(model: Any) -> None:
    if any(RECORD in vars(module) for part in parts_of(model).values() for module in part.modules()):
        for part in parts_of(model).values():
            uninject(part)


def _describe(model: Any, stored: StoredWeights | None) -> dict[str, Any]:
    def sample(name: str, parameter: Tensor) -> Tensor:
        rows = stored.tensors[name].sample() if stored and parameter.is_meta else memory_of(parameter).detach()
        return torch.atleast_1d(rows)[:1]

    described: dict[str, Any] = {
        f"the weight {name}": (
            tuple(p.shape),
            p.dtype,
            lockstep.digest(sample(name, p)).split()[-1] if p.numel() else None,
        )
        for prefix, part in parts_of(model).items()
        for name, p in part.named_parameters(prefix)
    }
    for path, part, _ in splittable(model):
        config: Any = part.config
        config = config.to_dict() if isinstance(part, PreTrainedModel) else config
        described |= {join(path, "config", name): repr(config[name]) for name in config if name[0] != "_"}
    if isinstance(model, PreTrainedModel):
        described |= {f"config.{name}": repr(value) for name, value in model.config.to_dict().items() if name[0] != "_"}
        described["the attention implementation"] = compat.attention_implementation(model.config)
    return described


def choose_plan(model: nn.Module, styles: dict[str, str] | None, size: int) -> tuple[ShardPlan, bool]:
    """The plan, and whether it is a policy's."""
    plan, matches = ShardPlan(size), list(find_matches(model, {}))
    try:
        policies = [match.policy(match.backbone.config) for match in matches]
        for match, policy in zip(matches, policies, strict=True):
            count_blocks(policy, Reader(match.backbone))
    except UnsupportedError:
        matches = []
    if not matches:
        return plan_by_styles(model, styles, size), False
    if styles is not None:
        raise InputError(f"{matches[0].policy.__name__} splits this model, and fuses it. Leave tp_plan out.")
    for match, policy in zip(matches, policies, strict=True):
        if isinstance(policy, Seq2SeqPolicy):
            add_seq2seq(plan, match, seq2seq_chains(match.root))
        else:
            add_policy(plan, policy, match.backbone, None if match.nested else match.root)
    return plan, True


def _take_codes(
    model: Any,
    codes: dict[Tensor, Coded],
    plan: ShardPlan,
    team: ops.Team,
    stored: StoredWeights | None,
    world: World,
) -> None:
    """This rank's part of each weight in `codes`, in the groups of the whole matrix."""
    for part in parts_of(model).values() if codes else ():
        with loading(stored.name) if stored else nullcontext():
            give_codes(part, codes, world.device, plan.parameters(part), team.rank, bool(stored) and world.rank == 0)


def _take_parts(
    model: nn.Module,
    plan: ShardPlan,
    team: ops.Team,
    stored: StoredWeights | None,
    world: World,
    is_local: bool = False,
) -> None:
    splits = plan.parameters(model)
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Quantized):
            parameter.grad = None
            parameter.data = splits[name].take(parameter.data, team.rank) if name in splits else parameter.data
    if stored is not None:
        allocate(model, world.device)
        stored.fill(model, world.device, splits, team.rank, progress=world.rank == 0)
    for layer, (role, split) in plan.layers.items():
        attach(layer, Part(team, role, split, is_local))


@torch.no_grad()
def _keep_features_local(model: Any, plan: ShardPlan, device: torch.device) -> None:
    """Gathering features is right in any model. Each kind of chain does without, if that gives the same."""
    if not (isinstance(model, PreTrainedModel) and plan.chains) or model.main_input_name != "input_ids":
        return
    ids = torch.arange(3, 3 + 2 * PROBE_TOKENS, device=device).view(2, -1) % model.config.get_text_config().vocab_size
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})}
    try:
        expected = model(**inputs)[0]
    except Exception as error:
        raise UnsupportedError(
            f"Split by this plan, the model does not run ({error}). Pass another tp_plan."
        ) from error
    allowed = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * expected.float().norm()
    for chain in plan.chains.values():
        parts = list(filter(None, map(part_of, chain)))
        for part in parts:
            part.is_local = True
        try:
            is_same = bool(torch.dist(model(**inputs)[0].float(), expected.float()) <= allowed)
        except RuntimeError:  # on all ranks alike, as a chain is split evenly
            is_same = False
        is_same = not parts[0].team.largest(not is_same)[0]
        for part in parts:
            part.is_local = is_same
