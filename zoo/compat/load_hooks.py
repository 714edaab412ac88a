"""FSDP2's hooks on `load_state_dict`, which expect that all ranks load shards."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def loading_whole_weights(model: nn.Module) -> Iterator[None]:
    """Inside, `load_state_dict` only copies. The hooks would reshard, and take a gathered weight for a new shard."""
    tables = [
        t for part in model.modules() for t in (part._load_state_dict_pre_hooks, part._load_state_dict_post_hooks)
    ]
    taken = [
        (table, key, table.pop(key))
        for table in tables
        for key, hook in list(table.items())
        if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp")
    ]
    try:
        yield
    finally:
        for table, key, hook in taken:
            table[key] = hook
