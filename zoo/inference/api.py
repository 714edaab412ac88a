"""The entry point."""

import functools
import inspect
import os
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from zoo import compat, ops
from zoo.checkpoint import load_model
from zoo.compat import assisted
from zoo.errors import ArgumentError, InputError, unknown_keyword
from zoo.inference import lockstep, nested
from zoo.inference.forward import checked_forward, fused_forward, unbinding_apply
from zoo.inference.generate import checked_generate, fused_assisted, fused_sample
from zoo.inference.head import fused_head
from zoo.inference.offload import offload_model, parse_place
from zoo.inference.quantized_io import load_quantized, override_saving
from zoo.inference.seq2seq import decoder_forward
from zoo.inference.seq2seq_split import forgo_graphs
from zoo.inference.tensor_parallel import split_model
from zoo.inject.install import inject, require_unsharded
from zoo.inject.match import Match, parts_of
from zoo.inject.offload.weight import offloaded_in
from zoo.inject.origin import has_method_from
from zoo.inject.quantizing import parse_scheme
from zoo.inject.swap import Override, original_class
from zoo.observe import cap
from zoo.parallel import World, join_world
from zoo.policies.seq2seq import Seq2SeqPolicy

DTYPE_NAMES = {
    **{str(dtype).removeprefix("torch."): dtype for dtype in ops.DTYPES},
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def init_inference(
    model: Any,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    tp_size: int = 1,
    tp_plan: dict[str, str] | None = None,
    quantize: str | None = None,
    offload: str | None = None,
    graph: bool = True,
    verify: bool = True,
    strict: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **unknown: Any,
) -> Any:
    """Makes `model` run on fused kernels, in place, and returns it. It is put in eval mode and frozen.

    Args:
        model: A transformers or diffusers model, a module that holds one, a pipeline, a hub name or a folder.
        dtype: float32, bfloat16 or float16. By default the model's own.
        device: By default the GPU that the model is on, else this rank's GPU, else the CPU.
        tp_size: The ranks that share one copy of the model or pipeline. All ranks of the job make this call.
        tp_plan: How to split a model that has no policy, in transformers' form. By default its config's.
        quantize: "int8" or "int4": how the weights are stored. A name or folder is quantized as it loads.
        offload: "cpu" or "disk": keep a decoder's blocks there, and stream them to the device as they run.
        graph: Record a decode step once, and replay it. On a GPU, also each call of a diffusion model or text encoder.
        verify: Probe the fused blocks against the original ones, and keep the original if they differ.
        strict: Raise instead of leaving something unfused.
        revision, trust_remote_code: As in `from_pretrained`, for a hub name or folder.
    """
    for name in unknown:
        raise unknown_keyword("init_inference", name, inspect.signature(init_inference).parameters)
    try:  # not a decorator, whose frame the warnings from below would point at
        offload = parse_place(offload, tp_size, quantize)
        if tp_size != 1:
            world = choose_world(device, model)
            with world.together():
                dtype, quantize = parse_dtype(dtype), parse_scheme(quantize)
                _check_arguments(model, revision, tp_size, tp_plan)
                cap.apply(world.device)
            options: dict[str, Any] = {
                "dtype": dtype,
                "tp_size": tp_size,
                "tp_plan": tp_plan,
                "quantize": quantize,
                "graph": graph,
                "verify": verify,
            }
            options |= {"strict": strict, "revision": revision, "trust_remote_code": trust_remote_code}
            fuse = functools.partial(inject, overrides=_overrides, device=world.device, graph=graph, verify=verify)
            return split_model(model, world, options, functools.partial(fuse, allows_unknown=not strict))
        dtype, device, quantize = parse_dtype(dtype), choose_device(device, model), parse_scheme(quantize)
        _check_arguments(model, revision, tp_size, tp_plan)
        cap.apply(device)
        if offload:
            fuse = functools.partial(
                inject, overrides=_overrides, device=device, graph=graph, verify=verify, strict=strict
            )
            return offload_model(model, offload, dtype, device, revision, trust_remote_code, fuse)
        if quantize and not parts_of(model):
            model, is_done = load_quantized(model, quantize, dtype, device, revision, trust_remote_code)
            dtype, quantize = (None, None) if is_done else (dtype, quantize)
        elif not parts_of(model):
            model, dtype = load_model(model, dtype, revision, trust_remote_code), None
        inject(
            model, _overrides, dtype=dtype, device=device, graph=graph, verify=verify, strict=strict, quantize=quantize
        )
        override_saving(model)
        return model
    except (MemoryError, OSError, RuntimeError) as error:
        cap.explain(error)
        raise


def inject_parts(model: nn.Module, team: ops.Team, device: torch.device) -> None:
    """Collective. Fuses all of a decoder or encoder-decoder whose layers hold their parts already, or raises."""
    with team.call("init_inference", str):
        inject(model, _overrides, dtype=None, device=device, graph=True, verify=True, strict=True)
    forgo_graphs(model)
    lockstep.keep_in_step(model, team)


def _check_arguments(model: Any, revision: str | None, tp_size: Any, tp_plan: Any) -> None:
    if type(tp_size) is not int or tp_size < 1:
        raise InputError(f"tp_size is {tp_size!r}. Pass the number of ranks that are to share the model.")
    if tp_plan is not None and not (
        isinstance(tp_plan, dict) and all(type(x) is str for pair in tp_plan.items() for x in pair)
    ):
        raise ArgumentError("tp_plan must be a dict such as {'layers.*.mlp.up_proj': 'colwise'}.")
    if isinstance(model, (str, os.PathLike)):
        return
    if not (parts := parts_of(model)):
        advice = " Pass its .model." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise ArgumentError(
            f"init_inference() takes a model, pipeline, hub name or folder, not a {type(model).__name__}.{advice}"
        )
    if revision is not None:
        raise InputError("revision applies to a hub name, but this model is loaded already. Leave it out.")
    for prefix, part in parts.items():
        if empty := [name for name, parameter in part.named_parameters(prefix) if parameter.is_meta]:
            raise InputError(f"{empty[0]} is on the meta device. Load the weights first, or pass the model's name.")
        if offloaded_in(part):
            raise InputError("This model is offloaded already. Load it again, or call zoo.revert(model) first.")
        require_unsharded(part)


def _devices(model: object) -> set[torch.device]:
    """The accelerators that its weights are on."""
    parameters = (parameter for part in parts_of(model).values() for parameter in part.parameters())
    return {parameter.device for parameter in parameters if parameter.device.type not in ("cpu", "meta")}


def choose_world(device: torch.device | str | int | None, model: object) -> World:
    return join_world(choose_device(device, model) if _devices(model) or device is not None else None)


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPE_NAMES:
        raise InputError(f"dtype cannot be {dtype!r}. Use float32, bfloat16 or float16.")
    return DTYPE_NAMES[name]


def choose_device(device: torch.device | str | int | None, model: object) -> torch.device:
    if device is None:
        accelerators = _devices(model)
        if len(accelerators) > 1:
            raise InputError("The model is spread over several devices. Pass device= to move it to one.")
        use_gpu = torch.cuda.is_available() and os.environ.get("ZOO_BACKEND") != "cpu"
        default = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if use_gpu else torch.device("cpu")
        device = accelerators.pop() if accelerators else default
    try:
        found = torch.empty(0, device=device).device  # also fills in the current GPU's index
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {device!r} cannot be used here: {error}") from error
    if found.type == "meta":
        raise InputError("The meta device holds no weights. Pass another device.")
    return found


def _overrides(match: Match) -> dict[nn.Module, tuple[Override, ...]]:
    root, on_root = match.root, list[Override]()
    # Code that is not transformers' own may give any keyword a meaning.
    if not match.nested and has_method_from(root, "forward"):
        on_root.append(("forward", checked_forward))
    if isinstance(root, GenerationMixin):
        on_root += [(compat.SAMPLE_METHOD, fused_sample), (assisted.LOOP_METHOD, fused_assisted)]
        if has_method_from(root, "generate"):
            on_root.append(("generate", checked_generate))
    fused: Override = ("forward", decoder_forward if issubclass(match.policy, Seq2SeqPolicy) else fused_forward)
    on_backbone = (*(nested.around(fused) if match.holders else (fused,)), ("_apply", unbinding_apply))
    overrides: dict[nn.Module, tuple[Override, ...]] = {root: tuple(on_root)}
    overrides[match.backbone] = (*on_backbone, *overrides.get(match.backbone, ()))
    overrides |= dict.fromkeys(match.holders, (("forward", nested.holder_forward),))
    own_head = None if match.backbone is root else root.get_output_embeddings()
    _, head = match.outer_head or (root, own_head)
    if head is not None and original_class(head) is nn.Linear:
        overrides[head] = (("forward", fused_head),)
    return overrides
