"""Real English that comes with Python."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

TOPICS = ("objects", "execmodel", "types", "import")
STORY = (
    "Abraham Lincoln was born on February 12, 1809, in a log cabin in Kentucky. "
    "His family moved to Indiana when he was seven, and"
)


def passages(tokenizer: Any, length: int = 512) -> Tensor:
    """The starts of some chapters of the language reference, as [passages, length]."""
    texts = [" ".join(topics[topic].replace("*", "").split()[:length]) for topic in TOPICS]
    return torch.tensor([tokenizer(text, verbose=False).input_ids[:length] for text in texts])


def quoting(tokenizer: Any) -> Tensor:
    """A passage and then its start again, which a model goes on to copy."""
    passage = passages(tokenizer)[:1, 8:120]
    return torch.cat([passage, passage[:, :16]], 1)


def unquoting(tokenizer: Any) -> Tensor:
    """Greedy answers soon loop after most prompts, but not after this one."""
    return tokenizer(STORY, return_tensors="pt").input_ids


def repeated_share(prompt: list[int], answer: list[int], run: int = 4) -> float:
    """The share of the answer's tokens that end a run of tokens which has come before."""
    tokens = prompt + answer
    runs = [tuple(tokens[end - run : end]) for end in range(run, len(tokens) + 1)]
    return sum(runs[i] in runs[:i] for i in range(len(runs) - len(answer), len(runs))) / len(answer)
