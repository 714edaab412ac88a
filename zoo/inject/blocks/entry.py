"""The `forward` of a whole model, or of each half of a VAE."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.compat import settings
from zoo.graph.arguments import Arguments, by_name, positional_names
from zoo.inject.blocks.forward import blocks_fused, mode_in_force
from zoo.inject.blocks.inventory import RECORDINGS
from zoo.inject.blocks.padding import PACKING, graph_rows, with_packing, without_idle_mask
from zoo.inject.blocks.recordings import all_record, drop_if_stale, recordings_of
from zoo.inject.blocks.state import Fusion, fusion_of
from zoo.observe import cap, marks
from zoo.ops.cuda import CudaBackend


@cap.explained
def entry_forward(original: Callable[..., Any], entry: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (fusion := fusion_of(entry)) is None:
        return original(entry, *args, **kwargs)
    wants_graphs = _wants_graphs(fusion, entry)
    if wants_graphs and PACKING in kwargs:
        kwargs[PACKING] = graph_rows(kwargs[PACKING], by_name(original, args, kwargs)["attention_mask"])
    elif wants_graphs and not compat.intercepting_mode():
        args, kwargs = without_idle_mask(original, args, kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        if PACKING in kwargs:
            kwargs = with_packing(kwargs, by_name(original, args, kwargs)["attention_mask"], not wants_graphs)
        return _dense(original(entry, *args, **kwargs))

    if fusion.trains:  # each block decides for itself, as it must when it is recomputed
        return call(*args, **kwargs)
    if reason := fusion.policy.refusal(entry) or _need_for_original(fusion, entry, compat.tensors_in((args, kwargs))):
        fusion.count(reason)

    keeps_results = wants_graphs or fusion.policy.prompt
    keeps_forms = fusion.graph and not fusion.is_offloaded and any(form.is_reusable for form in fusion.policy.forms)
    recordings = recordings_of(entry) if not reason and (keeps_results or keeps_forms) else None

    def function(*args: Any, **kwargs: Any) -> Any:
        grads = torch.set_grad_enabled(torch.is_grad_enabled() and not recordings)  # with those, nothing needs any
        with grads, blocks_fused(reason is None, recordings.forms if recordings else None):
            return call(*args, **kwargs)

    arguments = _arguments(fusion, original, recordings.device, args, kwargs) if recordings and keeps_results else None
    if recordings is None or arguments is None:
        if wants_graphs:
            all_record(fusion, is_able=False, is_due=False)
        return function(*args, **kwargs)
    named = by_name(original, args, kwargs)
    prompt = next((x for x in arguments.tensors if x is named.get(fusion.policy.prompt or "")), None)
    with torch.no_grad():  # nothing here needs a gradient
        if wants_graphs and marks.watcher is not None:  # a graph would hide its ops from a profile
            all_record(fusion, is_able=False, is_due=False)
        elif wants_graphs and (result := recordings.replayed(fusion, entry, function, arguments, prompt)) is not None:
            return result
        result = recordings.eagerly(fusion, lambda: function(*args, **kwargs), arguments, prompt)
    drop_if_stale(entry)
    return result


def forget_recordings(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(RECORDINGS, None)


def is_replayed(model: nn.Module) -> bool:
    """Whether calls that recur get a graph, as the model stands."""
    fusion = fusion_of(model)
    assert fusion is not None
    entries = list(map(model.get_submodule, fusion.policy.entries))
    found = [recordings_of(each) if _wants_graphs(fusion, each) else None for each in entries]
    return not fusion.policy.refusal(model) and all(recordings and not recordings.has_failed for recordings in found)


def _wants_graphs(fusion: Fusion, entry: nn.Module) -> bool:
    weight = next(entry.parameters(), None)
    if not fusion.graph or fusion.trains or fusion.is_offloaded or weight is None or weight.is_meta:
        return False
    return isinstance(fusion.backend_on(weight.device), CudaBackend)


def _arguments(
    fusion: Fusion, original: Callable[..., Any], device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    """Numbers that the model would make tensors of become those now, or each timestep would need its own graph."""
    if settings.is_capturing(device):  # the caller's own graph must hold all the work
        return None

    def on_device(name: str, value: Any) -> Any:
        if not (dtypes := fusion.policy.numbers.get(name)):
            return value
        if dtype := next((dtype for kind, dtype in dtypes.items() if isinstance(value, kind)), None):
            value = torch.tensor(value, dtype=dtype, device="cpu")
        if type(value) is Tensor and value.is_cpu and not value.ndim:
            return torch.full((), value.item(), dtype=value.dtype, device=device)  # a copy would wait for the GPU
        return value

    names = positional_names(original)
    args = (*map(on_device, names, args), *args[len(names) :])
    return Arguments.of(args, {name: on_device(name, value) for name, value in kwargs.items()}, device)


def _need_for_original(fusion: Fusion, entry: nn.Module, inputs: list[Tensor]) -> str | None:
    if inputs and (mode := mode_in_force(fusion, inputs[0].device)):
        return mode
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *entry.parameters())):
        return "gradients are needed"  # the fused ops have no second derivatives
    return None


def _dense(result: Any) -> Any:
    """Channels are last only within the model. Callers get the layout that diffusers gives."""
    return compat.map_tensors(lambda x: x.contiguous() if x.ndim == 4 else x, result)
