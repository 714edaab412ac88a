"""An ordinary DeepSpeed script. The tests run it as it is, and with its one import of DeepSpeed changed."""

import argparse
import json
import os

import deepspeed
import torch
import transformers


def build_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=101, num_hidden_layers=2, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config)


def build_data():
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, 101, (5 + index % 8,), generator=generator) for index in range(48)]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def group(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def train(args):
    deepspeed.init_distributed()
    model = build_model(seed=deepspeed.comm.get_rank())  # rank 0's weights count
    engine, _, loader, scheduler = deepspeed.initialize(
        args=args, model=model, model_parameters=group(model), training_data=build_data(), collate_fn=collate
    )
    _, state = engine.load_checkpoint(args.resume) if args.resume else (None, None)
    log = {"losses": [], "norms": [], "rates": [], "boundaries": [], "rows": []}
    for epoch in range(state["epoch"] + 1 if state else 0, 2):
        loader.data_sampler.set_epoch(epoch)
        for batch in loader:
            loss = engine(**{name: value.to(engine.device) for name, value in batch.items()}, use_cache=False).loss
            engine.backward(loss)
            log["boundaries"].append(engine.is_gradient_accumulation_boundary())
            engine.step()
            log["losses"].append(loss.item())
            log["rows"].append(batch["input_ids"][:, 0].tolist())
            log["rates"].append(engine.get_lr())
            if engine.was_step_applied():
                log["norms"].append(float(engine.get_global_grad_norm()))
        if epoch == 0:
            engine.save_checkpoint(args.output, client_state={"epoch": epoch})
    with deepspeed.zero.GatheredParameters(model.lm_head.weight):
        log["head"] = model.lm_head.weight.detach().cpu().tolist()
    log["facts"] = [engine.global_steps, engine.global_samples, engine.train_batch_size(), len(loader)]
    log["facts"] += [engine.local_rank, args.local_rank, engine.world_size, scheduler is engine.lr_scheduler]
    with open(os.path.join(args.output, f"log{engine.global_rank}.json"), "w") as file:
        json.dump(log, file)
    return engine


def parse(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=-1)
    parser.add_argument("--output", required=True)
    parser.add_argument("--resume")
    return deepspeed.add_config_arguments(parser).parse_args(words)


if __name__ == "__main__":
    train(parse())
