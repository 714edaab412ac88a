"""What an architecture is. These names are all that a policy outside the package needs."""

from zoo.containers import (
    BloomContainer,
    GPT2Container,
    LlamaContainer,
    OPTContainer,
    ParallelContainer,
    SandwichContainer,
)
from zoo.policies.bloom import BloomPolicy
from zoo.policies.decoder import DecoderPolicy
from zoo.policies.description import (
    AttentionSpec,
    BlockWeights,
    Concatenated,
    Dropouts,
    Experts,
    Gated,
    Interleaved,
    Packed,
    Separate,
    StackSpec,
    StackWeights,
)
from zoo.policies.gpt2 import GPT2Policy
from zoo.policies.llama import LlamaPolicy
from zoo.policies.opt import OPTPolicy

__all__ = [
    "AttentionSpec",
    "BlockWeights",
    "BloomContainer",
    "BloomPolicy",
    "Concatenated",
    "DecoderPolicy",
    "Dropouts",
    "Experts",
    "GPT2Container",
    "GPT2Policy",
    "Gated",
    "Interleaved",
    "LlamaContainer",
    "LlamaPolicy",
    "OPTContainer",
    "OPTPolicy",
    "Packed",
    "ParallelContainer",
    "SandwichContainer",
    "Separate",
    "StackSpec",
    "StackWeights",
]
