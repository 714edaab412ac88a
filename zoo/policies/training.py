"""Turns a description and a model into containers for training.

They are built for each call and hold the parameters themselves, since ZeRO swaps those in and out.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from zoo import compat
from zoo.compat.lora import base_of, is_adapter
from zoo.containers import Container
from zoo.containers.parts import Mixture, Rotary
from zoo.containers.training import Adapted, AdaptedExperts, Ends, TrainingAttention, TrainingMixture, TrainingMLP
from zoo.errors import UnsupportedError
from zoo.parallel.layers import part_of
from zoo.policies.decoder import DecoderPolicy, build_block, build_embedding, build_rotary, count_blocks, read_norm
from zoo.policies.description import Dropouts, Experts
from zoo.policies.reader import Reader


class LiveReader(Reader):
    """Also claims the modules that are called as they are, and the dropouts."""

    def linear(self, path: str) -> Any:
        base = base_of(module := self.find(path))
        is_changed = base is not module or compat.is_observed(module) or "forward" in vars(module)
        if not (is_changed and isinstance(base, (nn.Linear, Conv1D))):
            return super().linear(path)
        features = base.weight.shape[isinstance(base, Conv1D)]
        return Adapted(self.called(path), features, part_of(base))

    def router(self, path: str) -> Any:
        base = base_of(module := self.find(path))
        return super().router(path) if base is module else Adapted(self.called(path), len(base.weight))

    def experts(self, names: Experts) -> Any:
        if not is_adapter(self.find(names.experts)):
            return super().experts(names)
        return AdaptedExperts(self.called(names.experts), *self._routing(names.router))

    def called(self, path: str) -> nn.Module:
        self.claimed.add(id(module := self.find(path)))
        return module

    def rate(self, path: str | None) -> float:
        if path is None:
            return 0.0
        if "|" in path:
            first, _, others = path.partition("|")
            try:
                return self.rate(first)
            except UnsupportedError:
                return self.rate(others)
        found, owner = self.find(path), path.rpartition(".")[0]
        if type(found) is nn.Dropout:
            self.claimed.add(id(found))
            return found.p * found.training
        if not isinstance(found, (int, float)):
            raise self._unknown(path, "dropout")
        return found * (self.find(owner) if owner else self.module).training

    def _claim(self, parameter: Tensor) -> Tensor:
        self.claimed.add(id(parameter))
        return parameter


class TrainingStack:
    def __init__(self, policy: DecoderPolicy, backbone: nn.Module) -> None:
        """Raises UnsupportedError for a config that has no fused form."""
        self.policy, self.reader = policy, LiveReader(backbone)
        count_blocks(policy, self.reader)
        if policy.dropouts is None:
            raise UnsupportedError(f"{type(policy).__name__} does not describe the model's dropouts")
        if reason := policy.untrainable(backbone):
            raise UnsupportedError(reason)
        self.dropouts: Dropouts = policy.dropouts
        self.blocks: list[nn.Module] = list(self.reader.find(policy.blocks))

    def ends(self) -> Ends:
        reader, names = self.reader, self.policy.stack
        lookup: Any = reader.called(names.tokens)
        embedding = build_embedding(self.policy, reader, lookup.weight)
        last = read_norm(self.policy, reader, names.final_norm), reader.optional(reader.linear, names.project_out)
        return Ends(lookup, embedding, reader.rate(self.dropouts.embedding), *last)

    def rotary(self, device: torch.device) -> Rotary | None:
        return build_rotary(self.policy, self.reader, device)

    def container(self, index: int, device: torch.device) -> Container:
        reader, names = self.reader.within(f"{self.policy.blocks}.{index}"), self.dropouts
        block: Any = build_block(self.policy, reader, index, device)
        attention = TrainingAttention(block.attention, reader.rate(names.attention), reader.rate(names.attn_out))
        mlp, rate = block.mlp, reader.rate(names.mlp_out)
        if isinstance(mlp, Mixture):
            mixture = TrainingMixture(mlp.router, mlp.experts, reader.rate(names.router_jitter), rate)
            return replace(block, attention=attention, mlp=mixture)
        return replace(block, attention=attention, mlp=TrainingMLP(mlp, rate))

    def called_modules(self, device: torch.device) -> list[nn.Module]:
        """Those that fused code calls. Raises UnsupportedError unless the policy accounts for all the others."""
        self.ends(), self.rotary(device), [self.container(index, device) for index in range(len(self.blocks))]
        backbone, claimed = self.reader.module, self.reader.claimed
        called = [m for m in backbone.modules() if id(m) in claimed and not isinstance(m, nn.Dropout)]
        for path, module in backbone.named_modules(memo=set(called)):
            if isinstance(module, nn.Dropout) and id(module) not in claimed:
                raise UnsupportedError(f"the policy does not know the dropout {path}")
            for name, parameter in module.named_parameters(path, recurse=False):
                if id(parameter) not in claimed or type(parameter) is not nn.Parameter:
                    raise UnsupportedError(f"the policy does not know the parameter {name}")
        return called
