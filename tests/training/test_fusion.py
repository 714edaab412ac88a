"""The fused training path against the original code, in one process."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import zoo
from tests.models import (
    FAMILIES,
    HALVES,
    VARIANTS,
    VOCAB,
    assert_close,
    assert_fell_back,
    assert_fused,
    left_padded,
    prompt,
    tiny,
)
from tests.training.runs import assert_trains_fused, batches, gradients, lora, steady
from zoo.errors import ZooWarning
from zoo.ops.training import Dropout, loss
from zoo.policies import LlamaPolicy, registry

DROPOUT = {
    "gpt2": {"attn_pdrop": 0.1, "embd_pdrop": 0.2, "resid_pdrop": 0.3},
    "llama": {"attention_dropout": 0.1},
    "bloom": {"attention_dropout": 0.1, "hidden_dropout": 0.2},
    "opt": {"attention_dropout": 0.1, "dropout": 0.2},
}


def both(plain, **options):
    return plain, zoo.init_training(copy.deepcopy(plain), strict=True, **options)


def assert_same_gradients(plain, engine, batch, of=lambda output: output.loss):
    expected, found = of(plain(**batch)), of(engine(**batch))
    expected.backward(), engine.backward(found)
    assert_close(found, expected)
    assert_close(gradients(engine.module), gradients(plain))


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_gradients(variant):
    plain, engine = both(steady(variant))
    assert_same_gradients(plain, engine, next(batches(1, tokens=21)))
    assert_trains_fused(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_back_end_with_left_padding(family, target):
    plain, engine = both(steady(family))
    batch = left_padded(3, 20)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    assert_close(engine(**batch).logits, plain(**batch).logits)
    assert_same_gradients(plain, engine, batch | {"labels": labels})
    assert zoo.report(engine).backend == target
    assert_trains_fused(engine)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_errs_no_more_than_autocast(family, dtype):
    exact, engine = both(steady(family), dtype=dtype)
    cast, batch = copy.deepcopy(exact), next(batches(1))
    exact(**batch).loss.backward()
    with torch.autocast("cpu", dtype):
        cast_loss = cast(**batch).loss
    (cast_loss * 256).backward(), (engine(**batch).loss * 256).backward()
    ours, theirs = (torch.dist(gradients(model) / 256, gradients(exact)) for model in (engine.module, cast))
    assert 0 < ours <= 1.25 * theirs
    assert {parameter.dtype for parameter in engine.parameters()} == {torch.float32}
    assert_trains_fused(engine)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_are_as_if_alone(family, masked):
    plain, engine = both(steady(family))
    documents = [prompt(1, length) for length in (5, 1, 60, 9)]
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in documents])[None]
    ids = torch.cat(documents, 1)
    mask = {"attention_mask": torch.ones_like(ids)} if masked else {}
    output = engine(input_ids=ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), **mask)
    engine.backward(output.loss)
    sum(plain(ids, labels=ids, num_items_in_batch=71).loss for ids in documents).backward()
    assert_close(output.logits, torch.cat([plain(ids).logits for ids in documents], 1))
    assert_close(gradients(engine.module), gradients(plain))
    assert_trains_fused(engine)


def test_transformers_flattening_collator():
    plain, engine = both(steady())
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": prompt(length).tolist()} for length in (4, 7, 3)])
    expected = plain(**batch, use_cache=False).loss
    with pytest.raises(zoo.ZooError, match="other documents than position_ids"):
        engine(**batch | {"position_ids": None})
    assert engine.train_step(batch).loss == pytest.approx(expected.item(), rel=1e-5)
    assert_trains_fused(engine)


def test_packed_documents_never_reach_code_that_might_mix_them():
    engine = zoo.init_training(steady("opt"))
    engine.module.model.decoder.layers[0].register_forward_hook(lambda *call: None)
    with pytest.raises(zoo.ZooError, match=r"packed documents.*a hook is set on layers\.0"):
        engine(input_ids=prompt(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]]))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max(self.size, result.numel()) if type(result) is torch.Tensor else self.size
        return result


@pytest.mark.parametrize("family", FAMILIES)
def test_the_full_logits_are_never_held(family, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_BYTES, "cpu", 32 * 5000 * 4)
    engine, batch = zoo.init_training(steady(family, vocab_size=5000)), next(batches(1, rows=8, tokens=64))
    with LargestTensor() as largest:
        engine.train_step(batch)
    assert largest.size == 5000 * 48 < 8 * 64 * 5000 / 10
    assert_trains_fused(engine)


def test_logits_are_there_for_a_loss_of_the_callers_and_after_the_step():
    plain, engine = both(steady("opt"), lr=0.1)
    batch = next(batches(1))
    assert_same_gradients(
        plain, engine, batch, lambda output: output.loss + output.logits.logsumexp(-1).square().mean()
    )
    engine.step()
    with torch.no_grad():
        expected = engine(**batch).logits + 0
    output = engine(**batch)
    engine.backward(output.loss), engine.step()
    assert_close(output.logits, expected)
    assert_trains_fused(engine)


def test_a_tied_table_with_a_padding_row_and_a_loss_that_leaves_the_head_out():
    plain, engine = both(steady("llama-biases-tied"))
    batch = next(batches(1)) | {"output_hidden_states": True}
    batch["input_ids"][:, 2] = plain.config.pad_token_id
    for of in (lambda output: output.loss, lambda output: output.hidden_states[-1].sin().mean()):
        assert_same_gradients(plain, engine, batch, of)
    assert_trains_fused(engine)


def test_other_arguments_of_forward():
    plain, engine = both(steady("gpt2"))
    batch = next(batches(1))
    embeds, ids = torch.randn(6, 12, 48, requires_grad=True), batch.pop("input_ids")
    for extra in (
        {"input_ids": ids, "token_type_ids": ids.flip(1)},
        {"inputs_embeds": embeds},
        {"input_ids": ids, "num_items_in_batch": torch.tensor(7)},
        {"input_ids": ids, "shift_labels": batch["labels"], "ignore_index": -100},
    ):
        assert_same_gradients(plain, engine, batch | extra)
    states = (model(ids, output_hidden_states=True).hidden_states for model in (engine, plain))
    assert_close(*map(torch.stack, states))
    assert_close(engine(ids, labels=ids, return_dict=False)[1], plain(ids).logits)
    assert_trains_fused(engine)


@pytest.mark.parametrize("auto", [hf.AutoModelForSequenceClassification, hf.AutoModelForTokenClassification])
def test_other_heads_train_on_the_fused_backbone(auto):
    plain, engine = both(tiny("llama", auto, classifier_dropout=0.0))
    batch = next(batches(1))
    labels = batch["input_ids"] % 2
    assert_same_gradients(
        plain, engine.eval(), batch | {"labels": labels if "Token" in auto.__name__ else labels[:, 0]}
    )
    assert_trains_fused(engine)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("gpt2", {"fan_in_fan_out": True}), ("opt", {"use_dora": True})]
)
def test_lora(family, options):
    plain, engine = both(lora(steady(family), **options))
    assert_same_gradients(plain, engine, next(batches(1)))
    ids = prompt(2, 5)
    with plain.disable_adapter(), engine.module.disable_adapter():
        assert_close(engine(ids).logits, plain(ids).logits)
    assert_trains_fused(engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_falls_where_the_original_has_it(family, monkeypatch):
    """The original is given zoo's masks, so only their places, rates and order are compared."""
    plain, engine = both(tiny(family, attn_implementation="eager", **DROPOUT[family]).train())
    ids = prompt(3, 9)
    torch.manual_seed(5)
    found = engine(ids).logits
    assert not torch.allclose(found, engine(ids).logits)
    monkeypatch.setattr(nn.functional, "dropout", lambda x, p, training, inplace=False: Dropout.draw(p * training)(x))
    monkeypatch.setattr(torch, "rand", lambda shape: torch.ones(shape))  # OPT draws for its layerdrop
    torch.manual_seed(5)
    assert_close(found, plain(ids).logits)
    assert_close(engine.eval()(ids).logits, plain.eval()(ids).logits)
    assert_trains_fused(engine)


