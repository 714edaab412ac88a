"""One function per fused op: it checks the arguments, then calls the active back end.

Activations are [rows, width], with the rows of a batch one after another. Sums are taken in float32,
and the residual stream stays in float32. Indices are not checked here, as that would stall a GPU:
callers check them where they enter.
"""

import torch
from torch import Tensor

from zoo.errors import InputError
from zoo.ops.abi import DTYPES
from zoo.ops.backends import active
from zoo.ops.quantized import Quantized
from zoo.ops.state import CacheView, SampleState, check_tensor
from zoo.ops.team import Team
from zoo.ops.weights import QKV, Activation, Experts, HeadNorms, Linear, Norm, Scoring


def embed(ids: Tensor, table: Tensor, residual: Tensor | None = None, first: int = 0) -> Tensor:
    """table[ids - first] + residual, in float32. An id outside the table is another rank's, and gets zeros."""
    _check_matrix("the embedding table", table)
    check_tensor("ids", ids, (ids.numel(),), torch.int64, table.device)
    check_tensor("the residual", residual, (ids.numel(), table.shape[1]), torch.float32, table.device)
    return active.get().embed(ids, table, residual, first)


def norm(
    x: Tensor,
    norm: Norm | None,
    dtype: torch.dtype = torch.float32,
    *,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    """scale * norm(x) + residual, with LayerNorm, RMSNorm or neither."""
    _check_input(x, norm)
    check_tensor("the residual", residual, x.shape, torch.float32, x.device)
    return active.get().norm(x, norm, dtype, scale, residual)


def rope_table(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """For each position, the cosines and then the sines of position * frequencies, times `scale`."""
    check_tensor("positions", positions, (positions.numel(),), torch.int64, frequencies.device)
    check_tensor("the RoPE frequencies", frequencies, (frequencies.numel(),), torch.float32, frequencies.device)
    return active.get().rope_table(positions, frequencies, scale)


def linear(
    x: Tensor,
    linear: Linear,
    *,
    norm: Norm | None = None,
    activation: Activation = "none",
    gate: Linear | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
    cap: float = 0.0,
) -> Tensor:
    """scale * y + residual, where n = norm(x), and y = activation(linear(n)) or activation(gate(n)) * linear(n).

    With a `cap`, the first term t becomes cap * tanh(t / cap).
    """
    _check_input(x, norm)
    _check_linear(linear, x, linear.features, linear.weight.dtype)
    if gate is not None:
        _check_linear(gate, x, linear.features, linear.weight.dtype)
        _check_coded_alike(linear, gate)
    check_tensor("the residual", residual, (x.shape[0], linear.features), torch.float32, x.device)
    return active.get().linear(x, linear, norm, activation, gate, residual, dtype, scale, cap)


def experts(x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    """residual + the sum over each row's best experts of softmax(scores) * expert(x). Reads no other expert."""
    _check_matrix("the input", x)
    (rows, width), down = x.shape, experts.down
    if down.ndim != 3 or not down.numel() or down.dtype not in DTYPES or not 0 < experts.top_k <= len(down):
        raise InputError(f"Cannot choose {experts.top_k} experts from weights of {down.dtype} {tuple(down.shape)}.")
    count, _, features = down.shape
    check_tensor("the experts' input", x, x.shape, torch.float32, x.device)
    check_tensor("the router's scores", scores, (rows, count), torch.float32, x.device)
    check_tensor(
        "the experts' gate and up weights", experts.gate_up, (count, 2 * features, width), down.dtype, x.device
    )
    check_tensor("the experts' down weights", down, (count, width, features), down.dtype, x.device)
    check_tensor("the residual", residual, x.shape, torch.float32, x.device)
    return active.get().experts(x, scores, experts, residual)


def qkv(x: Tensor, qkv: QKV, cache: CacheView, layer: int, *, norm: Norm | None, rope: Tensor | None) -> Tensor:
    """Projects norm(x), rotates queries and keys, writes keys and values to the cache, and returns the queries."""
    _check_input(x, norm)
    _check_cache(x, cache, layer, writes=True)
    layout = cache.layout
    for part in qkv.parts:
        _check_linear(part.linear, x, part.linear.features, layout.dtype)
        if part.run < 1 or part.count % part.run or (part is not qkv.query and part.run > 1):
            raise InputError(f"{part.count} heads cannot come in runs of {part.run} here.")
        end = part.first + (part.count // part.run - 1) * part.stride + (span := part.run * layout.head_dim)
        if part.first < 0 or part.count < 1 or part.stride < span or end > part.linear.features:
            raise InputError(f"{part.count} heads of {layout.head_dim} do not fit in {part.linear.features} features.")
    _check_coded_alike(*(part.linear for part in qkv.parts))
    if not qkv.key.count == qkv.value.count == layout.kv_heads:
        raise InputError(f"The cache has {layout.kv_heads} heads, but the projection has {qkv.key.count}.")
    if rope is not None and layout.head_dim % 2:
        raise InputError(f"RoPE needs an even head size, not {layout.head_dim}.")
    check_tensor("the RoPE table", rope, (x.shape[0], layout.head_dim), torch.float32, x.device)
    return active.get().qkv(x, qkv, norm, rope, cache, layer)


def rotate(
    query: Tensor,
    cache: CacheView,
    layer: int,
    rope: Tensor | None,
    neighbours: bool = False,
    norms: HeadNorms | None = None,
    team: Team | None = None,
) -> None:
    """Norms and then rotates the queries and this call's keys in the cache, in place, where `qkv` cannot.

    `rope` may turn only the first features of a head, and pair `neighbours` and not the two halves of those.
    """
    heads, layout = _check_queries(query, cache, layer, writes=True), cache.layout
    if rope is not None:
        width = min(rope.shape[-1], layout.head_dim) // 2 * 2
        check_tensor("the RoPE table", rope, (len(query), width), torch.float32, layout.device)
    squares = None
    if norms is not None:
        pair = norms.query, norms.key
        if len({(norm.kind, norm.eps) for norm in pair}) > 1:
            raise InputError("The norms of queries and keys must have one kind and one eps.")
        for norm, count in zip(pair, (heads, layout.kv_heads) if norms.shares else (1, 1), strict=True):
            if norms.shares and (norm.kind != "rms" or norm.weight is None or norm.bias is not None):
                raise InputError("A norm that spans heads must be an RMSNorm with weights.")
            for tensor in (norm.weight, norm.bias):
                check_tensor("a head norm's weight", tensor, (count * layout.head_dim,), layout.dtype, layout.device)
        if norms.shares:
            squares = all_reduce(active.get().head_squares(query, cache, layer, norms.shares), team)
    active.get().rotate(query, cache, layer, rope, neighbours, norms, squares)


def attention(query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
    """Causal attention over the cache, which holds this call's keys already, or cross-attention over a fixed one."""
    heads, layout = _check_queries(query, cache, layer), cache.layout
    check_tensor("the ALiBi slopes", scoring.slopes, (heads,), torch.float32, layout.device)
    if scoring.window < 0 or (cache.is_fixed and (scoring.window or scoring.learned or scoring.slopes is not None)):
        raise InputError(f"An attention window cannot be {scoring.window}, and cross-attention knows no distances.")
    if learned := scoring.learned:
        check_tensor("a bias", learned.table[0], (heads,), layout.dtype, layout.device)
        check_tensor("the buckets", learned.buckets, (learned.buckets.numel(),), torch.int32, layout.device)
    return active.get().attention(query, scoring, cache, layer)


def sample(logits: Tensor, state: SampleState) -> None:
    """Picks each running row's next token into `state.tokens`, and updates `state.seen` and `state.status`."""
    check_tensor("the logits", logits, state.seen.shape, torch.float32, state.seen.device)
    active.get().sample(logits, state)


def advance(positions: Tensor, cache: CacheView) -> None:
    """Moves a decode step on by one token. Before the next step, the caller must see to it that the cache has room."""
    check_tensor("positions", positions, (cache.batch,), torch.int64, cache.layout.device)
    active.get().advance(positions, cache)


def all_reduce(x: Tensor, team: Team | None, first: int = 0, total: int | None = None) -> Tensor:
    """The sum over the ranks, bit for bit the same on each. `x` may be the columns from `first` on, of `total`."""
    if team is None:
        return x
    _check_matrix("a rank's part", x)
    check_tensor("a rank's part", x, x.shape, torch.float32, x.device)
    if not 0 <= first <= (total := total or x.shape[1]) - x.shape[1]:
        raise InputError(f"{x.shape[1]} columns from {first} on do not fit in {total}.")
    return active.get().all_reduce(x, team, first, total)


def _check_matrix(name: str, x: Tensor) -> None:
    if x.ndim != 2 or not x.numel() or x.dtype not in DTYPES or not x.is_contiguous():
        raise InputError(f"Expected {name} to be a dense float matrix, but it is {x.dtype} {tuple(x.shape)}.")


def _check_input(x: Tensor, norm: Norm | None) -> None:
    _check_matrix("the input", x)
    if norm is not None and norm.weight is not None:
        check_tensor("a norm's weight", norm.weight, x.shape[1:], norm.weight.dtype, x.device)
        check_tensor("a norm's bias", norm.bias, x.shape[1:], norm.weight.dtype, x.device)


def _check_linear(linear: Linear, x: Tensor, features: int, dtype: torch.dtype) -> None:
    check_tensor("a projection's weight", linear.weight, (max(1, features), x.shape[1]), dtype, x.device)
    check_tensor("a projection's bias", linear.bias, (features,), dtype, x.device)


def _check_coded_alike(*linears: Linear) -> None:
    weights = [linear.weight for linear in linears]
    if len({isinstance(weight, Quantized) and (weight.bits, weight.first_column) for weight in weights}) > 1:
        raise InputError("The projections of one input must all be plain, or all be quantized alike.")


def _check_queries(query: Tensor, cache: CacheView, layer: int, writes: bool = False) -> int:
    """Returns their heads."""
    _check_cache(query, cache, layer, writes)
    layout = cache.layout
    heads = max(1, query.shape[-1] // (layout.kv_heads * layout.head_dim)) * layout.kv_heads
    check_tensor("the queries", query, (query.shape[0], heads * layout.head_dim), layout.dtype, layout.device)
    return heads


def _check_cache(x: Tensor, cache: CacheView, layer: int, writes: bool) -> None:
    if writes and cache.is_fixed:
        raise InputError("A fixed cache takes no keys.")
    if x.shape[0] != cache.batch * cache.tokens or not 0 <= layer < cache.layout.layers:
        raise InputError(f"{x.shape[0]} rows of layer {layer} do not fit a cache for {cache.batch} x {cache.tokens}.")
