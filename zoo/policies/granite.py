"""Granite."""

from typing import Any

from zoo.containers import SandwichContainer
from zoo.policies.description import StackSpec
from zoo.policies.llama import LlamaPolicy


class GranitePolicy(LlamaPolicy):
    """All four multipliers."""

    model_types = ("granite",)
    container = SandwichContainer

    def stack_spec(self, backbone: Any) -> StackSpec:
        return StackSpec(input_scale=backbone.embedding_multiplier, logit_scale=1 / self.config.logits_scaling)

    def container_options(self, block: Any) -> dict[str, Any]:
        return {"branch_scale": block.residual_multiplier}
