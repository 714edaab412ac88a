"""Plans the split of a model that is fused block by block, and checks it against the whole blocks."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.compat.lora import is_adapter
from zoo.errors import UnsupportedError
from zoo.inject.blocks import probe
from zoo.inject.blocks.kinds import class_kind, kind_of
from zoo.inject.blocks.probe import Read
from zoo.inject.match import find_block_models, join, parts_of
from zoo.parallel.layers import attach, part_of
from zoo.policies.blocks.form import BlockPolicy, Form
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain
from zoo.policies.sharding import ShardPlan

FUSE_LORA = (
    "Call fuse_lora() and unload_lora_weights(), or PEFT's merge_and_unload(), before init_inference, or use tp_size=1."
)


@dataclass
class BlockSplit:
    """That of one model."""

    path: str
    model: nn.Module
    policy: type[BlockPolicy]
    plan: ShardPlan
    chains: list[Chain] = field(default_factory=list)
    samples: dict[object, tuple[type[Form], nn.Module]] = field(default_factory=dict)  # a block of each kind

    def results(self, device: torch.device, read: Read = Tensor.detach) -> list[Tensor]:
        """What the samples' original code gives in float32, whole or split as they are now."""
        results = []
        for form, block in self.samples.values():
            with probe.own_modes(device, gradients=False):
                copy = probe.plain_copy(form, block, lambda weight: read(weight).to(device, torch.float32), False)
                for path, layer in block.named_modules():
                    if part := part_of(layer):
                        attach(copy.get_submodule(path), part)
                result = copy(**form.example(copy, probe.seeded_noise(torch.float32, torch.float32, device)))
                results.append(compat.tensors_in(result)[0])
        return results

    def require_same(self, found: list[Tensor], expected: list[Tensor]) -> None:
        for (form, _), ours, theirs in zip(self.samples.values(), found, expected, strict=True):
            error = torch.dist(ours, theirs) / theirs.norm().clamp_min(1e-30)
            if not error <= (probe.TOLERANCE if ours.is_cpu else probe.GPU_TOLERANCE):
                raise UnsupportedError(
                    f"A split {form.block} differs from the whole one by {error:.2g} of its result. Use tp_size=1."
                )


def splittable(model: object) -> list[tuple[str, nn.Module, type[BlockPolicy]]]:
    """Beside a diffusion model, an encoder has too little to do."""
    found = [each for name, part in parts_of(model).items() for each in find_block_models(part, name)]
    of_diffusers = [each for each in found if compat.is_from_diffusers(each[1], "ModelMixin")]
    chosen = of_diffusers if of_diffusers or not isinstance(model, nn.Module) else found
    return [(path, module, policy) for path, module, policy in chosen if policy.splits]


def plan_blocks(model: object, size: int) -> list[BlockSplit]:
    splits = [split for found in splittable(model) if (split := _plan(*found, size)).chains]
    if not splits:
        raise UnsupportedError(
            f"This {type(model).__name__} has nothing to split over {size} ranks: zoo splits the feed-forward layers "
            f"of encoders, UNets and ControlNets, and their attentions with at least {size} heads. Use tp_size=1."
        )
    return splits


def _plan(path: str, model: nn.Module, policy: type[BlockPolicy], size: int) -> BlockSplit:
    split, forms = BlockSplit(path, model, policy, ShardPlan(size)), {form.block: form for form in policy.forms}
    if refusal := policy.refusal(model):
        raise UnsupportedError(f"zoo cannot split {path or type(model).__name__}: {refusal}. Pass a tp_plan.")
    for name, module in model.named_modules():
        if is_adapter(module):
            raise UnsupportedError(f"An adapter wraps {join(path, name)}, so the model cannot be split. {FUSE_LORA}")
        if form := forms.get(class_kind(module)):
            chains = [chain for chain in form.chains(BlockReader(module, kind_of)) if chain.add_to(split.plan)]
            split.chains += chains
            if chains:
                kind = form, *(chain.heads for chain in chains), *(weight.shape for weight in module.parameters())
                split.samples.setdefault(kind, (form, module))
    return split
