"""Loading models."""

from zoo.checkpoint.load import load_model

__all__ = ["load_model"]
