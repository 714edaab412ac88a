"""Fine-tuning published weights."""

from functools import partial

import pytest
import torch
import transformers as hf

import zoo
from tests.training.runs import engine_run, plain_run
from zoo.ops.cpu.library import usable_isas

PLACES = ["harbour", "orchard", "library", "station", "bakery", "bridge"]
ANIMALS = ["heron", "badger", "otter", "falcon"]


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("distilbert/distilgpt2", "float32", 1e-3),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", 1e-3, marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", 2e-2, marks=pytest.mark.slow),
    ],
)
def test_held_out_loss_falls_as_in_plain_pytorch(name, dtype, tolerance):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def batch_on(place):
        texts = [f"Log: one {animal} was counted near the {place} before noon." for animal in ANIMALS]
        batch = dict(tokenizer(texts, padding=True, padding_side="right", return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def plain_loss(model, batch):
        # Published weights are exact in bfloat16, so rounding them for a product hides the first small updates.
        # Without bfloat16 instructions zoo multiplies by the masters.
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16" and usable_isas()[0] == "avx512_bf16"):
            return model(**batch).loss

    *data, held_out = map(batch_on, PLACES)
    plain = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # in eval mode: no dropout
    plain_run(plain, data, partial(torch.optim.AdamW, lr=1e-4, weight_decay=0, fused=True), loss_fn=plain_loss)
    expected = plain_loss(plain, held_out).item()
    del plain
    engine = zoo.init_training(name, lr=1e-4, dtype=dtype, strict=True).eval()
    before = engine.evaluate([held_out])
    engine_run(engine, data)
    assert engine.evaluate([held_out]) == pytest.approx(expected, rel=tolerance)
    assert expected < 0.7 * before
