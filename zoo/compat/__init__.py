"""Everything that leans on private or changing parts of transformers and torch."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import DynamicCache, GenerationConfig, GenerationMixin, conversion_mapping, core_model_loading
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import TransformersKwargs, output_capturing

# transformers 5.27 renamed the argument and the output field, and still takes the old name.
CACHE_NAMES = ("cache", "past_key_values")
CACHE = next(name for name in CACHE_NAMES if name in CausalLMOutputWithPast.__dataclass_fields__)

# The method of GenerationMixin that runs greedy search and sampling, once `generate` has prepared everything.
SAMPLE_METHOD = "_sample"
CRITERIA_METHOD = "_get_stopping_criteria"
STEP_METHODS = ("_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", SAMPLE_METHOD)

# A decoder whose signature lacks these swallows them, or hands them to its loss.
IDLE_KEYWORDS = frozenset(
    {"cache_position", "ignore_index", "labels", "logits_to_keep", "num_items_in_batch"}
    | {"position_ids", "shift_labels", "token_type_ids", "tokenizer", "assistant_tokenizer"}
)
KNOWN_KEYWORDS = (
    IDLE_KEYWORDS
    | {*TransformersKwargs.__optional_keys__, *CACHE_NAMES, "return_dict", "tie_last_hidden_states", "use_cache"}
    | {"debug_io", "debug_io_dir", "prune_layers", "output_router_logits"}
)

# What `generate` hands its loop for an ordinary call. The tokenizer is for stop strings, and is passed on by accident.
LOOP_ARGUMENTS = {"attention_mask", "position_ids", "inputs_embeds", "logits_to_keep", "use_cache", "tokenizer", CACHE}

STANDARD_ATTENTION = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")

# transformers installs hooks to collect hidden states, and never removes them. The others come with sharding.
OWN_HOOKS = ("transformers.utils.output_capturing", "torch.distributed.fsdp.", "zoo.")


def attention_implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


def attention_function(config: Any) -> Callable[..., Any] | None:
    return ALL_ATTENTION_FUNCTIONS.get(attention_implementation(config))


def has_user_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(not str(getattr(hook, "__module__", None)).startswith(OWN_HOOKS) for hook in hooks)


def is_observed(module: nn.Module) -> bool:
    """Whether a user's hook, forward or backward, needs this module to be called."""
    has_forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(module._backward_hooks or module._backward_pre_hooks or (has_forward_hooks and has_user_hooks(module)))


def has_own_hooks(module: nn.Module) -> bool:
    """Whether zoo has put hooks on it, as on a layer that is split over ranks."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(str(getattr(hook, "__module__", None)).startswith("zoo.") for hook in hooks)


def detach_module(copy: nn.Module) -> None:
    """Gives a shallow copy of a module lists of contents of its own, and no hooks."""
    contents = {name: dict(vars(copy)[name]) for name in ("_parameters", "_buffers", "_modules")}
    vars(copy).update(vars(nn.Module()) | contents)
    vars(copy).pop("_compiled_call_impl", None)


def tensors_in(tree: Any) -> list[Tensor]:
    """Within tuples, lists, dicts and the libraries' output classes."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def is_collecting(output: str) -> bool:
    """Whether transformers' hooks are gathering this output, such as "attentions", in the call under way."""
    return output in (output_capturing._active_collector.get() or ())


def recomputing_function(block: Any) -> Callable[..., Any] | None:
    """What a diffusers model calls its blocks through, while its gradient checkpointing applies."""
    return block._gradient_checkpointing_func if torch.is_grad_enabled() and block.gradient_checkpointing else None


def has_default_attention_backend(processor: Any) -> bool:
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    chosen = processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0]
    return chosen == "native" and processor._parallel_config is None


def is_offloaded(model: nn.Module) -> bool:
    """Whether accelerate's or diffusers' hooks move its weights from device to device."""
    registries = (vars(module).get("_diffusers_hook") for module in model.modules())
    by_groups = any("group_offloading" in registry.hooks for registry in registries if registry)
    return by_groups or "_hf_hook" in vars(model)


def is_from_diffusers(value: object, class_name: str) -> bool:
    """For an object or its class. Imports nothing: whoever has either has imported diffusers."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    return any(cls.__name__ == class_name and cls.__module__.startswith("diffusers.") for cls in bases)


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def class_before_sharding(module: nn.Module) -> type:
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


def module_state(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts that decide which code a call of `module` runs."""
    return [vars(module), module._modules, module._forward_hooks, module._forward_pre_hooks]


def intercepting_mode(counts_dispatch_modes: bool = True) -> str | None:
    """Names something, active in this thread, that must see the original operations or modules."""
    if torch.jit.is_tracing() or torch._C._functorch.maybe_current_level() is not None:
        return "a torch.jit or torch.func transform is active"
    has_modes = counts_dispatch_modes and torch._C._len_torch_dispatch_stack()
    if (has_modes and _any_meddles(_get_current_dispatch_mode_stack())) or forward_ad._current_level >= 0:
        return "a dispatch mode or forward-mode differentiation is active"
    for hooks in (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks):
        if hooks and _any_meddles(hooks.values()):
            return "a global module hook is set"
    return None


def _any_meddles(modes_or_hooks: Iterable[object]) -> bool:
    """Those of zoo.profile only look."""
    return not all(getattr(each, "zoo_only_looks", False) for each in modes_or_hooks)


