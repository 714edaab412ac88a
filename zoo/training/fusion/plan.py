"""Decides what trains fused, changing nothing, and then installs that."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.pytorch_utils import Conv1D

from zoo import ops
from zoo.errors import UnsupportedError
from zoo.inference import nested
from zoo.inference.forward import checked_forward
from zoo.inject.blocks.plan import BlockPlan
from zoo.inject.blocks.probe import Read
from zoo.inject.install import TRAINING
from zoo.inject.match import Match, find_block_models, find_matches, is_served, join
from zoo.inject.origin import has_method_from, require_own_code
from zoo.inject.swap import Override, swap
from zoo.inject.traced.plan import OVERRIDE, TracedPlan
from zoo.inject.traced.site import Sites
from zoo.inject.watch import require_own_forward
from zoo.ops.training import Kernels
from zoo.parallel import World
from zoo.policies.seq2seq import Seq2SeqPolicy
from zoo.policies.training import TrainingStack
from zoo.training.fusion.blocks import block_units, direct_call, plan_blocks, viewless_forward
from zoo.training.fusion.forward import backbone_forward, causal_forward, linear_forward, position_keeping_forward
from zoo.training.fusion.probe import probe
from zoo.training.fusion.recompute import offloading_forward, recomputed_forward
from zoo.training.fusion.state import Proven, Training
from zoo.training.pipeline.turn import leaving_call, returning_forward


@dataclass
class Plan:
    called: dict[Match, list[nn.Module]] = field(default_factory=dict)  # for each fused model
    by_blocks: list[BlockPlan] = field(default_factory=list)
    traced: TracedPlan | None = None
    fused: dict[str, str] = field(default_factory=dict)  # of those: the container, by path
    skipped: dict[str, str] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)  # those of them that have a policy, so that a user expects fusion

    def blocks(self) -> dict[str, tuple[nn.Module, str]]:
        """Each fused block of a decoder and its container's name, by path."""
        return {
            join(match.root_path, match.backbone_path, match.policy.blocks, str(index)): (
                block,
                match.policy.container.__name__,
            )
            for match in self.called
            for index, block in enumerate(match.backbone.get_submodule(match.policy.blocks).children())
        }

    def units(self) -> list[nn.Module]:
        decoders = [block for block, _ in self.blocks().values()]
        return decoders + [unit for found in self.by_blocks for unit in block_units(found)]


def plan_fusion(model: nn.Module, training: Training, dtype: torch.dtype, world: World, read: Read | None) -> Plan:
    """Collective: a model is fused on all ranks or on none. Without `read` there is no probe."""
    plan, inner_refusals = Plan(), set()
    for match in find_matches(model, plan.skipped):
        if issubclass(match.policy, Seq2SeqPolicy):  # it goes by blocks
            continue
        failure, called = None, []
        with world.together():
            try:
                called = _prove(match, training.kernels, world.device, read)
            except UnsupportedError as error:
                failure = str(error)
        if failure := next(filter(None, world.gather(failure)), None):
            plan.refused.add(path := join(match.root_path, match.backbone_path))
            plan.skipped[path] = failure
            inner_refusals |= {path} if match.holders else set()
        else:
            plan.called[match] = called
    for path, module, policy in find_block_models(model, trains=True):
        found, survey = plan_blocks(module, policy, training, dtype, world, read)
        plan.by_blocks.append(found)
        plan.fused |= {join(path, inner): name for inner, name in survey.fused.items()}
        plan.skipped |= {join(path, inner): reason for inner, reason in survey.skipped.items()}
        plan.refused |= {join(path, inner) for inner in survey.skipped}
    if not (plan.called or plan.by_blocks or plan.skipped):
        plan.skipped[""] = f"{type(model).__name__} holds no transformers model"
    unknown = {path for path in plan.skipped.keys() - plan.refused if not is_served(model.get_submodule(path))}
    unserved = {path: reason for path, reason in plan.skipped.items() if path in unknown | inner_refusals}
    if unserved:
        model.train()  # dropout decides what matches
    with world.together():  # a traced module calls no collective, so the ranks need not agree on it
        sites = Sites(read is not None, training.kernels, training.count)
        plan.traced = TracedPlan(model, unserved, sites, world.device, read or Tensor.detach)
    plan.skipped |= plan.traced.reasons
    plan.fused |= plan.traced.found.fused
    return plan


def _prove(match: Match, kernels: Kernels, device: torch.device, read: Read | None) -> list[nn.Module]:
    require_own_forward(match.backbone)
    stack = TrainingStack(match.policy(match.backbone.config), match.backbone)
    called = stack.called_modules(device)
    require_own_code(stack.policy, match.backbone, called)
    if read is not None:
        probe(stack, kernels, device, read)
    return called


def install(model: nn.Module, plan: Plan, units: list[nn.Module], training: Training) -> None:
    overrides: dict[nn.Module, list[Override]] = defaultdict(list)
    for match, called in plan.called.items():
        root, fused = match.root, ("forward", backbone_forward)
        outer, head = match.outer_head or (None, root.get_output_embeddings())
        overrides[match.backbone] += nested.around(fused) if match.holders else [fused]
        for holder in match.holders:
            overrides[holder].append(("forward", nested.holder_forward))
        if isinstance(outer, GenerationMixin) and has_method_from(outer, "forward"):
            overrides[outer].append(("forward", causal_forward))
        overrides[root].append(("forward", position_keeping_forward))
        if has_method_from(root, "forward") and not match.nested:
            overrides[root].append(("forward", checked_forward))
            if isinstance(root, GenerationMixin):
                overrides[root].append(("forward", causal_forward))
        for layer in {layer for part in filter(None, (*called, head)) for layer in part.modules()}:
            if type(layer) in (nn.Linear, Conv1D) and layer not in called:
                overrides[layer].append(("forward", linear_forward))
        training.backbones[id(match.backbone)] = Proven(match.policy, match.backbone, called)
    if plan.traced:
        plan.traced.mark()
        plan.skipped |= plan.traced.found.skipped
        for module in plan.traced.sites:
            overrides[module].append(OVERRIDE)
    for found in plan.by_blocks:
        for module, methods in found.overrides().items():
            overrides[module] += methods
        overrides[found.model] += [(name, direct_call) for name in found.fusion.policy.methods]
        found.mark()
        if ops.REFERENCE in found.fusion.backends.values():
            training.report.backend = ops.REFERENCE.name
    for unit in units if training.checkpointing != "none" else ():
        overrides[unit].append(("forward", recomputed_forward))
    for unit in units if training.activations else ():
        overrides[unit].append(("forward", offloading_forward))
    for found in plan.by_blocks:
        for module in {found.model, *units}.intersection(found.model.modules()):
            overrides[module].append(("forward", viewless_forward))
    if training.layout.pipeline.size > 1:
        overrides[model] += [("forward", returning_forward), ("__call__", leaving_call)]
    for module, methods in overrides.items():
        swap(module, tuple(methods))
    for module in (model, *overrides):
        vars(module)[TRAINING] = training
    training.report.fused = {path: name for path, (_, name) in plan.blocks().items()} | plan.fused
    training.report.skipped = plan.skipped
