"""What a script is told when it asks for a part of DeepSpeed that zoo lacks."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch.distributed as dist

from zoo.errors import UnsupportedError, unknown_keyword

PACKAGE = "zoo.deepspeed"
GENERAL_ADVICE = "Remove it, or see docs/migration.md for what zoo has."

# Names below `deepspeed.`, or after `engine.` those of an engine, by what to use instead.
_NAMES = {
    "Set zoo.pp_size in the config, pass the plain model, and call engine.train_step(batch).": """pipe PipelineModule
        PipelineEngine engine.train_batch""",
    "Call engine.evaluate(batches).": "engine.eval_batch",
    "Use a mixture of experts from transformers, and set zoo.ep_size in the config.": "moe",
    "Set zoo.sp_size in the config.": "sequence",
    "Set tensor_parallel.autotp_size in the config.": "tp_model_init",
    "Set zoo.activation_checkpointing in the config, or use torch.utils.checkpoint.": "checkpointing",
    "Use zoo.profile.": "profiling comm.log_summary",
    "Switch a monitor on in the config, and call engine.monitor.write_events.": "monitor",
    "Call engine.generate, which is fused.": "DeepSpeedHybridEngine zero.unwrap_model_for_generation",
    "Pass the model's name or folder in the place of the model.": "OnDevice utils.OnDevice",
    "Pass the plain model, which zoo fuses. zoo.register_policy adds an architecture.": """module_inject
        replace_transformer_layer DeepSpeedTransformerLayer ops.transformer engine.compile""",
    "Use deepspeed.ops.adam, or pass any torch optimizer to initialize.": "ops.lamb ops.lion ops.adagrad",
    "Remove it, as zoo's kernels need no builder.": "ops.op_builder",
    "Run `zoo convert`, or call engine.save_pretrained.": "checkpoint utils.zero_to_fp32",
    "Set zero_optimization.leaf_module in the config.": "utils.set_z3_leaf_modules zero.register_external_parameter",
    "Use the safe_get_full and safe_set_full functions.": """utils.safe_get_local_fp32_param utils.safe_get_local_grad
        utils.safe_get_local_optimizer_state utils.safe_set_local_fp32_param utils.safe_set_local_grad
        utils.safe_set_local_optimizer_state""",
    "Use the names in deepspeed, deepspeed.zero and deepspeed.utils. GatheredParameters needs no test of a "
    "parameter's status.": "runtime zero.ZeroParamStatus",
    "Set gradient_accumulation_steps, or call engine.train_step(batch), which takes a batch of any size.": """
        engine.no_sync engine.set_train_batch_size engine.set_train_micro_batch_size""",
    "Call engine.backward(loss), which scales and reduces.": "engine.scale engine.allreduce_gradients",
    "Set zero_optimization.offload_optimizer in the config.": "engine.offload_states engine.reload_states",
}
ADVICE = {name: advice for advice, names in _NAMES.items() for name in names.split()}


class MissingAttribute(UnsupportedError, AttributeError):
    """So that `hasattr` still answers."""


class MissingImport(UnsupportedError, ImportError):
    """So that a script's fallback for a missing import still runs."""


def message(name: str) -> str:
    general = "Use torch.distributed." if name.startswith("comm.") else GENERAL_ADVICE
    return f"zoo.deepspeed has no {name}. {ADVICE.get(name, general)}"


def for_module(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module of this package."""
    # Python drops that error's text in `from module import name`. But in a package it then looks for a submodule.
    vars(sys.modules[module]).setdefault("__path__", [])

    def refuse(name: str) -> NoReturn:
        raise MissingAttribute(message(f"{module}.{name}".removeprefix(f"{PACKAGE}.")))

    return refuse


class _LastFinder:
    """Is asked only for modules that no other finder has found."""

    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
        if fullname.startswith(f"{PACKAGE}."):
            raise MissingImport(message(fullname.removeprefix(f"{PACKAGE}.")))


sys.meta_path.append(_LastFinder)


def refuse_keyword(function: str, name: str, is_given: object, advice: str) -> None:
    if is_given:
        raise UnsupportedError(f"zoo does not implement {name} of {function}(). {advice}")


def refuse_unknown(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given) - set(known)):
        raise unknown_keyword(function, name, known)


def tell(text: str) -> None:
    """Warns once for the job, at the line of the script."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        warnings.warn(text, stacklevel=3)
