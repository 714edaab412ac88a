"""Whole models train through the CUDA kernels."""

import copy

import pytest
import torch

import zoo
from tests.models import assert_fused, prompt, tiny

NO_DROPOUT = {"llama": {"head_dim": 16}, "gpt2": {"n_embd": 64, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}}
families = pytest.mark.parametrize("family", NO_DROPOUT)


def batches(device):
    """The second is padded on the right."""
    for lengths in ([9, 9], [9, 4], [9, 9]):
        ids, mask = prompt(2, 9), torch.arange(9) < torch.tensor(lengths)[:, None]
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        yield {name: value.to(device) for name, value in batch.items()}


def train_beside_the_plain_model(device, family, tolerance, **options):
    plain = tiny(family, **NO_DROPOUT[family]).to(device).train()
    engine = zoo.init_training(copy.deepcopy(plain), device=device, lr=1e-3, strict=True, **options)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, weight_decay=0)
    for batch in batches(device):
        loss = plain(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        result = engine.train_step(batch)
        assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=tolerance)
    assert zoo.report(engine).backend == "cuda"
    assert_fused(engine.module)


@families
def test_float32_matches_the_plain_model(cuda, on_gpu, family):
    train_beside_the_plain_model(cuda.gpu.device, family, 1e-4)
    if not on_gpu:
        wanted = {"residual_norm", "residual_norm_grad", "activate_rows", "cross_entropy", "squares", "adam"}
        assert wanted <= {kernel.name for kernel in cuda.gpu.launched}


@families
def test_bfloat16_with_recomputation_on_flash_attn(cuda, on_gpu, install, family):
    """A card uses the real flash-attn, or SDPA without it."""
    calls = None if on_gpu else install()
    tolerance = 3 * torch.finfo(torch.bfloat16).eps
    train_beside_the_plain_model(
        cuda.gpu.device, family, tolerance, dtype=torch.bfloat16, activation_checkpointing=True
    )
    assert on_gpu or calls[-1]["cu_seqlens_q"].tolist() == [0, 9, 18]
