"""The files by which DeepSpeed scripts know their runs: `latest`, and one file of weights."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from zoo.errors import CheckpointError
from zoo.observe.logs import log
from zoo.parallel import World
from zoo.training.checkpoints.folder import check_tag, is_checkpoint, list_checkpoints, sync
from zoo.training.engine import Engine, Folder
from zoo.training.zero import Replicas

LATEST = "latest"


def is_deepspeeds(path: Path) -> bool:
    """A tag that zoo has saved over counts as zoo's."""
    return any(path.glob("*mp_rank_*_states.pt")) and not is_checkpoint(path)


def choose(folder: Folder, tag: Any, world: World) -> Path | None:
    """Collective. The checkpoint that `tag` names, or else the one that rank 0 finds in `latest`."""
    root, tag = Path(folder), None if tag is None else str(tag)
    world.require_same({"the tag": tag})
    with world.together():
        if tag is None and world.rank == 0:
            tag = _read_latest(root)
        if tag is not None:
            check_tag(tag)
    tag = world.gather(tag)[0]
    return None if tag is None else root / tag


def _read_latest(root: Path) -> str | None:
    try:
        return (root / LATEST).read_text(encoding="utf-8", errors="replace").strip()
    except FileNotFoundError:
        tags = ", ".join(path.name for path in list_checkpoints(root))
        log.warning(f"Nothing was loaded, as {root} has no file `{LATEST}`." + f" Pass a tag: {tags}." * bool(tags))
        return None
    except OSError as error:
        raise CheckpointError(f"{root / LATEST} cannot be read: {error}. Check the path, or pass a tag.") from error


def write_latest(checkpoint: Path, world: World) -> None:
    """Collective."""
    _write(checkpoint.with_name(LATEST), lambda file: file.write(checkpoint.name.encode()), world)


def write_weights(engine: Engine, zero: Replicas, folder: Folder, filename: str, only_trained: bool) -> None:
    """Collective only if rank 0 lacks whole weights, as scripts call it there alone otherwise."""
    world, masters, is_whole = zero.layout.world, zero.named_masters(), engine._holds_whole_model
    if not is_whole:
        zero.meet()
    elif world.rank == 0:
        world = World(0, 1, 1, world.device)
    else:
        return
    with world.guard(), nullcontext() if is_whole else zero.masters():
        entries = engine.module.state_dict(keep_vars=True)
    state, copies = {}, dict[Tensor, Tensor | None]()  # tied names share a copy
    for name, entry in entries.items():
        if (master := masters.get(name)) is None:
            state[name] = entry.detach().cpu() if isinstance(entry, Tensor) else entry
        elif master.requires_grad or not only_trained:
            if master not in copies:
                whole = entry.detach() if is_whole else engine.full_parameter(name)
                dtype = engine.dtype if whole.is_floating_point() else whole.dtype
                copies[master] = whole.to("cpu", dtype) if world.rank == 0 else None
            state[name] = copies[master]
    _write(Path(folder, filename), lambda file: torch.save(state, file), world)


def _write(path: Path, fill: Callable[[IO[bytes]], Any], world: World) -> None:
    """Collective. Rank 0 writes the file whole, or leaves the old one."""
    partial = path.with_name(f".{path.name}.partial")
    with world.together():
        if world.rank == 0:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    fill(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
                sync(path.parent)
            except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
                with suppress(OSError):
                    partial.unlink()
                raise CheckpointError(f"Could not write {path}: {error}. Free some space, or fix the path.") from error
