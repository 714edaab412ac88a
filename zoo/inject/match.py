"""Finds the transformers models in a module, and a policy for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from torch import nn
from transformers import PreTrainedModel

from zoo.policies import DecoderPolicy
from zoo.policies.registry import policy_for


@dataclass(frozen=True)
class Match:
    root: PreTrainedModel  # the model with its task head, such as LlamaForCausalLM
    root_path: str
    backbone_path: str  # from the root; empty for a base model
    policy: type[DecoderPolicy]
    nested: bool  # inside a transformers model of another kind, whose own code calls it

    @property
    def backbone(self) -> nn.Module:
        return self.root.get_submodule(self.backbone_path)


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def find_matches(module: nn.Module, skipped: dict[str, str], path: str = "", nested: bool = False) -> Iterator[Match]:
    """Notes in `skipped` each model that no policy serves."""
    if isinstance(module, PreTrainedModel):
        policy = policy_for(module.config.model_type)
        if policy is None:
            if not nested:
                skipped[path] = f"no policy knows the model type {module.config.model_type!r}"
        elif (backbone_path := _find_backbone(module, policy)) is not None:
            yield Match(module, path, backbone_path, policy, nested)
            return
        else:
            skipped[path] = f"{policy.__name__} found no module with {policy.blocks!r} and {policy.stack.tokens!r}"
        nested = True
    for name, child in module.named_children():
        yield from find_matches(child, skipped, join(path, name), nested)


def _find_backbone(root: nn.Module, policy: type[DecoderPolicy]) -> str | None:
    for path, module in root.named_modules():
        try:
            attrgetter(policy.blocks, policy.stack.tokens)(module)
        except AttributeError:
            continue
        return path
    return None
