"""`deepspeed.init_inference`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zoo import inference
from zoo.deepspeed import refusals
from zoo.errors import ArgumentError, InputError, UnsupportedError
from zoo.training.config.file import read_file

ALIASES = {
    "kernel_inject": "replace_with_kernel_inject",
    "tp": "tensor_parallel",
    "tm": "triangular_masking",
    "ckpt_config": "checkpoint_config",
    "injection_dict": "injection_policy",
    "args": "config",
    "max_tokens": "max_out_tokens",
    "min_tokens": "min_out_tokens",
    "expert_group": "ep_group",
    "expert_mp_group": "ep_mp_group",
    "moe.num_experts": "moe.moe_experts",
}
HONOURED = ("dtype", "mp_size", "tensor_parallel.tp_size", "tensor_parallel.enabled")
ALWAYS_ON = ("replace_with_kernel_inject", "enable_cuda_graph")
_HINTS = """base_dir config injection_policy injection_policy_tuple keep_module_on_host max_out_tokens min_out_tokens
    moe.enabled moe.moe_experts moe.type moe_experts moe_type replace_method return_tuple set_empty_params
    tensor_parallel.tp_grain_size transposed_mode triangular_masking triton_autotune use_triton"""
HINTS = frozenset(_HINTS.split())
_REFUSED = {
    "Pass the model's name or folder in the place of the model.": "checkpoint checkpoint_config training_mp_size",
    "Write the shards with `zoo convert`.": "save_mp_checkpoint_path",
    "Pass dtype=torch.int8, or call zoo.init_inference(model, quantize=...).": "quant",
    "Call zoo.init_inference(model, offload=...).": "zero",
    "Pass tp_size alone.": """mpu tensor_parallel.mpu tensor_parallel.tp_group ep_size ep_group ep_mp_group moe.ep_size
        moe.ep_group moe.ep_mp_group""",
}
REFUSED = {key: advice for advice, keys in _REFUSED.items() for key in keys.split()}
_ASKS_NOTHING: tuple[Any, ...] = (None, "", {}, {"enabled": False}, {"stage": 0})
_DTYPES = {"half": "float16", "float": "float32", "bfloat": "bfloat16"}


class InferenceEngine(nn.Module):
    """Holds the fused model as `module`, and hands everything on to it."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            return super().__getattr__(name)
        try:
            return getattr(self.module, name)
        except AttributeError:
            raise refusals.MissingAttribute(refusals.message(f"engine.{name}")) from None


def init_inference(
    model: Any, config: Mapping[str, Any] | str | os.PathLike[str] | None = None, **kwargs: Any
) -> InferenceEngine:
    """`zoo.init_inference`, by DeepSpeed's config and keywords. As there, the default type is float16."""
    if not isinstance(config, (Mapping, str, os.PathLike, type(None))):
        raise ArgumentError(f"config cannot be a {type(config).__name__}. Pass a dict or the path of a JSON file.")
    keys = _flatten(read_file(config) if isinstance(config, (str, os.PathLike)) else config or {}, kwargs)
    refusals.refuse_unknown("init_inference", keys, [*HONOURED, *ALWAYS_ON, *HINTS, *REFUSED])
    for key, value in keys.items():
        if key in REFUSED and value not in _ASKS_NOTHING and not (key.endswith("_size") and value == 1):
            raise UnsupportedError(f"zoo does not implement {key} of init_inference(). {REFUSED[key]}")
    sizes = {keys[key] for key in ("mp_size", "tensor_parallel.tp_size") if key in keys} - {1}
    if len(sizes) > 1:
        raise InputError("mp_size and tensor_parallel.tp_size differ, but are two names of one number. Keep one.")
    tp_size = sizes.pop() if sizes and keys.get("tensor_parallel.enabled", True) else 1
    dtype = str(keys.get("dtype", torch.float16)).removeprefix("torch.")
    dtype, quantize = ("float16", "int8") if dtype == "int8" else (_DTYPES.get(dtype, dtype), None)
    model = inference.init_inference(model, dtype=dtype, tp_size=tp_size, quantize=quantize)
    if idle := [key for key, value in keys.items() if key in HINTS or (key in ALWAYS_ON and not value)]:
        refusals.tell(f"These keys of init_inference have no effect in zoo: {', '.join(idle)}.")
    return InferenceEngine(model)


def _flatten(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted keys, under their main names, and without those that are None."""
    keys: dict[str, Any] = {}
    for name, given in (item for source in sources for item in source.items()):
        name = ALIASES.get(name, name)
        if name == "moe" and isinstance(given, bool):
            given = {"enabled": given}
        if (is_section := name in ("tensor_parallel", "moe")) and not isinstance(given, (Mapping, type(None))):
            raise InputError(
                f"{name} is a section, so it cannot be {given!r}. Pass a dict, such as tp={{'tp_size': 2}}."
            )
        entries = {f"{name}.{inner}": value for inner, value in (given or {}).items()} if is_section else {name: given}
        for key, value in entries.items():
            if value is not None and keys.setdefault(key := ALIASES.get(key, key), value) != value:
                raise InputError(f"{key} is given twice, as {keys[key]!r} and as {value!r}. Keep one.")
    return keys
