"""Tiny random models, and the comparisons that the tests share."""

import copy

import torch
import transformers as hf

import zoo

VOCAB = 101
TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
BASES = {
    "gpt2": (hf.GPT2Config, {"n_embd": 48, "n_head": 4, "n_layer": 3, "n_positions": 2048}),
    "llama": (
        hf.LlamaConfig,
        {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 6, "num_key_value_heads": 2}
        | {"num_hidden_layers": 2, "max_position_embeddings": 2048},
    ),
    "bloom": (hf.BloomConfig, {"hidden_size": 48, "n_head": 6, "n_layer": 2}),
    "opt": (
        hf.OPTConfig,
        {"hidden_size": 48, "ffn_dim": 70, "num_attention_heads": 4, "num_hidden_layers": 2}
        | {"max_position_embeddings": 2048},
    ),
}
FAMILIES = list(BASES)


def rope(kind, theta=1e4, positions=16, **parameters):
    parameters = {"rope_type": kind, "rope_theta": theta, **parameters}
    return "llama", {"rope_parameters": parameters, "max_position_embeddings": positions}


SHORT = {"original_max_position_embeddings": 16, "positions": 64, "factor": 4.0}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt2-layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-upcast": ("gpt2", {"reorder_and_upcast_attn": True, "attn_implementation": "eager"}),
    "gpt2-untied-gelu": ("gpt2", {"tie_word_embeddings": False, "n_inner": 37, "activation_function": "gelu"}),
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-head-size": ("llama", {"head_dim": 80, "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}),
    "llama-all-heads-eager": ("llama", {"num_key_value_heads": 6, "attn_implementation": "eager"}),
    "llama-theta": rope("default", theta=1e6, positions=2048),
    "llama-linear": rope("linear", factor=4.0, positions=64),
    "llama-dynamic": rope("dynamic", factor=4.0),
    "llama-yarn": rope("yarn", **SHORT),
    "llama-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "llama-longrope": rope("longrope", short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[2.0, 3.0, 4.0, 5.0], **SHORT),
    "llama-proportional": rope("proportional", positions=64, partial_rotary_factor=0.5),
    "bloom-post-norm-residual": ("bloom", {"apply_residual_connection_post_layernorm": True, "n_head": 8}),
    "bloom-odd-untied": ("bloom", {"hidden_size": 35, "n_head": 5, "tie_word_embeddings": False}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 20}),
    "opt-projected": ("opt", {"word_embed_proj_dim": 20, "tie_word_embeddings": False}),
    "opt-bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "opt-no-final-norm": ("opt", {"_remove_final_layer_norm": True, "activation_function": "quick_gelu"}),
}


def widen(model):
    """The default zeros, ones and 0.02 would hide mistakes."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(1 + 0.3 * noise if is_gain else 0.2 * noise)
    return model.eval()


def tiny(variant="llama", auto=hf.AutoModelForCausalLM, **overrides):
    family, options = VARIANTS[variant]
    config_class, base = BASES[family]
    config = config_class(**copy.deepcopy(TOKENS | base | options | overrides))
    return widen(auto.from_config(config) if hasattr(auto, "from_config") else auto(config))


def fuse(plain, **options):
    return zoo.init_inference(copy.deepcopy(plain), strict=True, **options)


def pair(variant="llama", auto=hf.AutoModelForCausalLM, **overrides):
    plain = tiny(variant, auto, **overrides).requires_grad_(False)
    return plain, fuse(plain)


def prompt(*shape):
    return torch.randint(2, VOCAB, shape)


def left_padded(*lengths):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": prompt(*mask.shape) * mask, "attention_mask": mask}


def assert_close(found, expected, tolerance=1e-4):
    """Within `tolerance` of the largest value."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def assert_fused(model):
    report = zoo.report(model)
    assert len(report.fused) == model.config.num_hidden_layers
    assert (report.skipped, report.fallbacks) == ({}, {})


def assert_fell_back(model, reason):
    assert any(reason in found for found in zoo.report(model).fallbacks), zoo.report(model)


def assert_same_tokens(plain, fused, *args, **options):
    options = {"max_new_tokens": 12, "do_sample": False, **options}
    expected = plain.generate(*args, **options)
    assert fused.generate(*args, **options).tolist() == expected.tolist()
    return expected


HALVES = [torch.bfloat16, torch.float16]


def step_logits(model, ids, prefix):
    """The logits of a prompt, and then of one token at a time."""
    cache = hf.DynamicCache()
    pieces = [ids[:, :prefix], *ids[:, prefix:].split(1, 1)]
    return torch.cat([model(piece, past_key_values=cache).logits for piece in pieces], 1).float()


@torch.no_grad()
def check_half_precision(exact, dtype, ids, prefix):
    """Against float32, zoo may err at most 1.5 times as much as transformers does in the same dtype."""
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():  # as from_pretrained casts: RoPE's frequencies stay float32
        parameter.data = parameter.data.to(dtype)
    model, expected = fuse(exact, dtype=dtype, device=exact.device), exact(ids).logits
    ours, theirs = ((step_logits(m, ids, prefix) - expected).abs() for m in (model, plain))
    for part in (slice(None, prefix), slice(prefix, None)):
        assert ours[:, part].mean() <= 1.5 * theirs[:, part].mean()
    assert ours.max() <= 1.5 * theirs.max()
    assert_fused(model)
    return model


TEXT = (
    "The lighthouse stood at the end of the harbour wall, and every evening its keeper climbed the ninety steps "
    "to light the lamp. Ships that passed in the night knew the coast by its beam, and in winter, when the storms"
)


def load_real(name):
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False), ids
