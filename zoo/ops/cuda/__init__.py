"""The back end that runs the CUDA kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zoo.observe import marks
from zoo.ops.abi import DTYPES, abi
from zoo.ops.cuda.diffusion_plans import DIFFUSION_PLANS
from zoo.ops.cuda.gpu import Gpu
from zoo.ops.cuda.plans import MAX_OWN_ROWS, plan
from zoo.ops.cuda.prefill import PromptAttention
from zoo.ops.cuda.quantized_plans import has_tensor_cores, plan_quantized, reads_codes
from zoo.ops.cuda.training_plans import TRAINING_PLANS
from zoo.ops.native import NativeBackend
from zoo.ops.quantized import Quantized
from zoo.ops.state import CacheView
from zoo.ops.weights import QKV, Linear, Norm, Scoring

MAX_OWN_QUERIES = 4
# For quantized weights on tensor cores. Both are estimates from the bytes that move.
MAX_QUANTIZED_ROWS = 64  # beyond these, widening a matrix costs less than a pass over its codes for each 16
MAX_ROWS_NORMED_INSIDE = 4  # beyond these, a launch costs less than each block's own norm
WIDENED_AT_ONCE = 1 << 26  # weights
FIXED_PLANS = TRAINING_PLANS | DIFFUSION_PLANS


class CudaBackend(NativeBackend):
    name = "cuda"

    def __init__(self, gpu: Gpu, prompt_attention: PromptAttention | None = None) -> None:
        self.gpu, self.detail = gpu, f"{gpu.name}, sm_{gpu.card.arch}"
        self.prompt_attention = prompt_attention or PromptAttention(gpu.card.arch)

    def library_multiplies(self, rows: int, dtype: torch.dtype) -> bool:
        return rows > MAX_OWN_ROWS

    def library_takes(self, rows: int, weight: Tensor) -> bool:
        return rows > (MAX_QUANTIZED_ROWS if self._unpacks_for_tensor_cores(weight) else MAX_OWN_ROWS)

    def library_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if not isinstance(weight, Quantized):
            return super().library_product(x, weight)
        features, width = weight.shape
        step = max(1, WIDENED_AT_ONCE // width // 128) * 128  # so that cuBLAS finds each piece's results aligned
        out, piece = self.empty(x, len(x), features, x.dtype), self.empty(x, min(step, features), width, x.dtype)
        for first in range(0, features, step):
            rows = min(step, features - first)
            args = abi.EmbedArgs(op=abi.OP_EMBED, rows=rows, count=rows, width=width, dtype=DTYPES[x.dtype])
            args.coding = self._coding(weight)
            args.coding.first_row += first
            self._launch(args, table=weight, out=piece)
            torch.mm(x.detach(), piece[:rows].t(), out=out[:, first : first + rows])
        return out

    def linear(self, x: Tensor, linear: Linear, norm: Norm | None, *rest: Any, **options: Any) -> Tensor:
        x, norm = self._norm_ahead(x, norm, linear.weight)
        return super().linear(x, linear, norm, *rest, **options)

    def qkv(self, x: Tensor, qkv: QKV, norm: Norm | None, rope: Tensor | None, cache: CacheView, layer: int) -> Tensor:
        x, norm = self._norm_ahead(x, norm, qkv.query.linear.weight)
        return super().qkv(x, qkv, norm, rope, cache, layer)

    def attention(self, query: Tensor, scoring: Scoring, cache: CacheView, layer: int) -> Tensor:
        # The libraries take the cache's length from the host, so a graph would freeze it.
        attend = self.prompt_attention if cache.tokens > MAX_OWN_QUERIES and self.may_wait() else super().attention
        return attend(query, scoring, cache, layer)

    def launch(self, args: Any) -> None:
        if (watcher := marks.watcher) is None:
            return self._enqueue(args)
        with watcher.launch(args):
            return self._enqueue(args)

    def _enqueue(self, args: Any) -> None:
        workspaces = []  # torch's allocator orders their reuse after these launches

        def allocate(floats: int) -> int:
            workspaces.append(torch.empty(floats, dtype=torch.float32, device=self.gpu.device))
            return workspaces[-1].data_ptr()

        fixed_plan, own_plan = FIXED_PLANS.get(args.op), plan_quantized if reads_codes(args) else plan
        for launch in [fixed_plan(args)] if fixed_plan else own_plan(args, self.gpu.card, allocate):
            self.gpu.launch(launch, args)

    def call_library(self, function: Callable[[], object]) -> None:
        self.gpu.enqueue(function)

    @contextmanager
    def for_step(self) -> Iterator["CudaBackend"]:
        """A back end for code in which only ops read the results of ops, until the block ends."""
        folding = NormFolding(self.gpu, self.prompt_attention)
        yield folding
        folding.flush()

    def _unpacks_for_tensor_cores(self, weight: Tensor) -> bool:
        return isinstance(weight, Quantized) and has_tensor_cores(self.gpu.card, DTYPES[weight.dtype])

    def _norm_ahead(self, x: Tensor, norm: Norm | None, weight: Tensor) -> tuple[Tensor, Norm | None]:
        if norm is not None and len(x) > MAX_ROWS_NORMED_INSIDE and self._unpacks_for_tensor_cores(weight):
            return self.norm(x, norm, weight.dtype), None
        return x, norm


class NormFolding(CudaBackend):
    """Holds a norm back. If a projection of its result comes next, that kernel does both, which saves a launch."""

    _held: Any = None
    _operands: tuple[object, ...] = ()

    def may_wait(self) -> bool:
        return False

    def norm(self, x: Tensor, norm: Norm | None, dtype: torch.dtype, *rest: Any) -> Tensor:
        out = super().norm(x, norm, dtype, *rest)
        self._operands = x, norm, out  # or their memory could be handed out before the launch
        return out

    def launch(self, args: Any) -> None:
        held = self._held
        if held is not None and args.op in (abi.OP_LINEAR, abi.OP_QKV):
            is_next = args.input.data == held.out and args.input.norm == abi.NORM_NONE
            if is_next and getattr(args, "residual", None) != held.out:
                args.input, self._held = held.input, None
                args.input.normed = held.out
        self.flush()
        is_bare_norm = args.op == abi.OP_NORM and args.scale == 1 and not args.residual
        if is_bare_norm and args.out_dtype == abi.FLOAT32 and args.input.rows <= MAX_OWN_ROWS:
            self._held = args
        else:
            super().launch(args)

    def call_library(self, function: Callable[[], object]) -> None:
        self.flush()
        super().call_library(function)

    def flush(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            super().launch(held)