def ambient_mode(device: torch.device) -> str | None:
    return intercepting_mode() or ("autocast is on" if torch.is_autocast_enabled(device.type) else None)


def storage_users(tensor: Tensor) -> int:
    """How many tensors view this one's memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` counts too


def is_plain_cache(cache: Any, windows: Sequence[int]) -> bool:
    """Its layers may drop keys, but only those that lie outside the `windows` of the model's."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(
        type(layer) is DynamicLayer or (type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window)
        for layer, window in zip(cache.layers, chain(windows, repeat(0)), strict=False)
    )


def cached_tensors(cache: DynamicCache) -> list[Tensor]:
    """Keys and values by turns, for the layers that hold any."""
    held = (layer for layer in cache.layers if layer.keys is not None and layer.keys.numel())
    return [tensor for layer in held for tensor in (layer.keys, layer.values)]


def set_cached_tensors(cache: DynamicCache, tensors: tuple[Tensor, ...]) -> None:
    while 2 * len(cache.layers) < len(tensors):
        cache.layers.append(DynamicLayer())
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=False):
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        if layer.is_sliding:
            layer.cumulative_length = keys.shape[-2]
            if not layer.record_past:
                keys, values = (tensor[..., 1 - layer.sliding_window :, :] for tensor in (keys, values))
        layer.keys, layer.values = keys, values


def holds_enough(cache: DynamicCache, length: int) -> bool:
    """Whether each layer has all of the `length` keys before that a new token may see."""
    for layer in cache.layers[: len(cached_tensors(cache)) // 2]:  # T5's has as many as its encoder
        least = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        if layer.get_seq_length() != length or not least <= layer.keys.shape[-2] <= length:
            return False
    return True


def is_rope_buffer(name: str) -> bool:
    return name.endswith("inv_freq")


def rope_settings(rotary: Any, layer_type: str = "") -> tuple[float, int | None, Callable[[int], Tensor]]:
    """A rotary module's scale, the length past which its frequencies change, and its frequencies at a length."""
    prefix, config = layer_type and f"{layer_type}_", rotary.config
    kind = rotary.rope_type[layer_type] if layer_type else rotary.rope_type
    scale = float(getattr(rotary, f"{prefix}attention_scaling"))
    if kind == "longrope":
        parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        limit = parameters["original_max_position_embeddings"]
    elif "dynamic" in kind:
        limit = rotary.original_max_seq_len
    else:
        return scale, None, lambda length: getattr(rotary, f"{prefix}inv_freq")

    def at(length: int) -> Tensor:
        if length <= limit:
            return getattr(rotary, f"{prefix}original_inv_freq")
        # A tensor, as in the module's own call: the arithmetic then rounds alike.
        return ROPE_INIT_FUNCTIONS[kind](config, seq_len=torch.tensor(length), layer_type=layer_type or None)[0]

    return scale, limit, at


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


def build_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    return model_class._from_config(config, dtype=dtype)


def give_memory(parameter: Tensor, data: Tensor) -> None:
    """To a parameter on the meta device, which stays the same object."""
    real = nn.Parameter(data, parameter.requires_grad)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


def stays_float32(model: Any, name: str, dtype: torch.dtype | None = None) -> bool:
    """Whether from_pretrained exempts this weight from the model's dtype."""
    return any(re.search(glob.replace("*", ".*"), name) for glob in model._get_dtype_plan(dtype or model.config.dtype))


def may_be_missing(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def loaded_names(model: Any, keys: Iterable[str]) -> dict[str, str | None]:
    """For the keys of a file that from_pretrained uses: the model's name, or None if the values are converted."""
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [found for found in transforms if isinstance(found, core_model_loading.WeightRenaming)]
    converters = [found for found in transforms if isinstance(found, core_model_loading.WeightConverter)]
    state, rename = model.state_dict(), core_model_loading.rename_source_key
    names = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):  # some renamings depend on earlier keys
        name, converter = rename(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, converter = key, None
        if name in state:
            names[key] = name if converter is None else None
    return names


def to_stored_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the renamings and conversions of from_pretrained, as save_pretrained does."""
    return core_model_loading.revert_weight_conversion(model, dict(tensors))


def unsaved_names(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def has_loaded_adapter(model: nn.Module) -> bool:
    return isinstance(model, transformers.PreTrainedModel) and getattr(model, "_hf_peft_config_loaded", False)


def legacy_generation_config(name: str, revision: str | None) -> GenerationConfig:
    """For a model that keeps its generation settings in config.json."""
    return GenerationConfig.from_pretrained(name, "config.json", revision=revision, _from_model_config=True)


def has_causal_loss(model: Any) -> bool:
    """Whether `model.loss_function` is the usual next-token loss."""
    chosen = vars(model).get("_loss_function") or LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return chosen is ForCausalLMLoss and type(model).loss_function is transformers.PreTrainedModel.loss_function


@contextmanager
def loss_replaced(model: Any, function: Callable[..., Tensor]) -> Iterator[None]:
    before, model.loss_function = vars(model).get("_loss_function"), function
    try:
        yield
    finally:
        vars(model).update(_loss_function=before) if before else vars(model).pop("_loss_function")


def block_class_names(model: nn.Module) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def takes_use_cache(model: Any) -> bool:
    """Whether it is a transformers model, or PEFT's wrapper of one, that would fill a cache unless told not to."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_known = isinstance(inner, transformers.PreTrainedModel)
    return is_known and "use_cache" in inspect.signature(inner.forward).parameters
