"""safetensors files, streamed in small chunks.

The safetensors library wants all tensors contiguous on the host to write, and maps the whole file to read;
either would show as a second copy of the state.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
CHUNK_BYTES = 8 << 20


def serialize(tensors: dict[str, torch.Tensor], note: str) -> Iterator[bytes | memoryview]:
    """The file's bytes, in parts that are valid until the next is taken. `note` goes into its metadata."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # keeps every tensor aligned
    header: dict[str, dict] = {"__metadata__": {"format": "pt", "zoo": note}}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    buffer = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")  # one for all, or the heap fragments
    for name in names:
        for chunk in chunks(tensors[name].detach()):
            yield raw(buffer[: chunk.nbytes].view(chunk.dtype).view(chunk.shape).copy_(chunk))


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of at most CHUNK_BYTES that cover `tensor` in row-major order."""
    if tensor.nbytes > CHUNK_BYTES:
        rows = CHUNK_BYTES // tensor[0].nbytes
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from chunks(part)
    elif tensor.numel():
        yield tensor


def raw(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            self.start = 8 + int.from_bytes(file.read(8), "little")
            if self.start > size:
                raise ValueError(f"{path} is not a safetensors file")
            self.header = json.loads(file.read(self.start - 8))
        self.note = self.header.pop("__metadata__")["zoo"]
        for name, entry in self.header.items():
            start, end = entry["data_offsets"]
            nbytes = math.prod(entry["shape"]) * DTYPES[entry["dtype"]].itemsize
            if not 0 <= start <= end <= size - self.start or end - start != nbytes:
                raise ValueError(f"{path} does not hold the bytes of {name}")

    def read(self, name: str) -> torch.Tensor:
        entry = self.header[name]
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
        self.read_into(tensor, name, [0] * tensor.ndim)
        return tensor

    def read_into(self, target: torch.Tensor, name: str, corner: list[int]) -> None:
        """Fills `target` with the part of the tensor `name` that starts at `corner`."""
        if not target.numel():
            return
        entry = self.header[name]
        dtype, row_shape = DTYPES[entry["dtype"]], entry["shape"][1:]
        target, corner = torch.atleast_1d(target), corner or [0]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        columns = [slice(start, start + size) for start, size in zip(corner[1:], target.shape[1:], strict=True)]
        buffer = torch.empty(min(len(target), max(1, CHUNK_BYTES // row_bytes)), *row_shape, dtype=dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.start + entry["data_offsets"][0] + corner[0] * row_bytes)
            for part in target.split(len(buffer)):
                rows = buffer[: len(part)]
                if file.readinto(raw(rows)) != rows.nbytes:
                    raise OSError(f"{self.path} shrank while it was read")
                part.copy_(rows[:, *columns])
