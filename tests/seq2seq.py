"""Tiny random T5 models, their inputs, and the checks that run on each back end."""

import copy

import torch
import transformers as hf

import zoo
from tests.models import VOCAB, assert_close, assert_same_tokens, prompt, widen
from tests.training.runs import gradients
from zoo import compat

# Heads do not fill the width, and distances reach the last bucket within a few tokens.
SIZES = {"vocab_size": VOCAB, "d_model": 40, "d_kv": 8, "num_heads": 3, "d_ff": 70, "dropout_rate": 0.0}
SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9, "decoder_start_token_id": 0}
VARIANTS = {
    "t5": {"num_layers": 2},
    "flan": {"num_layers": 3, "num_decoder_layers": 2, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


def tiny(variant="flan", name="T5ForConditionalGeneration", **overrides):
    model = getattr(hf, name)(hf.T5Config(**SIZES | VARIANTS[variant] | overrides))
    if model.can_generate():
        model.generation_config.eos_token_id = None
        if variant == "flan":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return widen(model)


def pair(*args, device="cpu", **overrides):
    plain = tiny(*args, **overrides).requires_grad_(False).to(device)
    return plain, zoo.init_inference(copy.deepcopy(plain), device=device, strict=True)


def source(*lengths, device="cpu"):
    """Padded on the right. Each row ends with token 1."""
    lengths = torch.tensor(lengths or (12, 4, 7))[:, None]
    at = torch.arange(int(lengths.max()))
    ids = prompt(len(lengths), len(at)).masked_fill(at == lengths - 1, 1) * (at < lengths)
    return {"input_ids": ids.to(device), "attention_mask": (at < lengths).long().to(device)}


def labelled(*lengths, device="cpu"):
    batch = source(*lengths, device=device)
    labels = prompt(len(batch["input_ids"]), 11)
    labels[1, 6:] = -100
    return batch | {"labels": labels.to(device)}


def assert_same(found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(compat.tensors_in(found), compat.tensors_in(expected), strict=True):
        assert_close(ours, theirs)


def assert_fused(model):
    report, inner = zoo.report(model), getattr(model, "module", model)
    blocks = [module for module in inner.modules() if type(module).__name__.endswith("T5Block")]
    assert sum(name.startswith("T5") for name in report.fused.values()) == len(blocks)
    assert (report.skipped, report.fallbacks) == ({}, {})


@torch.no_grad()
def check_inference(plain, model, searches=({},)):
    batch = labelled(device=plain.device)
    assert_same(model(**batch, output_hidden_states=True), plain(**batch, output_hidden_states=True))
    for search in searches:
        assert_same_tokens(plain, model, **source(device=plain.device), **search)
    assert_same_tokens(plain, model, **source(5, device=plain.device))
    assert_fused(model)


def check_gradients(plain, **options):
    engine = zoo.init_training(copy.deepcopy(plain.train()), strict=True, **options)
    batch = labelled(device=plain.device)
    found, expected = engine(**batch).loss, plain(**batch).loss
    engine.backward(found), expected.backward()
    assert_close(found, expected)
    assert_close(gradients(engine.module), gradients(plain))
    for (name, ours), theirs in zip(engine.module.named_parameters(), plain.parameters(), strict=True):
        if "relative_attention_bias" in name and theirs.grad is not None:
            assert_close(ours.grad, theirs.grad)
    assert_fused(engine)
    return engine
