"""Checks a source's names and shapes against the model that its config describes."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from zoo.checkpoint.files import refuse_missing
from zoo.compat import pretrained
from zoo.compat.seq2seq import untie_head
from zoo.convert.source import Source
from zoo.errors import InputError
from zoo.training.checkpoints.tensor_file import chunks, raw

# Buffers that earlier versions of transformers saved, and that a model now computes.
COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention|crossattention)\.bias)$")
ADVICE = "Pass --config with the config that these weights were saved for."


def match(model: Any, source: Source, allows_spare: bool) -> tuple[dict[str, str], list[str]]:
    """The source's key for each name of the model, and the keys that are copied under their own names."""
    untie_head(model, lambda *keys: all(key in source.shapes for key in keys) and _differ(source, keys))
    state, names = model.state_dict(keep_vars=True), pretrained.loaded_names(model, source.shapes)
    shapes = {key: state[name].shape for key, name in names.items() if name is not None}
    holders = defaultdict(list)
    for key, name in names.items():
        if name is not None:
            holders[id(state[name])].append(key)
    lacking = {name: tensor.detach().to("meta") for name, tensor in state.items() if id(tensor) not in holders}
    copied = [key for key, name in names.items() if name is None]
    if copied:  # transformers joins or reshapes these as it loads, as it does experts
        lacking = pretrained.to_stored_layout(model, lacking)
        shapes |= {key: lacking.pop(key).shape for key in copied if key in lacking}
    for key, shape in shapes.items():
        if tuple(source.shapes[key]) != shape:
            raise InputError(f"{key} has shape {source.shapes[key]}, but the config implies {tuple(shape)}. {ADVICE}")
    spare = [key for key in source.shapes if key not in shapes and not COMPUTED.search(key)]
    if spare and not allows_spare:
        raise InputError(f"{type(model).__name__} has no place for {len(spare)} weights, such as {spare[0]}. {ADVICE}")
    refuse_missing(
        f"the source ({source.kind})", (name for name in lacking if not pretrained.may_be_missing(model, name))
    )
    for keys in holders.values():
        if _differ(source, keys):
            raise InputError(
                f"The config ties {' to '.join(keys)}, but their values differ. "
                "Pass --config with a config whose tie_word_embeddings is false."
            )
    found = {name: holders[id(tensor)][0] for name, tensor in state.items() if id(tensor) in holders}
    return found, list(dict.fromkeys([*copied, *spare]))


def _differ(source: Source, keys: Sequence[str]) -> bool:
    return len({id(source.tensors[key]) for key in keys}) > 1 and len({_digest(source, key) for key in keys}) > 1


def _digest(source: Source, key: str) -> bytes:
    """So that two large tensors are never in memory together."""
    digest = hashlib.sha256()
    for chunk in chunks(source.tensors[key]().detach()):
        digest.update(raw(chunk.double().contiguous()))
    return digest.digest()
