"""The logger "zoo". It has no handler of its own, so warnings reach stderr until the program sets logging up."""

import logging
import os

import torch.distributed as dist

log = logging.getLogger("zoo")


def show(text: str) -> None:
    """For lines that the user asked for. Where logging is not set up to take them, they are printed."""
    if log.isEnabledFor(logging.INFO) and _takes_info(log):
        log.info(text, stacklevel=2)
    elif log.level <= logging.INFO:
        print(text, flush=True)


def _takes_info(logger: logging.Logger) -> bool:
    if any(handler.level <= logging.INFO for handler in logger.handlers):
        return True
    return logger.propagate and logger.parent is not None and _takes_info(logger.parent)


def _place() -> tuple[int, int]:
    """This process's rank, and the number of ranks. A monitor may report at exit, when the group is gone."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def _add_rank(record: logging.LogRecord) -> bool:
    rank, size = _place()
    record.rank = rank
    if size > 1:
        record.msg = f"[rank {rank}] {record.msg}"
    return True


log.addFilter(_add_rank)
