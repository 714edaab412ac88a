"""`init_inference`, and the fused `forward` and `generate` that it installs."""

from zoo.inference.api import init_inference

__all__ = ["init_inference"]
