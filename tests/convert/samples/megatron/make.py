"""Makes the checkpoints in this folder with megatron-core on CPU ranks: python -m tests.convert.samples.megatron.make

The models, their state dicts, the logits and the torch_dist files are megatron-core's. Its package has no training
loop, so the arguments and the folders around the state dicts are written here.
"""

import contextlib
import queue
import re
import shutil
import sys
import zlib
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import zoo

COMMON = {"hidden_size": 16, "ffn_hidden_size": 12, "num_attention_heads": 4, "max_position_embeddings": 8}
COMMON |= {"vocab_size": 13, "padded_vocab_size": 16, "make_vocab_size_divisible_by": 4, "norm_epsilon": 1e-3}
COMMON |= {"num_layers": 2, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
GPT2 = COMMON | {"position_embedding_type": "learned_absolute", "normalization": "LayerNorm", "bias_gelu_fusion": True}
LLAMA = COMMON | {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True, "rotary_base": 500}
LLAMA |= {"group_query_attention": True, "num_query_groups": 2, "add_bias_linear": False}
LLAMA |= {"untie_embeddings_and_output_weights": True}
MIXTRAL = LLAMA | {"num_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8, "expert_model_parallel_size": 2}
MIXTRAL |= {"pipeline_model_parallel_size": 1}
QWEN3_MOE = MIXTRAL | {"qk_layernorm": True, "moe_router_pre_softmax": True, "moe_layer_freq": [0, 1]}
SAMPLES = {
    "mixtral": MIXTRAL,
    "qwen3-moe-dist": QWEN3_MOE | {"ckpt_format": "torch_dist", "add_qkv_bias": True, "rotary_interleaved": True},
    "gpt2": GPT2,
    "llama-virtual": LLAMA | {"num_layers": 4, "virtual_pipeline_model_parallel_size": 2},
    "llama-dist": LLAMA | {"ckpt_format": "torch_dist", "add_qkv_bias": True, "rotary_interleaved": True},
}


def build(args, chunk):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **{name: value for name, value in args.items() if name in TransformerConfig.__dataclass_fields__},
        num_moe_experts=args.get("num_experts"),
        layernorm_epsilon=args["norm_epsilon"],
        gated_linear_unit=args.get("swiglu", False),
        activation_func=torch.nn.functional.silu if args.get("swiglu") else torch.nn.functional.gelu,
        bias_activation_fusion=args.get("bias_gelu_fusion", False),
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, args["normalization"], vp_stage=chunk)
        if "num_experts" in args
        else get_gpt_layer_local_spec(normalization=args["normalization"]),
        args["padded_vocab_size"],
        args["max_position_embeddings"],
        pre_process=parallel_state.is_pipeline_first_stage(False, chunk),
        post_process=parallel_state.is_pipeline_last_stage(False, chunk),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.get("untie_embeddings_and_output_weights"),
        position_embedding_type=args["position_embedding_type"],
        rotary_base=args.get("rotary_base", 10000),
        rope_scaling=args.get("use_rope_scaling", False),
        vp_stage=chunk,
    )
    stage, rank = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_tensor_model_parallel_rank()
    for name, parameter in model.named_parameters():
        # Copies of a tensor, on other tensor ranks or as a tied head, get the same seed.
        is_tied = model.share_embeddings_and_output_weights and re.search("word_embeddings|output_layer", name)
        is_split = getattr(parameter, "tensor_model_parallel", False)
        name += str(parallel_state.get_expert_model_parallel_rank()) * (".experts." in name)
        seed = zlib.crc32(repr(("tied" if is_tied else (name, stage, chunk), is_split and rank)).encode())
        parameter.data.normal_(float("norm.weight" in name), 0.4, generator=torch.Generator().manual_seed(seed))
    return model.eval()


@torch.no_grad()
def save(folder, args):
    torch.compiler.set_stance("force_eager")
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # which it forgets to set without Transformer Engine
    filesystem_async._get_write_results_queue = queue.Queue  # a save that is waited for needs no manager process
    # These are all that it asks of a GPU.
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda self: self
    tensor_parallel.get_cuda_rng_tracker = lambda: Namespace(fork=contextlib.nullcontext)

    tp, pp, virtual = (args.get(f"{kind}_model_parallel_size") for kind in ("tensor", "pipeline", "virtual_pipeline"))
    ep = args.get("expert_model_parallel_size", 1)
    parallel_state.initialize_model_parallel(tp, pp, virtual, expert_model_parallel_size=ep)
    stage, rank = parallel_state.get_pipeline_model_parallel_rank(), parallel_state.get_tensor_model_parallel_rank()
    models = [build(args, chunk) for chunk in (range(virtual) if virtual else [None])]

    ids = torch.randint(args["vocab_size"], (2, 8), generator=torch.Generator().manual_seed(0))
    passed = [None]
    for model in models:
        for turn in range(pp):
            if turn == stage:
                model.set_input_tensor(passed[0])
                passed = [model(ids, torch.arange(8).expand(2, 8), torch.ones(1, 1, 8, 8).triu(1).bool())]
            dist.broadcast_object_list(passed, turn * tp * ep)

    state = {"args": Namespace(**args), "checkpoint_version": 3.0, "iteration": 7}
    step, keys = folder / "iter_0000007", [f"model{chunk}" for chunk in range(virtual)] if virtual else ["model"]
    step.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    if args.get("ckpt_format") == "torch_dist":
        state |= {key: model.sharded_state_dict() for key, model in zip(keys, models, strict=True)}
        with contextlib.chdir(folder):  # the index records the path that it is given
            dist_checkpointing.save(state, step.name)
    else:
        state |= {key: model.state_dict_for_save_checkpoint() for key, model in zip(keys, models, strict=True)}
        part = parallel_state.get_expert_model_parallel_rank()
        own = step / (f"mp_rank_{rank:02}" + f"_{stage:03}" * (pp > 1) + f"_{part:03}" * (ep > 1))
        own.mkdir()
        torch.save(state, own / "model_optim_rng.pt")
    if dist.get_rank() == 0:
        (folder / "latest_checkpointed_iteration.txt").write_text("7")
        save_file({"ids": ids, "logits": passed[0].contiguous()}, folder / "expected.tensors")
    parallel_state.destroy_model_parallel()


def save_all(root, samples):
    for name, args in samples.items():
        save(root / name, args)


if __name__ == "__main__":
    root = Path(__file__).parent.resolve()
    chosen = {name: SAMPLES[name] for name in sys.argv[1:] or SAMPLES}
    for name in chosen:
        shutil.rmtree(root / name, ignore_errors=True)
    zoo.launch(save_all, 4, root, chosen)
