"""Tensor parallelism in training, by the plans of inference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from zoo.compat.lora import base_of, is_adapter, is_plain_lora
from zoo.errors import UnsupportedError
from zoo.inject.match import decoders
from zoo.parallel.holdings import Holding
from zoo.parallel.layers import attach
from zoo.parallel.layout import Layout
from zoo.parallel.trained_layers import TrainedPart
from zoo.policies.decoder import count_blocks
from zoo.policies.reader import Reader
from zoo.policies.sharding import ShardPlan, add_policy
from zoo.training.parallel.lockstep import team_of
from zoo.training.parallel.tensor_blocks import add_other_model


class _ThroughLora(Reader):
    """Finds the layer inside a LoRA. That one is split, and its hooks show the adapter whole features."""

    def find(self, path: str) -> Any:
        if is_adapter(module := super().find(path)) and not is_plain_lora(module):
            raise UnsupportedError(f"The adapter on {self.prefix}{path} needs the whole weight. Use plain LoRA.")
        return base_of(module)


@dataclass
class TensorPlan:
    layers: ShardPlan
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # once the layers hold their parts

    def attach(self, layout: Layout) -> None:
        team, mesh = team_of(layout.tensor), layout.along("tensor")
        assert mesh is not None
        for layer, (role, split) in self.layers.layers.items():
            attach(layer, TrainedPart(team, role, split, mesh=mesh))
        for finish in self.afterwards:
            finish()


def plan_split(model: nn.Module, size: int, holdings: dict[str, Holding]) -> TensorPlan:
    """Notes the cuts in `holdings`."""
    plan, matches = TensorPlan(ShardPlan(size)), decoders(model)
    for match in matches:
        count_blocks(policy := match.policy(match.backbone.config), Reader(match.backbone))
        add_policy(plan.layers, policy, match.backbone, None if match.nested else match.root, _ThroughLora)
    if not matches:
        plan.afterwards += add_other_model(plan.layers, model)
    for name, split in plan.layers.parameters(model).items():
        if split.dim is not None:
            holdings[name].cuts["tensor"] = split
    return plan
