"""`deepspeed.ops`."""

from zoo.deepspeed import refusals
from zoo.deepspeed.ops import adam

__all__ = ["adam"]
__getattr__ = refusals.for_module(__name__)
