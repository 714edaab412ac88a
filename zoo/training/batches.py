"""Splits a rank's share of a batch into micro-batches, and counts what each one weighs."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from zoo.errors import ArgumentError, InputError

Batch = Mapping[str, Any]


def count_rows(batch: Batch) -> int:
    """A tensor of one row serves all rows, as `position_ids` may."""
    if not isinstance(batch, Mapping):
        raise ArgumentError(f"A batch must be a dict of tensors, not a {type(batch).__name__}.")
    sizes = {name: len(value) for name, value in batch.items() if isinstance(value, Tensor) and value.ndim}
    sizes = {name: size for name, size in sizes.items() if not name.startswith("cu_seq_lens")}  # one a document
    if not sizes and any(isinstance(value, list) and value for value in batch.values()):
        raise InputError("The batch holds lists, and no tensor. Tokenize with return_tensors='pt'.")
    if not sizes or not all(sizes.values()):
        raise InputError("The batch holds no rows. Give each rank a dict of tensors with at least one.")
    if len(set(sizes.values()) - {1}) > 1:
        raise InputError(f"The tensors of a batch must have the same number of rows, but they have {sizes}.")
    return max(sizes.values())


def split(batch: Batch, size: int | None, count: int) -> list[Batch]:
    """Into parts of `size` rows, or without one into `count` even parts."""
    rows = count_rows(batch)
    count = min(rows, count)
    edges = [*range(0, rows, size), rows] if size else [rows * part // count for part in range(count + 1)]
    if len(edges) == 2:
        return [batch]

    def cut(value: Any, part: slice) -> Any:
        if isinstance(value, Mapping):
            return {name: cut(inner, part) for name, inner in value.items()}
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, (list, tuple))
        return value[part] if has_rows and len(value) == rows else value

    return [cut(batch, slice(*pair)) for pair in itertools.pairwise(edges)]


def predicts_next_token(model: nn.Module) -> bool:
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def weigh(batch: Batch, shifts_labels: bool) -> int:
    """The number of terms in the batch's mean loss: its labelled tokens, or else its rows."""
    shifted = batch.get("shift_labels")
    labels = batch.get("labels") if shifted is None else shifted
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return count_rows(batch)
    if shifted is None and shifts_labels and labels.ndim > 1:
        labels = labels[..., 1:]
    return int((labels != batch.get("ignore_index", -100)).sum())
