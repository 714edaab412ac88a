"""The pieces that all containers share."""

from zoo.containers.parts.attention import Attention, Context
from zoo.containers.parts.embedding import Embedding, Rotary
from zoo.containers.parts.experts import Mixture, collecting_scores
from zoo.containers.parts.mlp import MLP

__all__ = ["MLP", "Attention", "Context", "Embedding", "Mixture", "Rotary", "collecting_scores"]
