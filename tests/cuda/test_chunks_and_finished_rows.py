"""Prompts in chunks, and batches that lose their finished rows, on the CUDA back end."""

import pytest
import torch

from tests import seq2seq
from tests.cuda.test_models import assert_on_cuda, same_tokens, steps_of
from tests.inference.test_finished_rows import ending_at, stop_tokens, watch_batches
from tests.inference.test_long_prompts import check_chunks, use_small_chunks
from tests.models import fuse, left_padded, prompt, tiny
from zoo.cache import storage
from zoo.inference import finished


@pytest.fixture
def models(cuda):
    plain = tiny().requires_grad_(False).to(cuda.gpu.device)
    return plain, fuse(plain, device=cuda.gpu.device)


def test_a_prompt_in_chunks(models, monkeypatch):
    sizes = use_small_chunks(monkeypatch)
    for inputs in (left_padded(4, 17), {"input_ids": prompt(2, 17)}):
        check_chunks(*models, sizes, inputs)
    assert_on_cuda(models[1])


def test_chunks_on_flash_attn(cuda, install, monkeypatch):
    calls, exact = install(), tiny().requires_grad_(False).to(cuda.gpu.device)
    inputs = {name: value.to(exact.device) for name, value in left_padded(14, 17).items()}
    model, expected = fuse(exact, dtype=torch.float16, device=exact.device), exact(**inputs).logits
    use_small_chunks(monkeypatch), calls.clear()
    error, plain_error = ((m(**inputs).logits - expected)[:, 3:].abs().mean() for m in (model, exact.half()))
    assert error <= 1.5 * plain_error
    assert [call["cu_seqlens_k"].tolist() for call in calls] == [[0, 2, 7], [0, 8, 19], [0, 14, 31]] * 2


def test_a_batch_moves_to_smaller_graphs(models, monkeypatch):
    """Three rows in a graph of four, over a cache of five and then, once that has grown, of three."""
    monkeypatch.setattr(finished, "CAPTURE_COST", 2)
    monkeypatch.setattr(storage, "MIN_HEADROOM", 4)
    kept = watch_batches(monkeypatch)
    same_tokens(*models, **left_padded(3, 5, 2, 4, 5), **ending_at(7, 13, 7, 17, 13))
    assert kept == [[4, 1, 3], [2]]
    assert len(steps_of(models[1])) == 3
    assert_on_cuda(models[1])


def test_steps_that_ran_ahead_are_taken_first(models, monkeypatch):
    monkeypatch.setattr(finished, "CAPTURE_COST", 2)
    kept, inputs = watch_batches(monkeypatch), {k: v.to(models[0].device) for k, v in left_padded(3, 5, 2, 4).items()}
    same_tokens(*models, **inputs, **stop_tokens(models[0], inputs, steps=14))
    assert kept
    assert_on_cuda(models[1])


@pytest.mark.slow
def test_an_encoder_decoder(cuda, monkeypatch):
    monkeypatch.setattr(finished, "CAPTURE_COST", 2)
    (plain, model), kept = seq2seq.pair(device=cuda.gpu.device), watch_batches(monkeypatch)
    same_tokens(plain, model, **seq2seq.source(), **ending_at(2, 5, 9))
    assert kept == [[2, 1], [2, 1], [0], [0]]
    seq2seq.assert_fused(model)
