"""A folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import CONFIG_NAME

from zoo.errors import CheckpointError, InputError, ZooError
from zoo.training.checkpoints.folder import is_checkpoint, sync


def check_destination(folder: Path, source: Path, overwrite: bool) -> None:
    """`folder` is resolved already."""
    read = (source, *source.iterdir()) if source.is_dir() else (source,)
    # A link in the source may lead into the folder. A subfolder of the source that is the folder is not read.
    if source.exists() and any(p.resolve().is_relative_to(folder) for p in read if p == source or not p.is_dir()):
        raise InputError(f"{folder} is the source, or holds it. Choose another folder.")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    is_model = (folder / CONFIG_NAME).is_file() and not is_checkpoint(folder)
    if not is_model or any(path.is_dir() and path.name != ".cache" for path in folder.iterdir()):
        raise InputError(f"{folder} exists and is not just a model folder, so zoo will not replace it. Choose another.")
    if not overwrite:
        raise InputError(f"{folder} exists. Choose another folder, or pass --overwrite to replace all that it holds.")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` at the end."""
    work = folder.with_name(f".{folder.name}.zoo-partial")  # a fixed name, so that the next run clears a killed one's
    new, old = work / "new", work / "old"

    def clear() -> None:
        if old.exists() and not folder.exists():  # stopped between the two renames
            old.rename(folder)
        for path in (new, old):
            shutil.rmtree(path, ignore_errors=True)

    try:
        work.mkdir(parents=True, exist_ok=True)
        with _locked(work, folder):
            try:
                clear()
                new.mkdir()
                yield new
                for path in new.iterdir():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())  # some file systems report a full disk only now
                sync(new)
                if overwrite and folder.exists():
                    folder.rename(old)
                new.rename(folder)  # fails if something has filled `folder` meanwhile
                sync(folder.parent)
            finally:
                clear()
                shutil.rmtree(work, ignore_errors=True)
    except ZooError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Could not write {folder}: {error}. Free some space, or choose a place where a folder can be made."
        ) from error


@contextmanager
def _locked(work: Path, folder: Path) -> Iterator[None]:
    import fcntl  # not on Windows, where the other commands must still start

    with (work / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"Another conversion is writing {folder}. Wait, or choose another folder.") from None
        except OSError:  # a file system without locks
            pass
        yield
