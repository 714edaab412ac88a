"""Tensor parallelism in training for models that are no decoders: by their blocks' chains, or by their config's plan.

All tensor ranks compute the residual stream, with one dropout. Within a chain, each has its own heads or features.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from zoo import compat
from zoo.compat.lora import base_of, is_adapter, is_plain_lora
from zoo.errors import UnsupportedError
from zoo.inference.block_split import splittable
from zoo.inference.seq2seq_split import add_seq2seq, keep_local
from zoo.inference.tensor_parallel import goes_by_blocks
from zoo.inject.blocks.kinds import class_kind, kind_of
from zoo.inject.blocks.state import block_of, fusion_of
from zoo.inject.install import TRAINING
from zoo.inject.match import find_block_models, find_matches, join
from zoo.inject.swap import extend
from zoo.inject.traced.site import GATHERS, SITE
from zoo.parallel.layers import part_of
from zoo.policies.blocks.form import BlockPolicy, Form
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import RANDOMNESS, Chain, randomness_of
from zoo.policies.sharding import ShardPlan, plan_by_styles
from zoo.training.parallel.lockstep import own_randomness


def add_other_model(plan: ShardPlan, model: nn.Module) -> list[Callable[[], None]]:
    """Returns what to call once the layers hold their parts."""
    chains: list[Chain] = []
    for match in (matches := list(find_matches(model, {}))):
        found = find_block_models(match.root, match.root_path, trains=True)
        add_seq2seq(plan, match, own := [chain for each in found for chain in _chains(*each)])
        chains += own
    if not matches and goes_by_blocks(model, None):
        chains = [chain for each in splittable(model) for chain in _chains(*each) if chain.add_to(plan)]
    if chains:
        return [partial(_stay_fused, model, plan), partial(_keep_local, model, chains)]
    if not any(isinstance(each, PreTrainedModel) and each.config.base_model_tp_plan for each in model.modules()):
        raise UnsupportedError(
            f"tp_size finds nothing to split in this {type(model).__name__}. It takes decoders, encoders, T5 and UNets "
            "that have a policy, and models whose config has a base_model_tp_plan. Leave it out, and use ZeRO."
        )
    plan.layers |= plan_by_styles(model, None, plan.size).layers
    return [partial(_untrace_split_modules, model)]


def _chains(path: str, model: nn.Module, policy: type[BlockPolicy]) -> Iterator[Chain]:
    """Inference leaves whole what has a hook or a patch. One rank alone may have that, so training refuses it."""
    if refusal := policy.refusal(model):
        raise UnsupportedError(f"tp_size cannot split {path or type(model).__name__}: {refusal}.")
    forms = {form.block: form for form in policy.forms if form.chains is not Form.chains}
    for name, block in model.named_modules(prefix=path):
        if form := forms.get(class_kind(block)):
            _require_plain(name, block, form)
            for chain in form.chains(BlockReader(block, _kind_inside_lora)):
                yield replace(chain, first=list(map(base_of, chain.first)), last=base_of(chain.last))


def _require_plain(path: str, block: nn.Module, form: type[Form]) -> None:
    for name, module in list(block.named_modules())[1:]:
        if kind_of(module) != class_kind(module):
            raise UnsupportedError(f"tp_size cannot split {join(path, name)}, a {kind_of(module)}. Remove that first.")
        if is_adapter(module) and not is_plain_lora(module):
            raise UnsupportedError(
                f"The adapter on {join(path, name)} needs the whole weight. Use plain LoRA on linear layers."
            )
    try:
        form(BlockReader(block, _kind_inside_lora))
    except UnsupportedError as reason:
        raise UnsupportedError(f"tp_size splits only fused blocks, and {path} is none: {reason}.") from None


def _kind_inside_lora(part: Any) -> str:
    return kind_of(base_of(part))


def _stay_fused(model: nn.Module, plan: ShardPlan) -> None:
    """A split layer is now called for its hooks. It had no probe of its own, as that of its block ran it."""
    for block in filter(None, map(block_of, plan.layers)):
        block.kind = (block.within or block).kind
    for module in model.modules():
        if (fusion := fusion_of(module)) and (part := next(filter(None, map(part_of, module.modules())), None)):
            fusion.team = part.team


def _keep_local(model: nn.Module, chains: list[Chain]) -> None:
    """An adapter stays whole, and needs whole features. Attentions decide as one, since T5's hand their bias on."""
    adapted = {base_of(module) for module in model.modules() if is_adapter(module)}
    gathering = {bool(chain.heads) for chain in chains if not adapted.isdisjoint((*chain.first, chain.last))}
    keep_local(local := [chain for chain in chains if bool(chain.heads) not in gathering])
    for dropper in (chain.dropper for chain in local if chain.dropper is not None):
        vars(dropper)[RANDOMNESS] = partial(own_randomness, vars(model)[TRAINING].layout)
        extend(dropper, (("forward", _dropper_forward),))


def _dropper_forward(original: Callable[..., Any], dropper: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For where the original code runs. A container finds the randomness by itself."""
    if compat.is_collecting("attentions") or compat.is_collecting("cross_attentions"):
        raise UnsupportedError("Each rank has only some of the heads, so output_attentions would lack the others.")
    with randomness_of(dropper)():
        return original(dropper, *args, **kwargs)


def _untrace_split_modules(model: nn.Module) -> None:
    """Nothing shows that an unknown model may keep features on their rank, so its split layers have to be called."""
    report = vars(model)[TRAINING].report
    for path, module in model.named_modules():
        if SITE in vars(module) and any(map(part_of, module.modules())):
            del vars(module)[SITE]
            report.fused.pop(path, None)
            report.skipped[path] = GATHERS
