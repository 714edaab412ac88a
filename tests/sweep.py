"""Injects a tiny model of every causal-LM type in the installed transformers, and compares it with the plain one.

python -m tests.sweep [--output FILE] [TYPE ...]
"""

import argparse
import contextlib
import copy
import itertools
import json
import re
import signal
import sys
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import zoo

# Fused: a policy serves its language model. Partly: some norms or gated MLPs are fused.
FUSED, PARTLY, LEFT, UNBUILT, WRONG = OUTCOMES = "fused", "partly fused", "left alone", "not buildable", "wrong"
MAX_ELEMENTS = 30_000_000
SECONDS = 30  # for one type
VOCAB, WIDTH, HEADS, HEAD_DIM = 160, 64, 4, 16

# The most that a config's number may be, by its name. The first match counts.
LIMITS = {
    r"(.*_)?vocab_size(_.*)?": VOCAB,
    r"num_(key_value|kv|query)_(heads|groups)|.*num_key_value_heads|n_kv_heads|kv_n_heads|linear_num_key_heads": 2,
    r"(.*_)?(n|num)_(.*_)?heads?|.*attention_heads": HEADS,
    r"qk_(rope|nope)_head_dim": HEAD_DIM // 2,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|d_kv|kv_channels)": HEAD_DIM,
    r"rotary_dim": HEAD_DIM // 2,
    r".*(intermediate|ffn|inner|_ff|dff|mlp)(_.*)?(size|dim)?(_mlp)?": 96,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|lru_width)(_.*)?": WIDTH,
    r"word_embed_proj_dim|output_proj_dims|dim|d_embed|projection_dim": WIDTH,
    r".*_rank|.*state_size|.*d_state|.*chunk_size": 16,
    r".*experts_per_tok(en)?|.*top_?k(_experts)?|moe_k": 2,
    r"n_group|topk_group|(.*_)?n_groups|(n|num)_shared_experts": 1,
    r"(.*_)?(n|num)_(.*_)?experts?(_.*)?|zero_expert_num": 4,
    r"max_position_embeddings|n_positions|max_seq_len|max_(source|target)_positions|n_ctx|context_length": 256,
    r"sliding_window|window_size|attention_window_size": 6,
}
DEPTH = re.compile(r"(.*_)?(n|num)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(en|de)coder_layers|depth")
NEEDED = re.compile(r"head_dim|num_key_value_heads|n_(routed|shared)_experts|num_experts_per_tok")
TOKEN = re.compile(r".*token_(id|index)|(pad|bos|eos|unk|mask)_index")

# What the rules cannot guess.
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
INDEXER |= {"indexer_compress_ratio": 2}
DOTS = {"layer_types": ["indexed_attention"] * 2, "num_hidden_layers": 2, "head_dim": HEAD_DIM}
ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
EXTRAS = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 100, "use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROTARY}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 6, "n_input_layers": 2, "n_output_layers": 2, "n_recurrent_layers": 2}
    | {"layer_types": None, "sliding_window": 64},
    "dots3_note": {"text_config": DOTS, "vision_config": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH}}
    | {"audio_config": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH}},
    "dots3_note_text": DOTS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": None, "index_layers": None, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "num_dense_layers": 1},
    "longcat_flash": {"head_dim": HEAD_DIM // 2},
    "mamba2": {"expand": 1},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "num_hidden_layers": 3},
}


def shrunk(config, layers, limits, derives):
    """Keywords for a small config of this kind. If it `derives`, numbers that have no default are left to it."""
    values = {name: value for name, value in vars(config).items() if name[0] != "_"}
    depth = max((value for name, value in values.items() if DEPTH.fullmatch(name) and type(value) is int), default=0)
    changes = {}
    for name, value in values.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            named = {"model_type": value.model_type} if value.model_type else {}
            changes[name] = named | shrunk(value, layers, limits, derives)
        elif derives and type(value) is int and type(getattr(type(config), name, None)) is not int:
            continue
        elif type(value) is int and DEPTH.fullmatch(name):
            changes[name] = min(value, layers)
        elif TOKEN.fullmatch(name) and value is not None and not (type(value) is int and value < 4):
            changes[name] = VOCAB - 1 - len(changes) % 40
        elif type(value) is int and limit is not None and value > 0:
            changes[name] = min(value, limit)
        elif isinstance(value, (list, tuple)) and len(value) == depth > layers:
            changes[name] = [min(x, limit) if limit and type(x) is int else x for x in _varied(value, layers)]
        elif value is None and derives and NEEDED.fullmatch(name):
            changes[name] = limit
    return changes


