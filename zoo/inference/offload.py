"""`init_inference(offload=...)`: takes the matrices of a decoder's blocks off the device, or never loads them."""

import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zoo import compat
from zoo.checkpoint import StoredWeights, open_model
from zoo.checkpoint.diffusion import FromDiffusersError
from zoo.checkpoint.extents import Extents
from zoo.checkpoint.sliced import NO_FILES
from zoo.compat.lora import is_adapter
from zoo.disk import IS_SUPPORTED, ScratchFile
from zoo.errors import InputError, LoadError, UnsupportedError
from zoo.inference.quantized_io import save_piecewise
from zoo.inject.casting import wanted_dtypes
from zoo.inject.install import require_unquantized
from zoo.inject.match import decoders, join
from zoo.inject.offload.weight import READ_ONLY, InHost, Offloaded, Source, offloaded_in, set_parameters
from zoo.inject.placement import allocate
from zoo.inject.swap import extend
from zoo.observe.memory import require_memory
from zoo.ops.cpu.memory import is_in_arena, return_freed_memory
from zoo.ops.cuda.compiler import cache_folder

PLACES = ("cpu", "disk")
ONLY_DECODERS = "offload streams the blocks of a decoder-only model that has a policy"


def parse_place(offload: Any, tp_size: Any, quantize: Any) -> str | None:
    if not offload:
        return None
    if offload not in PLACES:
        raise InputError(f"offload cannot be {offload!r}. Use 'cpu' or 'disk'.")
    if tp_size != 1 or quantize:
        raise UnsupportedError(f"offload does not go with {'quantize' if quantize else 'tp_size'}. Leave one out.")
    if offload == "disk" and not IS_SUPPORTED:
        raise UnsupportedError("offload='disk' is not implemented for this system. Use Linux or macOS.")
    return str(offload)


def offload_model(
    model: Any,
    place: str,
    dtype: torch.dtype | None,
    device: torch.device,
    revision: str | None,
    trust_remote_code: bool,
    fuse: Callable[..., None],
) -> nn.Module:
    """`fuse(model, dtype=...)` injects it. If anything fails, the model is as it was."""
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"offload streams to a CPU or a CUDA device, and not to {device}. Leave it out.")
    stored = None
    if isinstance(model, (str, os.PathLike)):
        (model, stored), dtype = _open(model, dtype, revision, trust_remote_code), None
    originals = _streamed_weights(model)
    offloaded = _store(model, originals, stored, place, dtype, device)
    try:
        if stored:
            set_parameters(model, dict.fromkeys(originals))
            size = sum(weight.nbytes for weight in model.parameters())
            require_memory(size, device, "What lies outside the blocks", "Free some, or use a narrower dtype.")
            allocate(model, device)
            stored.fill(model, device)
        set_parameters(model, offloaded)
        for weight in () if stored else model.parameters():
            if type(weight) is nn.Parameter and is_in_arena(weight):  # which would keep the blocks' old memory
                weight.data = weight.data.clone()
        fuse(model, dtype=dtype)
    except BaseException:
        set_parameters(model, originals)
        raise
    guards = ("_apply", _guarded_apply), ("_load_from_state_dict", _guarded_loading)
    for module in model.modules():
        if (module is model or isinstance(module, PreTrainedModel)) and offloaded_in(module):
            extend(module, (*guards, ("save_pretrained", _saving)) if isinstance(module, PreTrainedModel) else guards)
    del originals
    return_freed_memory()
    return model


def _open(
    source: str | os.PathLike[str], dtype: torch.dtype | None, revision: str | None, trust_remote_code: bool
) -> tuple[nn.Module, StoredWeights]:
    try:
        model, stored = open_model(source, revision, trust_remote_code, dtype)
    except FromDiffusersError:
        raise UnsupportedError(f"{ONLY_DECODERS}. For {source}, use diffusers' own offloading.") from None
    except UnsupportedError as reason:
        error = LoadError if NO_FILES in str(reason) else UnsupportedError
        raise error(f"{reason} offload needs that. Pass a folder that save_pretrained has written.") from None
    if stored.scheme:
        raise UnsupportedError(f"{source} is quantized to {stored.scheme}, and cannot be offloaded. Use the original.")
    return model, stored


