"""Turns the arguments of a Megatron-LM run into the config of the same model in transformers."""

from pathlib import Path
from typing import Any

import transformers

from zoo.errors import InputError, UnsupportedError

# Each of these changes the maths unless it is unset or has the value given here.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["mtp_num_layers", "multi_latent_attention", "experimental_attention_variant"], 0),
    **dict.fromkeys(["hybrid_override_pattern", "hybrid_layer_pattern", "is_hybrid_model", "retro_add_retriever"], 0),
    **dict.fromkeys(["heterogeneous_layers_config_path", "decoder_num_layers", "spec", "yaml_cfg", "use_mup"], 0),
    **dict.fromkeys(["apply_residual_connection_post_layernorm", "use_post_ln", "parallel_attn"], 0),
    **dict.fromkeys(["apply_layernorm_1p", "layernorm_zero_centered_gamma", "qk_l2_norm"], 0),
    **dict.fromkeys(["squared_relu", "quick_geglu", "geglu", "glu_activation", "glu_linear_offset"], 0),
    **dict.fromkeys(["activation_func_clamp_value", "attention_output_gate", "window_size", "softmax_scale"], 0),
    **dict.fromkeys(["no_rope_freq", "mrope_section", "use_alibi", "embed_layernorm"], 0),
    **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], 0),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "moe_latent_size", "moe_apply_probs_on_input"], 0),
    **dict.fromkeys(["moe_router_group_topk", "moe_router_topk_limited_devices", "moe_router_enable_expert_bias"], 0),
    **dict.fromkeys(["moe_expert_capacity_factor", "moe_token_dropping", "moe_router_force_load_balancing"], 0),
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "rotary_percent": 1,
    "rotary_seq_len_interpolation_factor": 1,
    "rope_type": "rope",
    "softmax_type": "vanilla",
}
SAME_ACTIVATION = {"gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh", "swish": "silu"}


def _refuse(file: Path, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file} is from a run with {feature}, which zoo cannot express as transformers' GPT-2, LLaMA, Mixtral or "
        "Qwen3-MoE. Export it with Megatron's own tools."
    )


def build_config(args: dict[str, Any], given: Any, rows: int, is_core: bool, file: Path) -> Any:
    """`rows` is the padded vocabulary. `given`, the user's config, wins if it describes the same maths."""
    if not args:
        if given is None or given.model_type not in ("gpt2", "llama", "mixtral", "qwen3_moe"):
            raise InputError(f"{file} does not hold its run's arguments. Pass the model's config with --config.")
        return given
    args = {name: value for name, value in args.items() if value is not None}
    for name, neutral in NEUTRAL.items():
        if args.get(name) and args[name] not in (neutral, [None]):
            raise _refuse(file, f"{name}={args[name]!r}")
    positions = "rope" if args.get("use_rotary_position_embeddings") else args.get("position_embedding_type")
    design = positions or "learned_absolute", args.get("normalization", "LayerNorm"), bool(args.get("swiglu"))
    config_class: Any
    if args.get("num_experts") not in (None, 0, [None]):
        if design != ("rope", "RMSNorm", True) or args.get("add_bias_linear", True):
            raise _refuse(file, f"num_experts={args['num_experts']!r} and biases or no SwiGLU, RMSNorm or RoPE")
        config_class, fields = _mixture(args, file)
    elif args.get("qk_layernorm"):
        raise _refuse(file, "qk_layernorm=True and no experts")
    elif design == ("learned_absolute", "LayerNorm", False):
        config_class, fields = transformers.GPT2Config, _gpt2(args, is_core, file)
    elif design == ("rope", "RMSNorm", True):
        config_class, fields = transformers.LlamaConfig, _llama(args)
    else:
        raise _refuse(file, "position_embedding_type={!r}, normalization={!r} and swiglu={}".format(*design))
    fields["tie_word_embeddings"] = not args.get("untie_embeddings_and_output_weights")
    if given is None:
        # The run does not record its special tokens, and transformers' defaults would be another tokenizer's.
        return config_class(**fields, vocab_size=_vocabulary(args, rows), bos_token_id=None, eos_token_id=None)
    fields.pop("max_position_embeddings", None)  # RoPE has no table
    fields.pop("mlp_only_layers", None)  # which a config can say in two ways, and the tensors show
    for name, value in {"model_type": config_class.model_type, **fields}.items():
        theirs = getattr(given, name, None)
        theirs = 4 * given.n_embd if name == "n_inner" and theirs is None else theirs
        theirs = given.hidden_size // given.num_attention_heads if name == "head_dim" and theirs is None else theirs
        if (SAME_ACTIVATION.get(theirs, theirs) if isinstance(theirs, str) else theirs) != value:
            raise InputError(f"--config has {name}={theirs!r}, but {file} has {value!r}. Correct it, or leave it out.")
    return given


