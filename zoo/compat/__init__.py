"""Everything that leans on private or changing parts of other libraries.

This file has what concerns any module and its call. Each other file has one subject.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import TransformersKwargs, output_capturing

T = TypeVar("T")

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


def give_memory(parameter: Tensor, data: Tensor) -> None:
    """To a parameter on the meta device, which stays the same object."""
    real = nn.Parameter(data, parameter.requires_grad)
    vars(real).update(vars(parameter))
    torch.utils.swap_tensors(parameter, real)


def has_loaded_adapter(model: nn.Module) -> bool:
    return isinstance(model, transformers.PreTrainedModel) and getattr(model, "_hf_peft_config_loaded", False)


def has_causal_loss(model: Any) -> bool:
    """Whether `model.loss_function` is the usual next-token loss."""
    chosen = vars(model).get("_loss_function") or LOSS_MAPPING.get(getattr(model, "loss_type", None), ForCausalLMLoss)
    return chosen is ForCausalLMLoss and type(model).loss_function is transformers.PreTrainedModel.loss_function


def loss_replaced(model: nn.Module, function: Callable[..., Tensor]) -> AbstractContextManager[None]:
    return shadowed(model, "_loss_function", function)


@contextmanager
def shadowed(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """Inside, the instance has `value` under that name, whatever it or its class had."""
    own = vars(module)
    before, own[name] = {name: own[name]} if name in own else {}, value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def set_to(variable: ContextVar[T], value: T) -> Iterator[T]:
    """`with variable.set(value)`, which Python has only from 3.14 on."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def block_class_names(model: nn.Module) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def takes_use_cache(model: Any) -> bool:
    """Whether it is a transformers model, or PEFT's wrapper of one, that would fill a cache unless told not to."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_known = isinstance(inner, transformers.PreTrainedModel)
    return is_known and "use_cache" in inspect.signature(inner.forward).parameters
