"""What sequence parallelism asks of a model. `zoo.parallel.rows` shares out the tokens."""

from torch import nn

from zoo.errors import InputError, UnsupportedError
from zoo.inject.match import decoders
from zoo.parallel.layout import Sizes
from zoo.parallel.split import head_spans


def check_heads(model: nn.Module, sizes: Sizes) -> None:
    """In attention each sequence rank takes some of its tensor rank's heads."""
    if not (matches := decoders(model)):
        raise UnsupportedError(f"sp_size works on decoders that have a policy, and this is a {type(model).__name__}.")
    for match in matches:
        policy = match.policy(match.backbone.config)
        for spec in map(policy.attention, match.backbone.get_submodule(policy.blocks).children()):
            fewest = min(last - first for (first, last), _ in head_spans(spec.heads, spec.kv_heads, sizes.tp))
            if fewest < sizes.sp:
                whose = "this model has" if sizes.tp == 1 else "a tensor rank has only"
                raise InputError(f"sp_size is {sizes.sp}, but {whose} {fewest} attention heads.")
