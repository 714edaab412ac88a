"""Finds the transformers and diffusers models in a module, and a policy for each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from zoo import compat
from zoo.inject.origin import policy_of
from zoo.policies import DecoderPolicy
from zoo.policies.blocks.form import BlockPolicy
from zoo.policies.registry import block_policy_for, policy_for
from zoo.policies.seq2seq import Seq2SeqPolicy


@dataclass(frozen=True)
class Match:
    root: PreTrainedModel  # the model with its task head, such as LlamaForCausalLM
    root_path: str
    backbone_path: str  # from the root; empty for a base model
    policy: type[DecoderPolicy]
    nested: bool  # inside a transformers model of another kind, whose own code calls it
    around: tuple[nn.Module, ...] = ()  # those models, the outermost first

    @property
    def backbone(self) -> nn.Module:
        return self.root.get_submodule(self.backbone_path)

    @property
    def holders(self) -> list[PreTrainedModel]:
        """The models around it that have it as their language model, as LLaVA does."""
        table = _input_embeddings(self.root)
        models = (model for model in self.around if isinstance(model, PreTrainedModel))
        return [model for model in models if table is not None and _input_embeddings(model) is table]

    @property
    def outer_head(self) -> tuple[PreTrainedModel, nn.Module] | None:
        """The holder that makes the logits, and its head."""
        heads: Iterator[Any] = ((model, model.get_output_embeddings()) for model in self.holders)
        return next(((model, head) for model, head in heads if head in model.children()), None)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def find_matches(
    module: nn.Module, skipped: dict[str, str], path: str = "", around: tuple[nn.Module, ...] = (), noted: bool = False
) -> Iterator[Match]:
    """The decoders. Notes in `skipped` each model that no policy serves, unless it lies in one that is `noted`."""
    if _fused_by_blocks(module):
        return
    if compat.is_from_diffusers(module, "ModelMixin"):
        if not noted and not any(find_block_models(module)):
            skipped[path] = f"no policy knows the class {type(module).__name__}"
        around, noted = (*around, module), True
    elif isinstance(module, PreTrainedModel):
        policy = policy_of(module)
        if policy is None:
            if not noted and not _only_joins_models(module):
                whose = " with code of its own" if policy_for(module.config.model_type) else ""
                skipped[path], noted = f"no policy knows the model type {module.config.model_type!r}{whose}", True
        elif (backbone_path := _find_backbone(module, policy)) is not None:
            yield Match(module, path, backbone_path, policy, bool(around), around)
            return
        else:
            skipped[path] = f"{policy.__name__} found no module with {policy.blocks!r} and {policy.stack.tokens!r}"
            noted = True
        around = (*around, module)
    for name, child in module.named_children():
        yield from find_matches(child, skipped, join(path, name), around, noted)


def decoders(model: nn.Module) -> list[Match]:
    """Those that have no encoder."""
    return [match for match in find_matches(model, {}) if not issubclass(match.policy, Seq2SeqPolicy)]


def find_block_models(
    module: nn.Module, path: str = "", trains: bool = False
) -> Iterator[tuple[str, nn.Module, type[BlockPolicy]]]:
    """The models that are fused block by block, with their paths. Of an encoder-decoder, all only if it `trains`."""
    if policy := _fused_by_blocks(module, trains):
        yield path, module, policy
        return
    for name, child in module.named_children():
        yield from find_block_models(child, join(path, name), trains)


def is_served(module: nn.Module) -> bool:
    """Whether it is a model that has a policy."""
    return bool(policy_of(module) or block_policy_for(module))


def parts_of(model: Any) -> dict[str, nn.Module]:
    """A pipeline's components by name, or the model itself under no name. Empty for anything else."""
    if isinstance(model, nn.Module):
        return {"": model}
    is_pipeline = not isinstance(model, type) and compat.is_from_diffusers(model, "DiffusionPipeline")
    components = model.components if is_pipeline else {}
    return {name: part for name, part in components.items() if isinstance(part, nn.Module)}


def unfused_messages(model: object, skipped: dict[str, str]) -> dict[str, str]:
    """One for each reason, by the first path that has it."""
    paths = defaultdict(list)
    for path, reason in skipped.items():
        paths[reason].append(path)
    messages = {}
    for reason, (first, *others) in paths.items():
        more = f" and {len(others)} more" if others else ""
        messages[first] = f"zoo has left {first or type(model).__name__}{more} unfused: {reason}."
    return messages


def _fused_by_blocks(module: nn.Module, trains: bool = False) -> type[BlockPolicy] | None:
    policy = policy_of(module)
    if policy and issubclass(policy, Seq2SeqPolicy) and (trains or _find_backbone(module, policy) is None):
        policy = None
    return None if policy else block_policy_for(module)


def _only_joins_models(model: nn.Module) -> bool:
    """Whether it just puts heads and projections around other models, of which a policy serves at least one."""
    inner = [module for module in list(model.modules())[1:] if isinstance(module, PreTrainedModel)]
    served = [module for module in inner if is_served(module)]
    own = (module for _, module in model.named_modules(memo=set(inner)))
    blocks = (member for module in own if isinstance(module, nn.ModuleList) for member in module)
    has_blocks = any(block is not None and any(block.children()) for block in blocks)
    return bool(served) and not has_blocks


def _input_embeddings(model: PreTrainedModel) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None


def _find_backbone(root: nn.Module, policy: type[DecoderPolicy]) -> str | None:
    cross = [f"{policy.blocks}.0.{policy.cross.out}"] if issubclass(policy, Seq2SeqPolicy) else []
    for path, module in root.named_modules():
        try:
            attrgetter(policy.blocks, policy.stack.tokens, *cross)(module)
        except AttributeError:
            continue
        return path
    return None
