"""What `generate` hands its assisted loop."""

from typing import Any

from transformers import GenerationConfig

LOOP_METHOD = "_assisted_decoding"
METHODS = (LOOP_METHOD, "_get_candidate_generator")

# Ways of drafting that only transformers' loop knows. An ensemble also changes the distribution.
OTHER_KINDS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "use_mtp", "is_assistant")


def is_usual(config: GenerationConfig) -> bool:
    """Whether the drafts come from prompt lookup or from an ordinary assistant."""
    return all(value is None or value is False for value in (getattr(config, name, None) for name in OTHER_KINDS))


def assistant_tokens(assistant: Any, config: GenerationConfig) -> Any:
    """The longest draft. The call's config has the default filled in."""
    own = assistant.generation_config.num_assistant_tokens
    return config.num_assistant_tokens if own is None else own
