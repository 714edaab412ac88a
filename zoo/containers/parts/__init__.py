"""The pieces that all containers share."""

from zoo.containers.parts.attention import Attention, Context, KeysWritten
from zoo.containers.parts.embedding import Embedding, Rotary
from zoo.containers.parts.experts import Mixture, collecting_scores
from zoo.containers.parts.mlp import MLP

__all__ = ["MLP", "Attention", "Context", "Embedding", "KeysWritten", "Mixture", "Rotary", "collecting_scores"]
