"""The language-model head: fused inside `forward`, and read for the decode step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat, ops
from zoo.inject.head_probe import head_is_plain
from zoo.inject.injection import Binding, Fallback
from zoo.inject.install import SHARED_INJECTION
from zoo.inject.origin import has_method_from, own_packages
from zoo.inject.swap import original_class
from zoo.inject.watch import find_obstacle, is_patched
from zoo.ops.quantized import Quantized, exact_products, memory_of
from zoo.policies.seq2seq import Seq2SeqPolicy


def fused_head(original: Callable[..., Tensor], head: nn.Linear, /, input: Tensor) -> Tensor:
    """With frozen weights, torch copies the whole matrix for a slice such as `hidden[:, -1:]`."""
    injection = None if torch.compiler.is_compiling() else vars(head).get(SHARED_INJECTION)
    binding = None if injection is None else injection.binding
    if binding is None or (linear := _as_linear(head, binding)) is None or not _is_plain_input(input, head):
        return original(head, input)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    with exact_products():  # as in `Stack.logits`
        return binding.call(ops.linear, rows, linear, dtype=input.dtype).view(*input.shape[:-1], -1)


def read_head(model: Any, backbone: nn.Module, binding: Binding) -> ops.Linear:
    """The head's weights, if a step may skip all of the model that lies outside the backbone's `forward`."""
    if reason := find_obstacle(model.named_modules(memo=set(backbone.children()))):
        raise Fallback(reason)
    for method in ("forward", *compat.STEP_METHODS):
        if is_patched(model, method) or not has_method_from(model, method, own_packages(binding.policy)):
            raise Fallback(f"the model has its own {method}")
    head = model.get_output_embeddings()
    linear = _as_linear(head, binding)
    # A step feeds its own pick back as an index, so every pick must have an embedding.
    if linear is None or linear.features > len(binding.stack.embedding.tokens):
        raise Fallback("the head is not a plain linear layer over the model's vocabulary")
    policy, forward = binding.policy, original_class(model).forward
    if isinstance(policy, Seq2SeqPolicy) and policy.input_scale_of_head(model) != binding.stack.logit_scale:
        raise Fallback("the model scales the decoder's output otherwise than the decoder's config says")
    if forward not in binding.plain_heads:
        binding.plain_heads[forward] = head_is_plain(policy, model, backbone, head, binding.stack)
    if not binding.plain_heads[forward]:
        raise Fallback("the logits are more than a projection of the hidden state")
    return linear


def _as_linear(head: nn.Linear, binding: Binding) -> ops.Linear | None:
    if original_class(head) is not nn.Linear or not has_method_from(head, "forward"):
        return None
    layout, tensors = binding.stack.layout, [head.weight] if head.bias is None else [head.weight, head.bias]
    for tensor in tensors:
        is_plain = type(tensor) in (nn.Parameter, Quantized) and tensor.layout == torch.strided
        is_alike = (tensor.dtype, tensor.device) == (layout.dtype, layout.device)
        if not (is_plain and is_alike and tensor.is_contiguous() and memory_of(tensor).data_ptr()):
            return None
    return ops.Linear(*(tensor.detach() for tensor in tensors))


def _is_plain_input(x: Tensor, head: nn.Linear) -> bool:
    if type(x) is not Tensor or x.is_nested or compat.ambient_mode(x.device):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *head.parameters())):
        return False
    weight = head.weight
    return x.numel() > 0 and (x.dtype, x.device, x.shape[-1:]) == (weight.dtype, weight.device, weight.shape[1:])
