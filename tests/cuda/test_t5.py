"""T5 on the CUDA kernels."""

import pytest
import torch

import zoo
from tests.models import assert_close
from tests.seq2seq import assert_fused, check_gradients, check_inference, labelled, pair, source, tiny


@pytest.mark.usefixtures("tells_of_captures")
@pytest.mark.parametrize("variant", ["flan", pytest.param("t5", marks=pytest.mark.slow)])
def test_inference(cuda, variant):
    plain, model = pair(variant, device=cuda.gpu.device)
    check_inference(plain, model)
    for _ in range(4):  # the encoder's call recurs, and gets a graph
        inputs = source(device=plain.device)
        assert_close(model.encoder(**inputs)[0], plain.encoder(**inputs)[0])
    report = zoo.report(model)
    assert (report.backend, report.graph) == ("cuda", True)


@pytest.mark.slow
def test_float16_with_float32_layers(cuda):
    exact, batch = tiny().to(cuda.gpu.device).requires_grad_(False), labelled(device=cuda.gpu.device)
    model = zoo.init_inference(tiny(), dtype=torch.float16, device=cuda.gpu.device, strict=True)
    assert model.generate(**source(device=model.device), max_new_tokens=3).shape == (3, 4)
    expected, ours = exact(**batch).logits, model(**batch).logits
    assert_fused(model)
    assert (ours - expected).abs().mean() <= 1.5 * (zoo.revert(model)(**batch).logits - expected).abs().mean()


@pytest.mark.slow
def test_gradients(cuda):
    assert zoo.report(check_gradients(tiny().to(cuda.gpu.device))).backend == "cuda"
