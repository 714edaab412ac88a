"""What every policy must pass. A model type is tested by being registered, as its config class gives a tiny model."""

import copy
import dataclasses

import torch
import torch.distributed as dist
import transformers as hf

import zoo
from tests.models import TOKENS, assert_close, left_padded, widen
from tests.training.runs import gradients
from zoo.policies.registry import built_in_policies

# Each config takes those that it knows. Windows and caps are small, so that short inputs reach them.
SMALL = TOKENS | {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "max_position_embeddings": 64,
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"), 40),
    **dict.fromkeys(("sliding_window", "window_size"), 5),
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_types": [[["local", "global"], 1]],
    "no_rope_layers": [1, 0],
    "rotary_dim": 4,
    "query_pre_attn_scalar": 5,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "logits_scaling"), 3.0),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "attention_multiplier"), 0.7),
    "moe_intermediate_size": 24,
    **dict.fromkeys(("num_local_experts", "num_experts"), 5),
    "num_experts_per_tok": 2,
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2], "long_factor": [2.0, 3.0, 4.0]}
LINEAR_WHERE_FULL = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
# Configs that take other paths than their type's default.
VARIANTS = {
    "falcon-grouped": {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True},
    "falcon-one_norm": {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    "falcon-sequential": {"multi_query": False, "parallel_attn": False},
    "gemma3_text-scaled_rope": {"rope_parameters": LINEAR_WHERE_FULL, "attention_bias": True},
    "gpt_bigcode-all_heads": {"multi_query": False, "scale_attn_weights": False},
    "gpt_neox-sequential": {"use_parallel_residual": False, "rotary_pct": 1.0},
    "mistral-eager": {"attn_implementation": "eager"},
    "olmo2-one_kv_head": {"num_key_value_heads": 1},
    "phi-head_norms": {"qk_layernorm": True},
    "phi3-longrope": {
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": 32,
    },
}
CASES = [*sorted(name for name in built_in_policies() if name in hf.CONFIG_MAPPING), *VARIANTS]


def small_config(case, **overrides):
    config_class = hf.CONFIG_MAPPING[case.partition("-")[0]]
    known = {field.name for field in dataclasses.fields(config_class)}
    options = {config_class.attribute_map.get(name, name): value for name, value in SMALL.items()}
    options = {name: value for name, value in options.items() if name in known}
    options |= {name: 0.0 for name in known if "drop" in name}
    return config_class(**copy.deepcopy(options | VARIANTS.get(case, {}) | overrides))


def build(case, auto=hf.AutoModelForCausalLM, **overrides):
    return widen(auto.from_config(small_config(case, **overrides)))


def batch_for(model):
    """One row is padded. Both are longer than a window."""
    batch = left_padded(7, 13)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def assert_all_fused(model):
    report = zoo.report(model)
    assert len(report.fused) >= 2 and (report.skipped, report.fallbacks) == ({}, {}), report


@torch.no_grad()
def assert_same_outputs(plain, model):
    batch = batch_for(plain)
    real = batch["attention_mask"] == 1
    found, expected = (each(**batch, output_hidden_states=True) for each in (model, plain))
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert_close(found.loss, expected.loss)
    for ours, theirs in zip(
        (found.logits, *found.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    ):
        assert_close(ours[real], theirs[real])
    assert_close(model(batch["input_ids"][1:]).logits, expected.logits[1:])


def assert_same_generation(plain, model, searches=({}, {"num_beams": 2})):
    prompts = {name: tensor for name, tensor in batch_for(plain).items() if name != "labels"}
    for search in searches:
        options = prompts | search | {"max_new_tokens": 6, "do_sample": False}
        assert model.generate(**options).tolist() == plain.generate(**options).tolist()


def check_inference(case, device="cpu", **options):
    plain = build(case).to(device)
    model = zoo.init_inference(copy.deepcopy(plain), device=device, strict=True)
    assert_same_outputs(plain, model)
    assert_same_generation(plain, model, **options)
    assert_all_fused(model)
    return plain, model


def check_saving(plain, model, folder):
    model.save_pretrained(folder)
    loaded = type(plain).from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def check_gradients(case, device="cpu"):
    plain = build(case).to(device).train()
    engine, batch = zoo.init_training(copy.deepcopy(plain), strict=True), batch_for(plain)
    expected, found = plain(**batch).loss, engine(**batch).loss
    expected.backward(), engine.backward(found)
    assert_close(found, expected)
    assert_close(gradients(engine.module), gradients(plain))
    assert_all_fused(engine)
    return engine


def check_split(case, ranks, folder):
    build(case).save_pretrained(folder / "whole")
    ranks.run(_split_as_it_loads, case, folder)


def _split_as_it_loads(case, folder):
    plain, model = build(case), zoo.init_inference(folder / "whole", tp_size=dist.get_world_size())
    assert sum(p.numel() for p in model.parameters()) < 0.8 * sum(p.numel() for p in plain.parameters())
    assert_same_outputs(plain, model)
    assert_same_generation(plain, model, searches=[{}])
    assert_all_fused(model)
    check_saving(plain, model, folder / "again")


def check_sharded_training(case):
    """Runs on each rank: a step under ZeRO-3, against one plain process."""
    plain = build(case).train()
    sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.1)  # noqa: E731
    engine = zoo.init_training(copy.deepcopy(plain), optimizer=sgd, zero_stage=3, gradient_clipping=0, strict=True)
    batch = batch_for(plain)
    engine.train_step(batch)
    plain(**batch).loss.backward()
    sgd(plain.parameters()).step()
    torch.testing.assert_close(dict(engine.full_state_dict()), dict(plain.state_dict()), rtol=0, atol=1e-4)
    assert_all_fused(engine)
