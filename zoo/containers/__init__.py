"""How a model runs: its equations, written as calls of fused ops."""

from zoo.containers.base import Container
from zoo.containers.bloom import BloomContainer
from zoo.containers.gpt2 import GPT2Container
from zoo.containers.llama import LlamaContainer
from zoo.containers.opt import OPTContainer
from zoo.containers.parallel import ParallelContainer
from zoo.containers.sandwich import SandwichContainer
from zoo.containers.stack import Stack

__all__ = [
    "BloomContainer",
    "Container",
    "GPT2Container",
    "LlamaContainer",
    "OPTContainer",
    "ParallelContainer",
    "SandwichContainer",
    "Stack",
]