def saved_bytes(run):
    sizes = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (sizes.update({x.data_ptr(): x.nbytes}), x)[1], lambda x: x
    ):
        return run(), sum(sizes.values())


@pytest.mark.parametrize(
    "model",
    [
        lambda: tiny("gpt2"),
        lambda: hf.PersimmonForCausalLM(
            hf.PersimmonConfig(
                vocab_size=VOCAB,
                hidden_size=32,
                num_hidden_layers=2,
                num_attention_heads=4,
                intermediate_size=64,
                hidden_dropout=0.2,
            )
        ),
    ],
)
def test_recomputation_saves_memory_and_repeats_the_dropout(model):
    results, batch = [], next(batches(1, tokens=40))
    for mode in ("none", "selective", "full"):
        torch.manual_seed(0)
        engine = zoo.init_training(model(), activation_checkpointing=mode)
        output, held = saved_bytes(lambda engine=engine: engine(**batch))
        engine.backward(output.loss)
        results.append((held, gradients(engine.module)))
        assert not zoo.report(engine).fallbacks
    (most, expected), (less, selective), (least, full) = results
    assert least <= less < 0.7 * most
    assert torch.equal(selective, expected) and torch.equal(full, expected)


def test_transformers_own_switch_for_checkpointing_is_honoured():
    engine, batch = zoo.init_training(steady()), next(batches(1, tokens=40))
    _, before = saved_bytes(lambda: engine(**batch))
    engine.module.gradient_checkpointing_enable()
    assert saved_bytes(lambda: engine(**batch))[1] < before / 2
    assert_trains_fused(engine)