def _vocabulary(args: dict[str, Any], rows: int) -> int:
    """Without the padding, where the arguments tell how much of it there is."""
    size = args.get("vocab_size", 0) + args.get("vocab_extra_ids", 0) + (args.get("tokenizer_type") == "NullTokenizer")
    multiple = args.get("make_vocab_size_divisible_by", 128) * args.get("tensor_model_parallel_size", 1)
    return size if args.get("vocab_size") and rows - multiple < size <= rows else rows


def _sizes(args: dict[str, Any]) -> tuple[int, int, int, int, float]:
    """Query heads, KV heads, head size, MLP width and the norms' epsilon."""
    heads, hidden = args["num_attention_heads"], args["hidden_size"]
    groups = args["num_query_groups"] if args.get("group_query_attention") else heads
    epsilon = args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5))
    return heads, groups, args.get("kv_channels", hidden // heads), args.get("ffn_hidden_size", 4 * hidden), epsilon


def _gpt2(args: dict[str, Any], is_core: bool, file: Path) -> dict[str, Any]:
    heads, groups, head_size, width, epsilon = _sizes(args)
    if groups != heads or heads * head_size != args["hidden_size"]:
        raise _refuse(file, f"learned positions and num_query_groups={groups}, kv_channels={head_size}")
    # The fused GELU is the tanh form, and the unfused one is exact.
    is_tanh = args.get("bias_gelu_fusion") or (args.get("openai_gelu") and not is_core)
    return {
        "n_embd": args["hidden_size"],
        "n_layer": args["num_layers"],
        "n_head": heads,
        "n_inner": width,
        "n_positions": args["max_position_embeddings"],
        "layer_norm_epsilon": epsilon,
        "activation_function": "gelu_pytorch_tanh" if is_tanh else "gelu",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,  # apply_query_key_layer_scaling undoes itself before the softmax
    }


def _llama(args: dict[str, Any]) -> dict[str, Any]:
    heads, groups, head_size, width, epsilon = _sizes(args)
    rope = {"rope_type": "default", "rope_theta": float(args.get("rotary_base", args.get("rope_theta", 10000)))}
    if args.get("use_rope_scaling"):
        rope |= {"rope_type": "llama3", "factor": float(args.get("rope_scaling_factor", 8))}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    has_biases = bool(args.get("add_bias_linear", True))
    return {
        "hidden_size": args["hidden_size"],
        "num_hidden_layers": args["num_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head_size,
        "intermediate_size": width,
        "max_position_embeddings": args["max_position_embeddings"],
        "rms_norm_eps": epsilon,
        "hidden_act": "silu",
        "rope_parameters": rope,
        "attention_bias": has_biases or bool(args.get("add_qkv_bias")),
        "mlp_bias": has_biases,
    }


def _mixture(args: dict[str, Any], file: Path) -> tuple[Any, dict[str, Any]]:
    """Qwen3-MoE with norms on queries and keys, else Mixtral."""
    fields, pattern = _llama(args), args.get("moe_layer_freq", 1)
    if not isinstance(args["num_experts"], int):  # Megatron-DeepSpeed's, whose router is another
        raise _refuse(file, f"num_experts={args['num_experts']!r}")
    if "sinkhorn" in args.get("moe_router_load_balancing_type", ""):
        raise _refuse(file, "moe_router_load_balancing_type='sinkhorn'")
    dense = [i for i in range(args["num_layers"]) if (i % pattern if isinstance(pattern, int) else not pattern[i])]
    width, is_pre = args.get("moe_ffn_hidden_size", fields["intermediate_size"]), args.get("moe_router_pre_softmax")
    fields |= {"num_experts": args["num_experts"], "num_experts_per_tok": args.get("moe_router_topk", 2)}
    fields["sliding_window"] = None
    del fields["mlp_bias"]
    if args.get("qk_layernorm"):
        fields |= {"moe_intermediate_size": width, "norm_topk_prob": not is_pre, "mlp_only_layers": dense}
        return transformers.Qwen3MoeConfig, fields
    others = {"moe_layer_freq": dense, "moe_router_pre_softmax": is_pre, "add_qkv_bias": fields.pop("attention_bias")}
    for name in filter(others.get, others):
        raise _refuse(file, f"experts and {name}={args[name]!r}, but no qk_layernorm")
    fields["num_local_experts"] = fields.pop("num_experts")
    return transformers.MixtralConfig, fields | {"intermediate_size": width}
