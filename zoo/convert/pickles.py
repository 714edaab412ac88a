"""Reads what `torch.save` wrote without importing or calling anything that the file names, and without its tensors."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from zoo.errors import CheckpointError, ZooError

RECOPY = "Copy the checkpoint again, or convert an earlier one."
STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DTYPES |= {f"{kind}Storage": DTYPES[name] for kind, name in STORAGES.items()}
OLD_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class Record:
    """Stands for any class, function or object of the pickle's. It keeps what it is given and does nothing."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Record":
        return Record(self, *args)

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def _drop(self, *_: Any) -> None:
        """Unpickling fills subclasses of dict, list and set through these methods."""

    __setitem__ = append = extend = add = _drop


@dataclass
class _Storage:
    path: Path
    dtype: torch.dtype
    size: int  # in bytes
    start: int = -1


@dataclass(frozen=True)
class Stored:
    """A tensor that stays in its file until it is read."""

    storage: _Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        return self.numel and 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def check(self) -> Self:
        numbers = (self.offset, *self.shape, *self.stride)
        if not all(type(number) is int and number >= 0 for number in numbers) or (
            self.numel and (self.offset + self.span) * self.dtype.itemsize > self.storage.size
        ):
            raise ValueError(f"a tensor of shape {self.shape} reaches outside its storage")
        return self

    def read(self) -> Tensor:
        with understood(self.storage.path):
            flat = torch.empty(self.span, dtype=self.dtype)
            self._fill(flat, 0)
            return flat.as_strided(self.shape, self.stride).contiguous()

    def read_into(self, out: Tensor, start: int = 0) -> None:
        """Fills the flat tensor `out` with the elements from `start` on, in row-major order."""
        with understood(self.storage.path):
            if not 0 <= start <= self.numel - len(out):
                raise ValueError(f"elements {start} to {start + len(out)} are wanted of a tensor of {self.numel}")
            if self.stride == (1,) and out.dtype == self.dtype:
                self._fill(out, start)
            else:
                out.copy_(self.read().flatten()[start : start + len(out)])

    def _fill(self, out: Tensor, start: int) -> None:
        # Plain reads, since mapped pages would stay resident.
        if len(out):
            with self.storage.path.open("rb") as file:
                file.seek(self.storage.start + (self.offset + start) * self.dtype.itemsize)
                if file.readinto(out.view(torch.uint8).numpy().data) != out.nbytes:
                    raise EOFError("it ends inside a tensor")


def _tensor(storage: _Storage, offset: int, shape: Any, stride: Any, *rest: Any) -> Stored:
    if any(isinstance(flags, dict) and (flags.get("neg") or flags.get("conj")) for flags in rest):
        raise ValueError("a tensor is stored as a negated or conjugated view")
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
    return Stored(storage, dtype, offset, tuple(shape), tuple(stride)).check()


BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    **dict.fromkeys([f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")], _tensor),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    # A tensor with attributes. `build` can only be one of these builders or a Record.
    "torch._tensor._rebuild_from_type_v2": lambda build, _, args, state: build(*args),
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in DTYPES:
            return DTYPES[name]
        if build := BUILDERS.get(f"{module}.{name}"):
            return lambda *args: build(*args)  # a new function, as a pickle can set attributes on what it gets
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":
            return Record(pid)
        _, dtype, key, _, count, *view = pid
        if getattr(dtype, "name", "") == "torch.storage.UntypedStorage":
            dtype = torch.uint8
        if not isinstance(dtype, torch.dtype) or any(view):
            raise ValueError(f"it has a storage of the unknown kind {getattr(dtype, 'name', dtype)}")
        return self.storages.setdefault(key, _Storage(self.path, dtype, count * dtype.itemsize))


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, size: int) -> None:
        self.file, self.start, self.size = file, start, size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (self.start, self.file.tell(), self.start + self.size)[whence]
        return self.file.seek(max(origin + offset, self.start)) - self.start

    def readinto(self, buffer: Any) -> int:
        return self.file.readinto(memoryview(buffer)[: max(self.start + self.size - self.file.tell(), 0)])


@contextmanager
def understood(path: Path) -> Iterator[None]:
    """A damaged file can hold anything, so whatever goes wrong in reading it becomes an error that names it."""
    try:
        yield
    except (ZooError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise CheckpointError(f"{error.filename} is missing. {RECOPY}") from error
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error}. Check its permissions and its disk.") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CheckpointError(f"{path} is truncated, damaged or of an unknown layout ({cause}). {RECOPY}") from error


def load_pickle(path: Path) -> Any:
    """The contents of a plain pickle."""
    with understood(path), path.open("rb") as file:
        return _Unpickler(file, path).load()


def load(path: Path, start: int = 0, size: int | None = None) -> Any:
    """What `torch.save` wrote to a file, or to a stretch of one: `Stored` for tensors, `Record` for other objects."""
    with understood(path), path.open("rb") as file:
        if size is None and file.read(len(OLD_MAGIC)) == OLD_MAGIC:
            return _load_old(file, path)
        with zipfile.ZipFile(_Window(file, start, path.stat().st_size if size is None else size)) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
                raise CheckpointError(f"{path} was compressed after torch.save wrote it. Use the original file.")
            if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
                raise CheckpointError(f"{path} is big-endian. Save it again on a little-endian machine.")
            unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), path)
        contents = unpickler.load()
        for key, storage in unpickler.storages.items():
            entry = entries[f"data/{key}"]
            file.seek(start + entry.header_offset)
            magic, name, extra = struct.unpack("<4s22xHH", file.read(30))
            if magic != b"PK\3\4" or entry.file_size < storage.size:
                raise ValueError(f"storage {key} is not whole")
            storage.start = file.tell() + name + extra
        return contents


def _load_old(file: IO[bytes], path: Path) -> Any:
    """Before torch 1.6: a row of pickles, and then each storage after its length."""
    readers = [_Unpickler(file, path) for _ in range(4)]
    _, _, contents, keys = (reader.load() for reader in readers)
    storages, position = readers[2].storages, file.tell()
    for key in keys:
        storages[key].start = position + 8
        position += 8 + storages[key].size
    if set(keys) != set(storages) or position > path.stat().st_size:
        raise EOFError("it ends before its last tensor")
    return contents


def pointed_at(pointer: Path, folder_name: Callable[[str], str] = str) -> Path:
    """The folder beside it that a file such as `latest` names."""
    with understood(pointer):
        name = folder_name(pointer.read_text().strip())
        if not name or Path(name).is_absolute() or ".." in Path(name).parts or not (pointer.parent / name).is_dir():
            raise CheckpointError(f"{pointer} names {name!r}, which is no folder beside it. Pass one step's folder.")
    return pointer.parent / name