CHANGES = {
    "a hook is set on layers.0.mlp": lambda m: m.layers[0].mlp.register_forward_hook(lambda _, x, y: 2 * y),
    "a hook is set on layers.1": lambda m: m.layers[1].register_full_backward_hook(lambda _, x, y: (2 * x[0],)),
    "layers.0.mlp was changed": lambda m: setattr(m.layers[0].mlp, "act_fn", nn.Tanh()),
    "the forward of norm": lambda m: setattr(m.norm, "forward", lambda x: x * m.norm.weight),
    None: lambda m: m.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, y: 2 * y),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_later_change_takes_effect(reason):
    plain, engine = both(steady())
    for model in (plain, engine.module):
        CHANGES[reason](model.model)
    assert_same_gradients(plain, engine, next(batches(1)))
    assert_fell_back(engine, reason) if reason else assert_trains_fused(engine)


def test_a_loss_function_of_the_users_is_kept():
    plain, engine = both(steady())
    plain.loss_function = engine.module.loss_function = lambda logits, **others: logits.square().mean()
    assert_same_gradients(plain, engine, next(batches(1)))
    assert_fell_back(engine, "loss function of its own")


def test_the_probe_finds_a_wrong_gradient_behind_a_right_result():
    model = steady()
    model.model.layers[1].mlp.register_forward_hook(lambda _, x, y: y / 2 + y.detach() / 2)
    with pytest.warns(ZooWarning, match=r"block layers\.1 gives other results"):
        engine = zoo.init_training(model)
    assert not zoo.report(engine).fused


@pytest.mark.parametrize("reason", ["layerdrop", "does not describe the model's dropouts", "does not know the dropout"])
def test_what_cannot_be_fused_is_named_and_strict_changes_nothing(reason, monkeypatch):
    model = steady("opt", layerdrop=0.1) if reason == "layerdrop" else steady().bfloat16()
    if "describe" in reason:
        monkeypatch.setitem(registry._registered, "llama", type("Mine", (LlamaPolicy,), {"dropouts": None}))
    if "know" in reason:
        model.model.layers[0].extra = nn.Dropout()
    before = type(model), model.dtype
    with pytest.raises(zoo.ZooError, match=reason):
        zoo.init_training(model, strict=True)
    assert (type(model), model.dtype) == before
    with pytest.warns(ZooWarning, match=reason):
        assert zoo.init_training(model).train_step(next(batches(1))).loss > 0


def test_from_inference_to_training_and_back():
    plain, ids = steady("gpt2"), prompt(2, 7)
    model = zoo.init_inference(copy.deepcopy(plain))
    engine = zoo.init_training(model)
    assert_same_gradients(plain, engine, next(batches(1)))
    assert_trains_fused(engine)
    assert_close(copy.deepcopy(model)(ids).logits, plain(ids).logits)
    assert_close(zoo.init_inference(model)(ids).logits, plain(ids).logits)
    assert_fused(model)
    assert type(zoo.revert(model)) is type(plain)


def test_recomputation_sees_the_device_of_a_block_that_is_called_by_keyword(monkeypatch):
    """torch restores the generators of only those GPUs that hold a positional argument."""
    seen, infer = [], torch.utils.checkpoint._infer_device_type
    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *args: seen.extend(args) or infer(*args))
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(2, 256)
    zoo.init_training(model, activation_checkpointing="full")
    model[0](input=x).sum().backward()
    assert any(value is x for value in seen)
    torch.testing.assert_close(model[0].weight.grad, x.sum(0).expand(256, -1))