def _streamed_weights(model: Any) -> dict[str, nn.Parameter]:
    """By name. Vectors are too small to be worth a read, and a weight that several modules share stays too."""
    if not (matches := decoders(model) if isinstance(model, nn.Module) else []):
        raise UnsupportedError(f"{ONLY_DECODERS}, and {type(model).__name__} is none. Leave offload out.")
    require_unquantized(model, "offloaded")
    if compat.is_offloaded(model):
        raise InputError("A device_map or accelerate offloads this model already. Pass its name or folder instead.")
    if any(map(is_adapter, model.modules())):
        raise UnsupportedError("An adapter cannot be merged into offloaded weights. Call merge_and_unload() first.")
    prefixes = tuple(f"{join(match.root_path, match.backbone_path, match.policy.blocks)}." for match in matches)
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        name: weight
        for name, weight in model.named_parameters()
        if name.startswith(prefixes) and weight.ndim > 1 and weight.numel() and uses[id(weight)] == 1
        if type(weight) is nn.Parameter and weight.layout == torch.strided
    }


def _store(
    model: nn.Module,
    weights: dict[str, nn.Parameter],
    stored: StoredWeights | None,
    place: str,
    dtype: torch.dtype | None,
    device: torch.device,
) -> dict[str, nn.Parameter]:
    """Lays each weight out as the kernels read it, one at a time. One that a file holds so is left there."""
    dtypes = {id(tensor): wanted for tensor, wanted in wanted_dtypes(model, dtype)}
    transposed = {id(module.weight) for module in model.modules() if type(module) is Conv1D}
    sources: dict[str, Source] = {}
    if stored and place == "disk":
        extents = Extents()
        for name, weight in weights.items():
            is_ready = id(weight) not in transposed and stored.tensors[name].dtype == weight.dtype
            if is_ready and (extent := extents.of(stored.tensors[name])):
                sources[name] = extent
    others = {name: weight for name, weight in weights.items() if name not in sources}
    size = sum(weight.numel() * dtypes[id(weight)].itemsize for weight in others.values())
    scratch = None
    if others and place == "disk":
        scratch = ScratchFile(cache_folder().parent, size, "Free some space, or set ZOO_CACHE_DIR to another folder.")
    elif not all(weight.is_cpu for weight in others.values()):
        require_memory(size, torch.device("cpu"), "Offloading to the CPU", "Use offload='disk'.")
    with torch.inference_mode(False):
        for name, weight in others.items():
            values = stored.read(name) if stored else weight.detach()
            rows = (values.t() if id(weight) in transposed else values).to("cpu", dtypes[id(weight)]).contiguous()
            sources[name] = scratch.append(rows) if scratch else InHost(rows.view(-1).view(torch.uint8))
            return_freed_memory()  # or the heap's holes add up to several blocks

        def stand_in(name: str, weight: Tensor) -> nn.Parameter:
            shape = weight.shape[::-1] if id(weight) in transposed else weight.shape
            rows = torch.empty(shape, dtype=dtypes[id(weight)], device="meta")
            like = rows.t() if id(weight) in transposed else rows
            return nn.Parameter(Offloaded(sources[name], like, device), weight.requires_grad)

        return {name: stand_in(name, weight) for name, weight in weights.items()}


def _guarded_apply(
    original: Callable[..., Any], model: nn.Module, /, fn: Callable[[Tensor], Tensor], recurse: bool = True
) -> Any:
    """`.to` and its kin would convert the embedding, and only then fail."""
    for dtype, device in {(weight.dtype, weight.device) for weight in offloaded_in(model).values()}:
        if fn(sample := torch.empty(1, 1, dtype=dtype, device=device)) is not sample:
            raise UnsupportedError(READ_ONLY)
    return original(model, lambda tensor: tensor if isinstance(tensor, Offloaded) else fn(tensor), recurse)


def _guarded_loading(
    original: Callable[..., Any], model: nn.Module, /, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> Any:
    """`load_state_dict` would overwrite all other weights, and only then report the offloaded ones."""
    if not metadata.get("assign_to_params_buffers") and any(prefix + name in state for name in offloaded_in(model)):
        raise UnsupportedError(READ_ONLY)
    return original(model, state, prefix, metadata, *rest)


def _saving(original: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    if compat.has_loaded_adapter(model) or not offloaded_in(model):  # transformers saves an adapter alone
        original(model, *args, **kwargs)
    else:
        save_piecewise(original, model, None, args, kwargs)
