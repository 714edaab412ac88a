"""DeepSpeed's keys that zoo does not honour: hints, which cannot change results, and refused keys, which would."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential"""

# By section. What a hint holds is not looked at.
_HINTS = {
    "": """allgather_size autotuning checkpoint compile data_parallel_size dataloader_drop_last datastates_ckpt
        disable_allgather disable_python_gc dump_state fp32_allreduce gradient_predivide_factor graph_harvesting
        hybrid_engine nebula pipeline prescale_gradients seq_parallel_communication_data_type sparse_gradients timers
        use_data_before_expert_parallelism vocabulary_size zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    "activation_checkpointing.": """contiguous_memory_optimization cpu_checkpointing number_checkpoints
        partition_activations profile synchronize_checkpoint_boundary""",
    "aio.": "intra_op_parallelism overlap_events single_submit thread_count use_gds",
    "bf16.": "check_grad_overflow check_overflow immediate_grad_update",
    "comms_logger.": "debug",
    "data_types.": "grad_accum_dtype keep_in_fp32_modules param_dtype",
    "flops_profiler.": "recompute_fwd_factor",
    "fp16.": "auto_cast",
    "optimizer.": "legacy_fusion",
    "optimizer.params.": "capturable differentiable foreach fp32_optimizer_states fused set_grad_none",
    "tensor_parallel.": """dtype injection_policy_tuple keep_module_on_host kernel_inject partition_config preset_model
        replace_with_kernel_inject tensor_parallel tp tp_overlap_comm vocab_parallel_ce_backend
        vocab_parallel_embedding vocab_parallel_lm_head""",
    "zero_optimization.": f"""allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
        elastic_checkpoint enable_sanity_checks ignore_unused_parameters legacy_stage1 load_from_fp32_weights
        log_trace_cache_warnings memory_efficient_linear mics_hierarchical_params_gather overlap_comm
        override_module_apply parameter_alignment pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow
        retain_gpu_grad_partition_until_step round_robin_gradients save_muon_momentum_buffer_in_memory sub_group_size
        use_multi_rank_bucket_allreduce zero_hpz_partition_size {_STAGE_3}""",
    "zero_optimization.stage3_": f"gather_fp16_weights_on_model_save {_STAGE_3}",
    "zero_optimization.offload_optimizer.": """buffer_count cpuadam_cores_perc fast_init pipeline_read
        pipeline_write ratio super_offload""",
    "zero_optimization.offload_param.": "buffer_count buffer_size max_in_cpu",
}
HINTS = frozenset(prefix + name for prefix, names in _HINTS.items() for name in names.split())


@dataclass(frozen=True)
class Refusal:
    feature: str
    off: tuple[Any, ...] = (False,)  # the values that ask for nothing
    has_switch: bool = False  # a section that does nothing unless "enabled"
    fix: str = "Remove the key."

    def applies(self, value: Any) -> bool:
        if self.has_switch and isinstance(value, Mapping):
            return _enabled(value)
        return (value.lower() if isinstance(value, str) else value) not in self.off


def _enabled(section: Mapping[str, Any]) -> bool:
    if "enabled" in section:
        return section["enabled"] not in (False, None, "auto")
    return any(_enabled(value) for value in section.values() if isinstance(value, Mapping))


_MIXED_PRECISION = "Set bf16.enabled or fp16.enabled instead."
REFUSED = {
    "amp": Refusal("Apex AMP", has_switch=True, fix=_MIXED_PRECISION),
    "torch_autocast": Refusal("autocast", has_switch=True, fix=_MIXED_PRECISION),
    "compression_training": Refusal("compression", has_switch=True),
    "curriculum_learning": Refusal("curriculum learning", has_switch=True),
    "data_efficiency": Refusal("data sampling and routing", has_switch=True),
    "eigenvalue": Refusal("quantized training", has_switch=True),
    "elasticity": Refusal("elastic batch sizes", has_switch=True),
    "expert_parallel": Refusal("DeepSpeed's own expert layers", has_switch=True, fix="Set zoo.ep_size instead."),
    "hifloat8": Refusal("quantized training", has_switch=True),
    "low_precision": Refusal("quantized training", has_switch=True),
    "quantization": Refusal("quantized training", has_switch=True),
    "quantize_training": Refusal("quantized training", has_switch=True),
    "weight_quantization": Refusal("quantized weights", off=(False, {})),
    "sparse_attention": Refusal("sparse attention"),
    "deterministic_mode": Refusal("bitwise repeatable kernels and reductions"),
    "gradient_allreduce_op": Refusal("summing gradients over ranks", off=("mean",)),
    "managed_gradient_accumulation": Refusal("accumulation that the caller manages", off=(True,)),
    "bf16.bf16_master_weights_and_grads": Refusal("16-bit master weights"),
    "bf16.bf16_optimizer_states": Refusal("16-bit optimizer state"),
    "fp16.fp16_master_weights_and_grads": Refusal("16-bit master weights"),
    "data_types.buffer_dtype": Refusal("16-bit buffers", off=("fp32", "float32")),
    "optimizer.params.amsgrad": Refusal("AMSGrad"),
    "optimizer.params.bias_correction": Refusal("Adam without bias correction", off=(True,)),
    "optimizer.params.max_grad_norm": Refusal("clipping in the optimizer", off=(0,), fix="Set gradient_clipping."),
    "optimizer.params.maximize": Refusal("maximizing", fix="Remove the key and negate the loss."),
    "scheduler.params.last_batch_iteration": Refusal(
        "starting within a schedule", off=(-1,), fix="Remove the key; load_checkpoint restores the position."
    ),
    "zero_optimization.zenflow": Refusal("ZenFlow's delayed updates"),
    "zero_optimization.zero_quantized_gradients": Refusal("quantized communication"),
    "zero_optimization.zero_quantized_nontrainable_weights": Refusal("quantized communication"),
    "zero_optimization.zero_quantized_weights": Refusal("quantized communication"),
    "zero_optimization.zeropp_loco_param": Refusal("quantized communication"),
}
