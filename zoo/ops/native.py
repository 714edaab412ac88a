"""Turns op calls into the structs of `ops.h`. A subclass decides how a struct is launched."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import Structure
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo.ops.abi import DTYPES, abi
from zoo.ops.quantized import Quantized, memory_of
from zoo.ops.quantized.rounding import wants_exact_products
from zoo.ops.reference.experts import mix
from zoo.ops.state import CacheView, SampleState
from zoo.ops.team import Team
from zoo.ops.weights import QKV, Activation, Experts, HeadNorms, Linear, Norm, Scoring

NORMS = {"layer": abi.NORM_LAYER, "rms": abi.NORM_RMS, "rms_plus_one": abi.NORM_RMS_PLUS_ONE}
# A CPU shares the keys of a few queries out among its threads, as there may be fewer heads than threads.
MAX_SPLIT_TOKENS, MAX_KEY_SPLITS, ENOUGH_TASKS = 16, 16, 128


class NativeBackend(ABC):
    name: str
    detail: str

    @abstractmethod
    def launch(self, args: Structure) -> None: ...

    @abstractmethod
    def library_multiplies(self, rows: int, dtype: torch.dtype) -> bool:
        """Whether torch makes a product of this size, leaving the kernel only its epilogue."""

    def library_takes(self, rows: int, weight: Tensor) -> bool:
        """A CPU multiplies integers faster than the floats that they would be widened to."""
        return not (self.name == "cpu" and isinstance(weight, Quantized)) and self.library_multiplies(
            rows, weight.dtype
        )

    def library_product(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)

    def may_wait(self) -> bool:
        """Whether the host may read a result, which it may not in a step that is to be replayed."""
        return True

    def address(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else memory_of(tensor).data_ptr()

    def empty(self, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=like.device)

    def embed(self, ids: Tensor, table: Tensor, residual: Tensor | None, first: int = 0) -> Tensor:
        rows, width = ids.shape[0], table.shape[1]
        out = self.empty(table, rows, width, torch.float32)
        args = abi.EmbedArgs(op=abi.OP_EMBED, rows=rows, width=width, dtype=DTYPES[table.dtype])
        args.first, args.count, args.coding = first, len(table), self._coding(table)
        self._launch(args, ids=ids, table=table, residual=residual, out=out)
        return out

    def norm(
        self, x: Tensor, norm: Norm | None, dtype: torch.dtype, scale: float = 1.0, residual: Tensor | None = None
    ) -> Tensor:
        out = self.empty(x, x.shape[0], x.shape[1], dtype)
        args = abi.NormArgs(op=abi.OP_NORM, input=self._input(x, norm), out_dtype=DTYPES[dtype], scale=scale)
        self._launch(args, out=out, residual=residual)
        return out

    def rope_table(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        rows, pairs = positions.shape[0], frequencies.shape[0]
        out = self.empty(frequencies, rows, 2 * pairs, torch.float32)
        args = abi.RopeTableArgs(op=abi.OP_ROPE_TABLE, rows=rows, pairs=pairs, scale=scale)
        self._launch(args, positions=positions, frequencies=frequencies, out=out)
        return out

    def linear(
        self,
        x: Tensor,
        linear: Linear,
        norm: Norm | None,
        activation: Activation,
        gate: Linear | None,
        residual: Tensor | None,
        dtype: torch.dtype,
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Tensor:
        products = self._library_products(x, norm, [linear] if gate is None else [linear, gate])
        out = self.empty(x, x.shape[0], linear.features, dtype)
        args = abi.LinearArgs(op=abi.OP_LINEAR, input=self._input(x, norm), up=self._projection(linear, products))
        args.dtype, args.out_dtype = DTYPES[linear.weight.dtype], DTYPES[dtype]
        args.activation, args.scale, args.cap = getattr(abi, f"ACT_{activation.upper()}"), scale, cap
        if gate is not None:
            args.gate = self._projection(gate, products)
        self._launch(args, residual=residual, out=out)
        return out

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        (count, width, features), dtype, slots = experts.down.shape, experts.down.dtype, len(x) * experts.top_k
        if self.may_wait() and self.library_takes(slots // count, experts.down):
            return mix(self.linear, x, scores, experts, residual)
        tables, hidden = self.empty(x, 4, slots, torch.int32), self.empty(x, slots, features, dtype)
        routing = abi.Routing(len(x), count, experts.top_k, *map(self.address, tables))
        self._launch(abi.RouteArgs(abi.OP_ROUTE, None, experts.normalizes, routing), scores=scores)
        up = abi.ExpertsArgs(abi.OP_EXPERTS_UP, self._input(x, None), routing, None, DTYPES[dtype], features)
        up.activation = getattr(abi, f"ACT_{experts.activation.upper()}")
        up.coding = self._coding(experts.gate_up)
        self._launch(up, weights=experts.gate_up, out=hidden)
        out = self.empty(x, len(x), width, torch.float32)
        down = abi.ExpertsArgs(abi.OP_EXPERTS_DOWN, self._input(hidden, None), routing, None, DTYPES[dtype], width)
        down.coding = self._coding(experts.down)
        self._launch(down, weights=experts.down, residual=residual, out=out)
        return out

    def qkv(self, x: Tensor, qkv: QKV, norm: Norm | None, rope: Tensor | None, cache: CacheView, layer: int) -> Tensor:
        products = self._library_products(x, norm, [part.linear for part in qkv.parts])
        out = self.empty(x, x.shape[0], qkv.query.count * cache.layout.head_dim, cache.layout.dtype)
        args = abi.QkvArgs(op=abi.OP_QKV, input=self._input(x, norm), dtype=DTYPES[out.dtype])
        args.query, args.key, args.value = (
            abi.Heads(self._projection(part.linear, products), part.count, part.first, part.stride)
            for part in qkv.parts
        )
        args.cache, args.query_run = self._cache(cache, layer), qkv.query.run
        self._launch(args, rope=rope, out=out)
        return out

    def head_squares(self, query: Tensor, cache: CacheView, layer: int, shares: tuple[float, float]) -> Tensor:
        out, args = self.empty(query, len(query), 2, torch.float32), self._heads(query, cache, layer)
        args.op, (args.query_share, args.key_share) = abi.OP_HEAD_SQUARES, shares
        self._launch(args, squares=out)
        return out

    def rotate(
        self,
        query: Tensor,
        cache: CacheView,
        layer: int,
        rope: Tensor | None,
        neighbours: bool,
        norms: HeadNorms | None,
        squares: Tensor | None,
    ) -> None:
        args = self._heads(query, cache, layer)
        args.op, args.pairs, args.neighbours = abi.OP_ROTATE, 0 if rope is None else rope.shape[1] // 2, neighbours
        if norms is not None:
            args.norm, args.eps = NORMS[norms.query.kind], norms.query.eps
            args.query_weight, args.query_bias = self.address(norms.query.weight), self.address(norms.query.bias)
            args.key_weight, args.key_bias = self.address(norms.key.weight), self.address(norms.key.bias)
        self._launch(args, rope=rope, squares=squares)

    def attention(self, query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
        out = self.empty(query, query.shape[0], query.shape[1], query.dtype)
        args = abi.AttentionArgs(op=abi.OP_ATTENTION, dtype=DTYPES[query.dtype], cache=self._cache(cache, layer))
        args.tokens, args.heads = cache.tokens, query.shape[1] // cache.layout.head_dim
        args.scale, args.window, args.average_when_blind = scoring.scale, scoring.window, scoring.average_when_blind
        args.cap, args.sees_past = scoring.cap, cache.is_fixed
        if learned := scoring.learned:
            args.bucket_bias, args.bucket_stride = self.address(learned.table), learned.table.stride(0)
            args.buckets, args.reach = self.address(learned.buckets), len(learned.buckets)
        partials = arrivals = None
        groups = cache.batch * cache.layout.kv_heads
        if self.name == "cpu" and cache.tokens <= MAX_SPLIT_TOKENS and 2 * groups <= ENOUGH_TASKS:
            args.splits = splits = min(MAX_KEY_SPLITS, ENOUGH_TASKS // groups)
            partials = self.empty(query, len(query) * args.heads * splits, cache.layout.head_dim + 2, torch.float32)
            arrivals = query.new_zeros(groups, dtype=torch.int32)
        self._launch(args, query=query, slopes=scoring.slopes, out=out, partials=partials, arrivals=arrivals)
        return out

    def sample(self, logits: Tensor, state: SampleState) -> None:
        args = abi.SampleArgs(op=abi.OP_SAMPLE, batch=logits.shape[0], vocab=logits.shape[1])
        buffers = {name: getattr(state, name) for name in ("uniform", "stops", "seen", "status", "tokens")}
        self._launch(args, logits=logits, settings=state.state, **buffers)

    def advance(self, positions: Tensor, cache: CacheView) -> None:
        self._launch(abi.AdvanceArgs(op=abi.OP_ADVANCE, batch=cache.batch), positions=positions, cache=cache.state)

    def all_reduce(self, x: Tensor, team: Team, first: int, total: int) -> Tensor:
        out = self.empty(x, len(x), total, torch.float32)
        if self.name == "cpu" and team.mailboxes is not None:
            args = abi.ExchangeArgs(abi.OP_EXCHANGE, team.packed(), None, *x.shape, first, total)
            self._launch(args, input=x, out=out)
        else:
            self.call_library(functools.partial(team.sum_into, out.detach(), x.detach(), first))
        return out

    def call_library(self, function: Callable[[], object]) -> None:
        """In its turn among the launches."""
        function()

    def _launch(self, args: Structure, **tensors: Tensor | None) -> None:
        for field, tensor in tensors.items():
            setattr(args, field, self.address(tensor))
        self.launch(args)

    def _input(self, x: Tensor, norm: Norm | None) -> Structure:
        packed = abi.Input(self.address(x), DTYPES[x.dtype], *x.shape)
        if norm is not None:
            packed.norm, packed.eps = NORMS[norm.kind], norm.eps
            if norm.weight is not None:
                packed.norm_dtype = DTYPES[norm.weight.dtype]
                packed.norm_weight, packed.norm_bias = self.address(norm.weight), self.address(norm.bias)
        return packed

    def _projection(self, linear: Linear, products: dict[Linear, Tensor]) -> Structure:
        weight, bias, product = map(self.address, (linear.weight, linear.bias, products.get(linear)))
        return abi.Projection(weight, bias, product, linear.features, self._coding(linear.weight))

    def _coding(self, weight: Tensor) -> Structure:
        if not isinstance(weight, Quantized):
            return abi.Coding()
        is_exact = wants_exact_products.get()
        return abi.Coding(weight.bits, self.address(weight.scales), weight.first_row, weight.first_column, is_exact)

    def _cache(self, cache: CacheView, layer: int) -> Structure:
        layout = cache.layout
        return abi.CacheLayer(self.address(cache.state), layer, cache.batch, layout.kv_heads, layout.head_dim)

    def _heads(self, query: Tensor, cache: CacheView, layer: int) -> Any:
        heads = query.shape[1] // cache.layout.head_dim
        return abi.RotateArgs(
            0, self.address(query), DTYPES[query.dtype], cache.tokens, heads, self._cache(cache, layer)
        )

    def _library_products(self, x: Tensor, norm: Norm | None, linears: list[Linear]) -> dict[Linear, Tensor]:
        dtype = linears[0].weight.dtype
        if not self.library_takes(x.shape[0], linears[0].weight):
            return {}
        x = x.to(dtype) if norm is None else self.norm(x, norm, dtype)
        return {linear: self.library_product(x, linear.weight) for linear in dict.fromkeys(linears)}
