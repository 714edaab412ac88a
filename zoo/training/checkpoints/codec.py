"""Nested state as JSON plus named tensors. Decoding builds only the types listed here, so it runs no code."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from zoo.errors import InputError
from zoo.training.checkpoints.tensor_file import DTYPE_NAMES

SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
TAGS = {kind: tag for tag, kind in (SEQUENCES | MAPPINGS).items()}
MAX_DEPTH = 64


def refusal(path: tuple[Any, ...], what: str) -> InputError:
    where = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
    return InputError(
        f"{where} cannot be saved in a checkpoint: it is {what}. Convert it to numbers, strings, bytes, "
        "dense tensors or arrays, or to dicts, lists, tuples or sets of these."
    )


def encode(value: Any, path: tuple[Any, ...], tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, named after their `path` and not copied."""
    kind = type(value)  # exact, since a subclass would not come back as itself
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        return {"tensor": add_tensor(value, path, tensors)}
    if kind is np.ndarray or isinstance(value, np.generic):
        try:
            tensor = torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise refusal(path, f"a NumPy value of type {value.dtype}") from None
        return {"array" if kind is np.ndarray else "scalar": add_tensor(tensor, path, tensors)}
    if kind is not list and kind not in TAGS:
        raise refusal(path, f"of type {kind.__module__}.{kind.__qualname__}")
    if len(path) > MAX_DEPTH:
        raise refusal(path[:3], f"nested in itself, or over {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        items = [[encode(part, (*path, key), tensors) for part in (key, item)] for key, item in value.items()]
    else:
        items = [encode(item, (*path, index), tensors) for index, item in enumerate(value)]
    return items if kind is list else {TAGS[kind]: items}


def add_tensor(tensor: torch.Tensor, path: tuple[Any, ...], tensors: dict[str, torch.Tensor]) -> str:
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise refusal(path, "a sparse, nested or meta tensor")
    if tensor.dtype not in DTYPE_NAMES:
        raise refusal(path, f"a tensor of type {tensor.dtype}")
    name = "/".join(map(str, path))
    while name in tensors:  # the keys 1 and "1" are spelt alike
        name += "'"
    tensors[name] = tensor
    return name


def decode(tree: Any, read: Callable[[str], Any]) -> Any:
    """The inverse of `encode`; `read` gives the tensor of a name."""
    if isinstance(tree, list):
        return [decode(item, read) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag in SEQUENCES:
        return SEQUENCES[tag](decode(content, read))
    if tag in MAPPINGS:
        return MAPPINGS[tag](dict(decode(content, read)))
    match tag:
        case "float":
            return float(content)
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            return read(content)
        case "array":
            return read(content).numpy()
        case "scalar":
            return read(content).numpy()[()]
    raise ValueError(f"unknown tag {tag!r}")
