"""`zoo.Trainer`: transformers' loop, on zoo's engine."""

from zoo.trainer.trainer import Trainer

__all__ = ["Trainer"]
