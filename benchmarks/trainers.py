"""The contestants of the training benchmarks. Each runs in ranks of its own, where `start` leaves its step."""

import contextlib
import os
import resource
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM, logging

import zoo

LR, CLIPPING = 5e-5, 1.0
Step = Callable[[dict[str, Tensor]], float]
aten = torch.ops.aten


class Widened(TorchDispatchMode):
    """Makes bfloat16 products in float32. Where the processor has no bfloat16, torch's own are many times slower."""

    PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
    ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
    ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in (*self.PRODUCTS, self.ATTENTION, self.ATTENTION_BACKWARD) or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return (
            (result[0].bfloat16(), result[1])
            if op is self.ATTENTION
            else tree_map_only(Tensor, Tensor.bfloat16, result)
        )


def with_zoo(name: str, stage: int) -> Step:
    engine = zoo.init_training(name, zero_stage=stage, dtype="bfloat16", lr=LR, gradient_clipping=CLIPPING, strict=True)

    def step(batch: dict[str, Tensor]) -> float:
        loss = engine.train_step(batch).loss
        assert not zoo.report(engine).fallbacks
        return loss

    return step


def with_torch(name: str, stage: int, autocast: bool = True) -> Step:
    """transformers as it is, or for stages 2 and 3 under FSDP2 with mixed precision."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    if stage:
        options = {
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            "reshard_after_forward": stage == 3,
        }
        for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
            fully_shard(block, **options)
        fully_shard(model, **options | {"reshard_after_forward": False})
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)

    def step(batch: dict[str, Tensor]) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast and not stage):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_float32(name: str, stage: int) -> Step:
    return with_torch(name, stage, autocast=False)


def with_deepspeed(name: str, stage: int) -> Step:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIPPING, "steps_per_print": 10**9}
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch: dict[str, Tensor]) -> float:
        loss = engine(**batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


running: dict[str, Any] = {}


def start(trainer: Callable[[str, int], Step], name: str, stage: int, widened: bool) -> None:
    logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's
    running.update(step=trainer(name, stage), mode=Widened if widened else contextlib.nullcontext)
    running.update(vocab=AutoConfig.from_pretrained(name).vocab_size, generator=torch.Generator().manual_seed(0))


def timed_step(rows: int, tokens: int) -> tuple[float, float, int]:
    """Seconds, this rank's loss, and the most bytes that the process has ever had resident."""
    ids = torch.randint(running["vocab"], (rows, tokens), generator=running["generator"])
    ids = ids.chunk(dist.get_world_size())[dist.get_rank()]
    dist.barrier()
    begin = time.perf_counter()
    with running["mode"]():
        loss = running["step"]({"input_ids": ids, "labels": ids})
    dist.barrier()
    return time.perf_counter() - begin, loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