def _varied(entries, count):
    """The first few, with one of each kind among them."""
    first = list(entries[:count])
    missing = [x for index, x in enumerate(entries) if x not in first and x not in entries[:index]][: count - 1]
    return first[: count - len(missing)] + missing


def configs(model_type):
    """Smaller ones first. Some types need several layers for their pattern, or as many key heads as query heads."""
    config_class = hf.CONFIG_MAPPING[model_type]
    extras = EXTRAS.get(model_type, {})
    all_heads = {r".*(key_value|kv)_heads": HEADS} | LIMITS
    for layers, derives, limits in itertools.product((2, 4), (False, True), (LIMITS, all_heads)):

        def make(layers=layers, limits=limits, derives=derives):
            default = config_class()
            options = _merged(shrunk(default, layers, limits, derives), copy.deepcopy(extras))
            if getattr(default, "is_decoder", None) is False:
                options.setdefault("is_decoder", True)
            return config_class(**options)

        yield make


def _merged(options, extras):
    inner = {k: _merged(options[k], x) for k, x in extras.items() if isinstance(x, dict) and k in options}
    return options | extras | inner


def build(config):
    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    if (count := sum(x.numel() for x in (*empty.parameters(), *empty.buffers()))) > MAX_ELEMENTS:
        raise MemoryError(f"{count:,} weights, most in {max(empty.named_parameters(), key=lambda x: x[1].numel())[0]}")
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():  # the default ones, zeros and 0.02 would hide mistakes
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def run(model):
    """Logits without and with padding, and the tokens and logits of a greedy generation."""
    ids = torch.randint(4, VOCAB - 50, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    torch.manual_seed(0)
    logits = [model(input_ids=ids[:1]).logits, model(input_ids=ids, attention_mask=mask).logits[mask.bool()]]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    return logits, model.generate(input_ids=ids, attention_mask=mask, **options)


def difference(found, expected):
    for name, ours, theirs in zip(("logits", "padded logits"), found[0], expected[0], strict=True):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return f"the {name} are {ours.dtype} {tuple(ours.shape)}"
        finite = theirs.abs() < 1e30  # some models ban tokens
        if not (error := (ours - theirs)[finite].abs().max() / theirs[finite].abs().max()) <= 1e-4:
            return f"the {name} are off by {error:.2g}"
    return None if torch.equal(found[1], expected[1]) else "it generates other tokens"


@contextlib.contextmanager
def time_limit(seconds):
    def expire(*_):
        raise TimeoutError(f"took over {seconds} s")

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _told(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:200]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {text}"


def plain_model(model_type):
    """A tiny model that runs, and its results. Raises the last failure if there is none."""
    failures = []
    for make in configs(model_type):
        try:
            model = build(make())
            expected = run(model)
            if any(logits.isnan().any() for logits in expected[0]):
                raise ArithmeticError("its logits hold NaN")
            return model, expected
        except TimeoutError:
            raise
        except Exception as error:
            failures.append(error)
    raise failures[-1]


def check(model_type):
    """The outcome, and the reason or a remark."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None), torch.no_grad():
        try:
            with time_limit(SECONDS):
                model, expected = plain_model(model_type)
        except Exception as error:
            return UNBUILT, _told(error)
        try:
            with time_limit(SECONDS):
                fault = difference(run(zoo.init_inference(model)), expected)
                report = zoo.report(model)
        except Exception as error:
            return WRONG, _told(error)
    if fault:
        return WRONG, fault
    by_policy = any(not name.startswith("Traced") for name in report.fused.values())
    left = (reason for reason in report.skipped.values() if "no policy knows" not in reason)
    remarks = [*left, *(f"slow path: {reason}" for reason in report.fallbacks)]
    return FUSED if by_policy else PARTLY if report.fused else LEFT, "; ".join(dict.fromkeys(remarks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--output", type=Path, help="write the types of each outcome to this JSON file")
    arguments, found = parser.parse_args(), defaultdict(list)
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    torch.set_num_threads(1)
    for model_type in arguments.types:
        outcome, remark = check(model_type)
        found[outcome].append(model_type)
        print(f"{model_type:32} {outcome:14} {remark}".rstrip(), flush=True)
    print(f"\ntransformers {hf.__version__}, {len(arguments.types)} types")
    for outcome in OUTCOMES:
        print(f"{outcome}: {len(found[outcome])}" + (f" ({', '.join(found[outcome])})" if found[outcome] else ""))
    if arguments.output:
        results = {"transformers": hf.__version__} | {outcome: found[outcome] for outcome in OUTCOMES}
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    return bool(found[WRONG]) or len(found[UNBUILT]) > len(arguments.types) / 10  # or it would show little


if __name__ == "__main__":
    sys.exit(main())
