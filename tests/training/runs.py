"""Batches, and runs on plain PyTorch and on an engine, that the training tests compare."""

import torch

import zoo
from tests.models import VOCAB, tiny

NO_DROPOUT = {"gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}, "opt": {"dropout": 0.0}}
LR = 1e-2


def steady(variant="llama", **overrides):
    """A tiny model without dropout."""
    return tiny(variant, **NO_DROPOUT.get(variant.partition("-")[0], {}) | overrides).train()


def batches(count, rows=6, tokens=12, seed=0):
    """Right-padded, and with prompts that carry no labels, so that rows differ in weight."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        ids = torch.randint(2, VOCAB, (rows, tokens), generator=generator)
        first, length = (torch.randint(*bounds, (rows, 1), generator=generator) for bounds in ((0, 4), (6, tokens + 1)))
        mask = torch.arange(tokens) < length
        labels = ids.masked_fill(~mask | (torch.arange(tokens) < first), -100)
        yield {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def share(batch, engine):
    return {name: value.tensor_split(engine.dp_size)[engine.dp_rank] for name, value in batch.items()}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=LR, momentum=0.5)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=LR, weight_decay=0.0)


def plain_run(model, data, optimizer=adamw, clipping=1.0, loss_fn=lambda model, batch: model(**batch).loss):
    """Each step's loss and gradient norm, and the final weights."""
    optimizer, history = optimizer([p for p in model.parameters() if p.requires_grad]), []
    for batch in data:
        loss = loss_fn(model, batch)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), clipping or torch.inf).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history, model.state_dict()


def engine_run(engine, data, loss_fn=None, fused=True):
    results = [engine.train_step(share(batch, engine), loss_fn) for batch in data]
    if fused:
        assert_trains_fused(engine)
    return [(result.loss, result.grad_norm) for result in results], engine.full_state_dict()


def assert_trains_fused(engine):
    report = zoo.report(engine)
    assert len(report.fused) == engine.module.config.num_hidden_layers
    assert (report.skipped, report.fallbacks) == ({}, {})


def assert_same_history(found, expected):
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=1e-4, atol=0)


def assert_same_run(found, expected):
    """For runs under SGD: Adam turns rounding into whole steps where a gradient is zero."""
    assert_same_history(found[0], expected[0])
    torch.testing.assert_close(found[1], dict(expected[1]), rtol=0, atol=1e-4)


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def lora(model, **options):
    import peft

    torch.manual_seed(3)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", **options)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # its zeros would hide a wrong gradient of lora_A
            torch.nn.init.normal_(parameter, std=0.1)
    return model
