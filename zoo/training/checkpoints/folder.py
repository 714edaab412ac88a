"""A folder of checkpoints: finding the newest, and adding and removing one so that a kill at any moment is safe."""

import contextlib
import errno
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zoo.errors import CheckpointError, InputError
from zoo.training.checkpoints.manifest import DATA_FILE, MANIFEST, Manifest

PARTIAL = ".zoo-partial-"  # starts the name of a folder that is being written
UNTIDY = ".zoo-untidy"  # in a checkpoint's folder: data files that no manifest lists are leftovers

log = logging.getLogger("zoo")


class Found(NamedTuple):
    path: Path
    sequence: int | None
    manifest: Manifest | None  # None unless the checkpoint is complete

    @property
    def is_original(self) -> bool:
        """False for a link, or for what a user copied or renamed to keep it."""
        return self.manifest is not None and self.manifest.tag == self.path.name and not self.path.is_symlink()


def check_tag(tag: object) -> None:
    text = tag if isinstance(tag, str) and tag.isprintable() else ""
    if not 0 < len(text.encode()) <= 200 or text[0] == "." or set(text) & set("/\\"):
        raise InputError(
            f"The tag {tag!r} cannot name a checkpoint. Use a string of 1 to 200 bytes, without slashes, "
            "that does not start with a dot."
        )


def data_files(path: Path) -> dict[str, int]:
    """The names of the data files in `path`, with their sequence numbers."""
    return {name: int(match[1]) for name in os.listdir(path) if (match := DATA_FILE.fullmatch(name))}


def is_checkpoint(path: Path) -> bool:
    """Whether a save was once completed at `path`, whatever became of it."""
    try:
        return (path / MANIFEST).exists() or (bool(data_files(path)) and not (path / UNTIDY).exists())
    except (FileNotFoundError, NotADirectoryError, PermissionError):  # as for lost+found
        return False


def examine(path: Path) -> Found:
    sequence = max(data_files(path).values(), default=None)
    try:
        manifest = Manifest.read(path)
        sequence = manifest.sequence
        manifest.check_sizes(path)
    except CheckpointError:
        if sequence is None:  # a later version may name its files otherwise
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                sequence = int(json.loads((path / MANIFEST).read_bytes())["sequence"])
        return Found(path, sequence, None)
    return Found(path, sequence, manifest)


def survey(folder: Path) -> list[Found]:
    """All checkpoints, damaged ones too, oldest first. One of unknown age may be the newest, so it comes last."""
    paths = folder.iterdir() if folder.is_dir() else ()
    found = [examine(path) for path in paths if not path.name.startswith(".") and is_checkpoint(path)]
    return sorted(found, key=lambda f: (f.sequence is None, f.sequence, f.is_original, f.path))


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    """The checkpoints in `folder` that have all their files at full size, oldest first."""
    return [found.path for found in survey(Path(folder)) if found.manifest]


def choose(folder: Path, tag: str | None) -> str:
    """The name in `folder` of the checkpoint to load; "" if it is `folder` itself."""
    path = folder / (tag or "")
    if tag is None and not (folder / MANIFEST).exists() and (found := survey(folder)):
        return found[-1].path.name
    if is_checkpoint(path):
        return tag or ""
    if not path.is_dir():
        raise CheckpointError(f"There is no checkpoint at {path}: no such folder. Check the path.")
    held = ", ".join(sorted(os.listdir(path))[:5]) or "nothing"
    raise CheckpointError(
        f"There is no zoo checkpoint at {path}: it holds {held}, and no {MANIFEST}. Pass a folder that "
        "save_checkpoint wrote; to start from another tool's weights, load them into the model before init_training."
    )


def begin(folder: Path, tag: str) -> tuple[str, int]:
    """Makes the partial folder of a new checkpoint. Returns its name and the sequence number."""
    target = folder / tag
    if (folder / MANIFEST).exists():
        raise CheckpointError(f"{folder} is itself a checkpoint. Save into the folder that holds it.")
    if target.is_symlink() or (target.exists() and not target.is_dir()):
        raise CheckpointError(f"{target} is a file or a link. Remove it, or choose another tag.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        sync(path.parent)
    sweep(folder)
    partial = folder / (PARTIAL + secrets.token_hex(8))
    partial.mkdir()
    return partial.name, 1 + max((found.sequence or 0 for found in survey(folder)), default=0)


def commit(partial: Path, manifest: Manifest) -> None:
    """One rename makes the checkpoint visible: that of the folder or, if the tag exists, that of the manifest."""
    manifest.check_sizes(partial)
    manifest.write(partial)
    sync(partial)
    target = partial.with_name(manifest.tag)
    if not target.exists():
        partial.rename(target)
        sync(target.parent)
        return
    (target / UNTIDY).touch()
    sync(target)
    for name in manifest.files:
        (partial / name).replace(target / name)
    sync(target)
    (partial / MANIFEST).replace(target / MANIFEST)
    sync(target)


def sweep(folder: Path, keep: int | None = None) -> None:
    """Removes leftovers, and all but the newest `keep` checkpoints. A failure here only costs space."""
    with only_logged(folder):
        for found in [found for found in survey(folder) if found.is_original][:-keep] if keep else ():
            with only_logged(found.path):
                (found.path / MANIFEST).replace(found.path / UNTIDY)
        for path in list(folder.iterdir()):
            with only_logged(path):
                if path.name.startswith(PARTIAL):
                    shutil.rmtree(path)
                elif os.path.exists(path / UNTIDY) and not path.is_symlink():
                    tidy(path)


@contextlib.contextmanager
def only_logged(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("Old checkpoint files in %s could not be removed: %s", path, error)


def tidy(path: Path) -> None:
    try:
        listed = set(Manifest.read(path).files) if (path / MANIFEST).exists() else set()
    except CheckpointError:
        return  # nothing tells the leftovers from what a user may want to rescue
    sync(path)  # the manifest that listed the leftovers must not come back after a power cut
    for name in data_files(path).keys() - listed:
        (path / name).unlink()
    if os.listdir(path) == [UNTIDY]:
        shutil.rmtree(path.rename(path.with_name(PARTIAL + secrets.token_hex(8))))
    else:  # a checkpoint, or a user's own files
        sync(path)
        (path / UNTIDY).unlink()


def sync(folder: Path) -> None:
    """Makes the names in `folder` durable, where the file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise
