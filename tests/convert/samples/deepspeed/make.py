"""Makes the checkpoints in this folder with DeepSpeed on CPU ranks: python -m tests.convert.samples.deepspeed.make"""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import save_file

import zoo

CONFIG = {"n_embd": 10, "n_head": 2, "n_layer": 1, "n_inner": 7, "n_positions": 5, "vocab_size": 11}
CONFIG |= {"bos_token_id": 1, "eos_token_id": 1}
# By name: ranks, precision, and the ZeRO settings.
SAMPLES = {
    "zero1-fp32": (2, "fp32", {"stage": 1}),
    "zero2-fp16": (3, "fp16", {"stage": 2, "round_robin_gradients": True}),
    "zero3-bf16": (3, "bf16", {"stage": 3, "sub_group_size": 60}),
}


def train(folder, precision, zero):
    """One step of a GPT-2 with a tied head, a frozen table, two buffers and two parameter groups."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import safe_get_full_fp32_param
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    get_accelerator().is_fp16_supported = lambda: True  # it asks oneDNN, but torch has a plain path too
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**CONFIG))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
    frozen = model.transformer.wpe.weight.requires_grad_(False).to(dtype).float().clone()
    model.register_buffer("scale", torch.randn(3))
    model.register_buffer("counts", torch.tensor([2**40 + 1, 3]))
    groups = [{"params": [p for p in model.parameters() if p.requires_grad and p.ndim == ndim]} for ndim in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    config |= {"fp16": {"enabled": precision == "fp16", "loss_scale": 1}, "bf16": {"enabled": precision == "bf16"}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 1e-2), config=config)
    ids = torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(dist.get_rank()))
    engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
    engine.step()
    engine.save_checkpoint(str(folder))
    live = {name: safe_get_full_fp32_param(p) for name, p in model.named_parameters() if p.requires_grad}
    dist.barrier()
    if dist.get_rank() == 0:
        expected = get_fp32_state_dict_from_zero_checkpoint(str(folder))
        if zero.get("round_robin_gradients"):  # its getter overlooks that order, so go by the rounded weights
            live = dict(model.named_parameters())
        assert all(torch.equal(expected[name].to(value.dtype), value) for name, value in live.items())
        # Its consolidation loses frozen parameters at stage 1, and leaves them in half precision otherwise.
        assert torch.equal(expected.get("transformer.wpe.weight", frozen).float(), frozen)
        expected["transformer.wpe.weight"] = frozen
        save_file({name: value.detach().clone() for name, value in expected.items()}, folder / "expected.tensors")
        for script in folder.glob("*.py"):  # DeepSpeed leaves copies of its own
            script.unlink()


if __name__ == "__main__":
    for name, (ranks, precision, zero) in SAMPLES.items():
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        zoo.launch(train, ranks, folder, precision, zero)
