"""What a conversion reads, whatever the format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Source:
    kind: str  # words for the user
    tensors: dict[str, Callable[[], Tensor]]  # by Hugging Face name; a call reads one whole tensor and keeps nothing
    shapes: dict[str, tuple[int, ...]]
    config: Any = None  # a transformers config, if the source knows it
