"""What `generate` hands its sampling loop, and how that loop calls a model."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from zoo.compat import CACHE

# What `generate` hands its loop for an ordinary call. The tokenizer is for stop strings, and is passed on by accident.
LOOP_ARGUMENTS = {"attention_mask", "position_ids", "inputs_embeds", "logits_to_keep", "use_cache", "tokenizer", CACHE}


class ForwardSteps:
    """Calls a model as transformers' own loop does. Each method returns the rows' last logits."""

    def __init__(self, model: GenerationMixin, config: GenerationConfig, arguments: dict[str, Any]) -> None:
        self._model, self._config, self._arguments = model, config, arguments

    def prefill(self, input_ids: Tensor) -> Tensor:
        is_first = not self._config.is_assistant
        self._outputs = self._model._prefill(input_ids, self._config, self._arguments, is_first_iteration=is_first)
        self._arguments[CACHE] = getattr(self._outputs, CACHE)  # Phi-3 starts a new one for a long prompt
        return self._outputs.logits[:, -1]

    def step(self, sequences: Tensor) -> Tensor:
        update, has_encoder = self._model._update_model_kwargs_for_generation, self._model.config.is_encoder_decoder
        self._arguments = update(self._outputs, self._arguments, is_encoder_decoder=has_encoder)
        inputs = self._model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **self._arguments)
        self._outputs = self._model(**inputs, return_dict=True)
        return self._outputs.logits[:, -1]


def shows_cache(config: GenerationConfig, cache: Any) -> bool:
    """Whether the caller of `generate` passed this cache in, or will get it back."""
    return bool(config.return_dict_in_generate or getattr(cache, "_is_user_defined", False))


def pad_token(config: GenerationConfig) -> int | None:
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)
