"""zoo's errors. Each is also the built-in type that a caller would catch."""

import difflib
from collections.abc import Iterable


class ZooError(Exception):
    """The base of every error that zoo raises."""


class InputError(ZooError, ValueError):
    """An argument has a value that cannot work."""


class OutOfRangeError(InputError, IndexError):
    """A token id or a position lies outside its table."""


class ArgumentError(ZooError, TypeError):
    """An argument is unknown or of the wrong type."""


class UnsupportedError(ZooError, NotImplementedError, ValueError):
    """zoo has no fused form of this model or option."""


class OutOfMemoryError(ZooError, MemoryError):
    """An allocation cannot fit."""


class LoadError(ZooError, OSError):
    """A model's files are missing or damaged."""


class CheckpointError(ZooError, OSError):
    """A checkpoint could not be written, or is missing, damaged or another model's."""


class DiskError(ZooError, OSError):
    """A file that weights are streamed from could not be written or read, or has changed."""


class DistributedError(ZooError, RuntimeError):
    """Another rank failed, died or did not answer in time."""


class NumericalError(ZooError, RuntimeError):
    """The model produced scores from which no token can be picked."""


class KernelError(ZooError, RuntimeError):
    """A CUDA kernel did not compile, load or launch."""


class GraphError(ZooError, RuntimeError):
    """A CUDA graph could not be captured, or its replay was wrong."""


class ZooWarning(UserWarning):
    """The work goes on, but not as was asked for, such as on a slower path."""


def too_new(path: object, found: int, known: int) -> str:
    """What to say of a file that a later zoo wrote."""
    return f"{path} has format version {found}, and this zoo reads up to version {known}. Upgrade zoo."


# Other libraries' names for zoo's keywords, which a comparison of letters would miss or mistake.
_KNOWN_AS = {
    "learning_rate": "lr",
    "bf16": "dtype",
    "fp16": "dtype",
    "gradient_checkpointing": "activation_checkpointing",
    "max_grad_norm": "gradient_clipping",
    "load_in_4bit": "quantize",
    "load_in_8bit": "quantize",
    "tensor_parallel_size": "tp_size",
}
_OF_FROM_PRETRAINED = ("attn_implementation", "cache_dir", "local_files_only", "subfolder", "token", "variant")


def unknown_keyword(function: str, name: str, known: Iterable[str]) -> ArgumentError:
    names = list(known)
    close = [_KNOWN_AS[name]] if _KNOWN_AS.get(name) in names else difflib.get_close_matches(name, names, n=1)
    if name in _OF_FROM_PRETRAINED and "revision" in names:  # the function loads models by name
        advice = "Give it to from_pretrained, and pass the loaded model."
    else:
        advice = f"Did you mean {close[0]!r}?" if close else "Remove it."
    return ArgumentError(f"{function}() got an unknown keyword {name!r}. {advice}")
