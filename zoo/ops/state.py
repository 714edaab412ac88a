"""What changes from one replay to the next. Each object keeps a copy of itself in device memory for the kernels."""

import copy
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.abi import abi, struct_buffer, write_struct

RUNNING, FINISHED, INVALID = abi.ROW_RUNNING, abi.ROW_FINISHED, abi.ROW_INVALID


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device

    def shape(self, batch: int, capacity: int) -> tuple[int, ...]:
        return self.layers, 2, batch, self.kv_heads, capacity, self.head_dim


class CacheView:
    """Where a call of `batch` x `tokens` reads and writes keys and values. It can be pointed at any cache.

    The call takes the cache's first sequences. If it `has_filler`, the cache may hold fewer than `batch`, and the
    CUDA kernels leave the other rows out.
    If it `is_fixed`, as for cross-attention, the call adds no keys, and each query sees all that are there.
    """

    storage: Tensor
    key_positions: Tensor | None
    pointing: object  # a new one each time that the view is pointed anew
    past: int  # as the reference back end has it; kernels read and advance the one in `state`

    def __init__(
        self, layout: CacheLayout, batch: int, tokens: int, has_filler: bool = False, is_fixed: bool = False
    ) -> None:
        self.layout, self.batch, self.tokens, self.has_filler = layout, batch, tokens, has_filler
        self.is_fixed = is_fixed
        self.state = struct_buffer(abi.CacheState, layout.device)

    def point_at(self, storage: Tensor, past: int, key_positions: Tensor | None) -> None:
        """`key_positions` is int32 [batch, capacity]: -1 for padding, else the number of real keys before."""
        layout, capacity = self.layout, storage.shape[-2]
        batch = storage.shape[2] if self.has_filler else max(self.batch, storage.shape[2])
        check_tensor("the cache", storage, layout.shape(batch, capacity), layout.dtype, layout.device, dense=False)
        aligned = storage.data_ptr() % 16 == 0 and storage.stride(0) % layout.head_dim == 0
        if not (aligned and storage[0].is_contiguous()):
            raise InputError("The cache must be aligned to 16 bytes, and each of its layers contiguous.")
        check_tensor("key_positions", key_positions, (batch, capacity), torch.int32, layout.device)
        if not (0 < past <= capacity if self.is_fixed else 0 <= past <= capacity - self.tokens):
            raise InputError(f"A cache with room for {capacity} tokens cannot take {self.tokens} after {past}.")
        if batch > self.batch:
            storage = storage[:, :, : self.batch]
            key_positions = None if key_positions is None else key_positions[: self.batch]
        self.storage, self.past, self.key_positions, self.pointing = storage, past, key_positions, object()
        state = abi.CacheState(data=storage.data_ptr(), layer_stride=storage.stride(0), capacity=capacity, past=past)
        state.sequences = batch
        state.key_positions = None if key_positions is None else key_positions.data_ptr()
        write_struct(state, self.state)

    @property
    def length(self) -> int:
        """The keys that the call's last query sees."""
        return self.past + (0 if self.is_fixed else self.tokens)

    def release(self) -> None:
        """Lets the cache's memory go."""
        vars(self).pop("storage", None)
        self.key_positions = None


@dataclass(frozen=True)
class SampleSettings:
    greedy: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalty: float = 1.0
    ban_stops: bool = False
    pad: int = 0  # what a finished row gets


class SampleState:
    """The buffers of `ops.sample`; `ops.h` describes each."""

    def __init__(self, tokens: Tensor, vocab: int) -> None:
        batch, device = len(tokens), tokens.device
        check_tensor("tokens", tokens, (batch,), torch.int64, device)
        self.tokens = tokens
        self.uniform = torch.zeros(batch, dtype=torch.float32, device=device)
        self.stops = torch.zeros(vocab, dtype=torch.bool, device=device)
        self.seen = torch.zeros(batch, vocab, dtype=torch.bool, device=device)
        self.status = torch.zeros(batch, dtype=torch.uint8, device=device)
        self.state = struct_buffer(abi.SampleSettings, device)
        self._settings = [SampleSettings()]  # in a list, so that `first` shares it
        self.configure(self.settings)

    @property
    def settings(self) -> SampleSettings:
        return self._settings[0]

    def first(self, batch: int) -> "SampleState":
        """The state of the first rows, in the same memory. The others are marked as finished."""
        part = copy.copy(self)
        for name in ("tokens", "uniform", "seen", "status"):
            setattr(part, name, getattr(self, name)[:batch])
        self.status[batch:] = FINISHED
        return part

    def take_rows(self, other: "SampleState", rows: list[int]) -> None:
        """Goes on where those rows of `other` stand."""
        for name in ("tokens", "seen", "status"):
            getattr(self, name).copy_(getattr(other, name)[rows])
        self.stops.copy_(other.stops)
        self.configure(other.settings)

    def draw_among(self, batch: int, rows: list[int]) -> None:
        """Draws as a whole `batch` does, and keeps the numbers of these rows of it."""
        drawn = torch.empty(batch, dtype=torch.float32, device="cpu").uniform_()[rows]
        self.uniform.copy_(drawn.pin_memory() if self.uniform.is_cuda else drawn, non_blocking=self.uniform.is_cuda)

    def draw(self) -> None:
        """From torch's CPU generator: `torch.manual_seed` repeats a run, and a GPU's is locked during any capture."""
        if self.uniform.is_cpu:
            self.uniform.uniform_()
        else:
            drawn = torch.empty_like(self.uniform, device="cpu", pin_memory=self.uniform.is_cuda).uniform_()
            self.uniform.copy_(drawn, non_blocking=self.uniform.is_cuda)

    def configure(self, settings: SampleSettings) -> None:
        in_range = 0 <= settings.top_p <= 1 and 0 <= settings.min_p <= 1 and 0 <= settings.pad < len(self.stops)
        if not (in_range and settings.temperature > 0 and settings.penalty > 0):
            raise InputError(f"A sampling setting is out of range: {settings}.")
        self._settings[0] = settings
        write_struct(abi.SampleSettings(**asdict(settings)), self.state)


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    dense: bool = True,
) -> None:
    """Kernels see only addresses, so everything about a tensor is checked here first."""
    if tensor is None:
        return
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise InputError(f"Expected {name} to be {dtype} {tuple(shape)} on {device}, but it is {found}.")
    if dense and (not tensor.is_contiguous() or getattr(tensor, "is_transposed", False)):
        raise InputError(f"Expected {name} to be contiguous, but its strides are {tensor.stride()}.")
