"""How `save_model` gets at the weights."""

from typing import Any

import torch
import transformers

from zoo.errors import UnsupportedError
from zoo.inject.origin import has_method_from
from zoo.training.engine import Engine

ALL_RANKS = "Did all ranks call save_model or push_to_hub? Each holds a part of the weights that it writes."


def has_exact_copy(engine: Engine) -> bool:
    """Whether each of several ranks holds all weights, with every digit that an export stores."""
    if engine._world.size == 1 or not engine._holds_whole_model:
        return False
    stored = engine._stored_dtypes
    return all(weight.dtype in (torch.float32, stored.get(name)) for name, weight in engine.module.named_parameters())


def needs_transformers(trainer: Any) -> bool:
    """zoo's export would pass over a script's own way of saving, and it takes only one adapter of the usual kind."""
    model = trainer.model
    if type(trainer)._save is not transformers.Trainer._save:
        return True
    if adapters := getattr(model, "peft_config", None):
        return list(adapters) != ["default"] or _learns_prompts(model)
    is_pretrained = isinstance(model, transformers.PreTrainedModel)
    return is_pretrained and not has_method_from(model, "save_pretrained")


def require_exportable(model: Any, is_cut: bool) -> None:
    """Before the run, whose first save might be its last step."""
    if is_cut and _learns_prompts(model):
        raise UnsupportedError("PEFT cannot save a prompt encoder of which a rank holds a part. Use stage 0, 1 or 2.")


def _learns_prompts(model: Any) -> bool:
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())
