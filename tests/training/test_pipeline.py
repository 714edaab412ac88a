"""Pipeline parallelism, against one plain process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close

import zoo
from tests import conformance
from tests.models import VOCAB
from tests.policies import test_experts as experts
from tests.training import test_layer_drop as layer_drop
from tests.training.layouts import check_layout, history_of
from tests.training.runs import (
    assert_same_history,
    assert_same_run,
    assert_trains_fused,
    batches,
    engine_run,
    lora,
    plain_run,
    sgd,
    share,
    steady,
)
from zoo.errors import OutOfRangeError
from zoo.policies.registry import built_in_policies

deep = partial(steady, num_hidden_layers=4)
gpt2 = partial(steady, "gpt2", n_layer=4, n_positions=32)


def changing():
    """Longer, shorter, and with fewer rows than stages."""
    shapes = [(6, 9), (9, 17), (2, 7), (5, 13), (3, 6)]
    return [next(batches(1, rows, tokens, seed)) for seed, (rows, tokens) in enumerate(shapes)]


def check_with(loss_fn, make_model=deep, data=None, **options):
    data = list(batches(3) if data is None else data)
    expected, _ = plain_run(make_model(), data, sgd, loss_fn=lambda *args: loss_fn(*args)[0])
    engine = zoo.init_training(make_model(), optimizer=sgd, **options)
    assert_same_history(history_of(engine, data, loss_fn), expected)
    assert_trains_fused(engine)


def check_weights_too(make_model, data=None, **options):
    engine, weights = check_layout(make_model, data, **options)
    assert_close(engine.full_state_dict(), dict(weights), rtol=0, atol=1e-4)
    assert any(parameter.is_meta for parameter in engine.module.parameters())


@pytest.mark.parametrize("make_model", [gpt2, deep], ids=["gpt2", "llama"])
def test_two_ranks_match_one_process(ranks, make_model):
    ranks(2).run(partial(check_weights_too, make_model, pp_size=2))


@pytest.mark.parametrize("chunks", [1, 2])
def test_shapes_change_between_steps(ranks, chunks):
    data = [*changing(), *batches(1, rows=1)]
    options = {"pp_chunks": chunks, "micro_batch_size": 3 - chunks, "activation_checkpointing": "full"}
    ranks(2).run(partial(check_layout_alone, gpt2, data, pp_size=2, **options))


def check_layout_alone(*args, **options):
    check_layout(*args, **options)  # an engine cannot be sent back


def test_passes_alternate_and_chunks_interleave(ranks):
    def passes(**options):
        engine, seen = zoo.init_training(deep(), pp_size=2, **options), []
        for index, block in enumerate(engine.module.model.layers):
            block.mlp.down_proj.register_forward_hook(lambda *_, index=index: seen.append(f"F{index}"))
            block.mlp.down_proj.register_full_backward_hook(lambda *_, index=index: seen.append(f"B{index}"))
        engine.train_step(next(batches(1, rows=8)))
        return " ".join(seen)

    first, last = ranks(2).run(partial(passes, pp_cuts=[1]))  # a micro-batch a row, unasked
    assert (first, last) == ("F0" + " F0 B0" * 7 + " B0", " ".join(["F1 F2 F3 B3 B2 B1"] * 8))
    _, last = ranks(2).run(partial(passes, pp_chunks=2, pp_cuts=[1, 2, 3], gradient_accumulation_steps=2))
    assert last == "F1 F1 F3 B3 F3 B3 B1 B1"


def partly_frozen(*trained):
    model = deep().requires_grad_(False)
    for path in trained:
        model.get_submodule(path).requires_grad_(True)
    return model


def check_little_training(**options):
    data = list(batches(2))
    for make_model in (
        lambda: lora(deep()),
        partial(partly_frozen, "model.layers.3"),
        partial(partly_frozen, "model.layers.2"),
        partial(partly_frozen, "model.embed_tokens"),
    ):
        check_layout(make_model, data, pp_size=2, gradient_accumulation_steps=2, **options)


def test_stages_may_train_little_or_nothing(ranks):
    ranks(2).run(check_little_training)


def packed_loss(model, batch):
    """Each row holds two documents. Plain transformers gets them as rows."""
    ids, labels = batch["input_ids"], batch["labels"].clone()
    labels[:, ::6] = -100
    if isinstance(model, hf.PreTrainedModel):
        return model(input_ids=ids.view(-1, 6), labels=labels.view(-1, 6)).loss, None
    positions = torch.arange(12)[None] % 6
    return model(input_ids=ids, labels=labels, position_ids=positions).loss, int((labels != -100).sum())


def contrast_loss(model, batch):
    """Calls the model on other shapes than the batch has, and reads every block's input."""
    output = model(input_ids=torch.cat([batch["input_ids"], batch["input_ids"].flip(1)]), output_hidden_states=True)
    chosen, rejected = output.logits[:, -1].chunk(2)
    states = sum((index + 1) * state.sin().mean() for index, state in enumerate(output.hidden_states))
    return (chosen - rejected).sigmoid().mean() + states, len(chosen)


@pytest.mark.parametrize("loss_fn", [packed_loss, contrast_loss])
def test_a_loss_fn(ranks, loss_fn):
    ranks(2).run(partial(check_with, loss_fn, pp_size=2, pp_chunks=2, micro_batch_size=4))


def test_all_stages_draw_alike_in_a_loss_fn_but_not_in_dropout(ranks):
    def run():
        torch.manual_seed(dist.get_rank())
        engine, drawn, masks = zoo.init_training(deep(), pp_size=2, pp_chunks=2, pp_cuts=[1, 2, 3]), set(), []
        for block in engine.module.model.layers:
            block.mlp.up_proj.register_forward_hook(lambda *_: masks.append(float(torch.rand(()))))

        def loss_fn(model, batch):
            ids = torch.randint(VOCAB, batch["input_ids"].shape)
            drawn.add(tuple(ids.flatten().tolist()))
            return model(input_ids=ids, labels=ids).loss

        for batch in batches(2, rows=2):
            engine.train_step(batch, loss_fn)
        return drawn, masks

    (drawn, masks), (theirs, other_masks) = ranks(2).run(run)
    assert drawn == theirs and len(drawn) == 4
    assert len({*masks, *other_masks}) == 2 * 2 * 4


def test_a_classification_head(ranks):
    make_model = partial(steady, auto=hf.AutoModelForSequenceClassification, num_labels=3)
    data = [batch | {"labels": batch["input_ids"][:, 0] % 3} for batch in batches(2)]
    ranks(2).run(partial(check_layout_alone, make_model, data, pp_size=2))


class Critic(torch.nn.Module):
    """Has weights of its own on both sides of the decoder."""

    def __init__(self):
        super().__init__()
        self.decoder = deep(auto=hf.AutoModel)
        self.config = self.decoder.config
        torch.manual_seed(0)
        self.reader = torch.nn.Embedding(VOCAB, self.config.hidden_size)
        self.value = torch.nn.Linear(self.config.hidden_size, 1)

    def forward(self, ids):
        return self.value(self.decoder(inputs_embeds=self.reader(ids)).last_hidden_state).square().mean()


def critic_loss(model, batch):
    return model(batch["input_ids"]), len(batch["input_ids"])


def test_a_module_around_the_decoder(ranks):
    ranks(2).run(partial(check_with, critic_loss, Critic, pp_size=2, micro_batch_size=4))


def test_a_shared_weight_that_no_stage_used_stays_as_it_is(ranks):
    def run():
        model = Critic()
        model.idle = torch.nn.Parameter(torch.ones(3))
        engine = zoo.init_training(model, optimizer=partial(torch.optim.SGD, lr=0.1, weight_decay=1), pp_size=2)
        assert engine.train_step(next(batches(1)), critic_loss).grad_norm > 0
        assert engine.full_parameter("idle").tolist() == [1, 1, 1]

    ranks(2).run(run)


def check_auxiliary_loss(**options):
    def make_model():
        return experts.build("mixtral", num_hidden_layers=4, num_local_experts=4, **experts.BALANCED).train()

    engine, _ = check_layout(make_model, batches(2), gradient_accumulation_steps=1, pp_size=2, **options)
    batch = next(batches(1))
    with pytest.raises(OutOfRangeError, match="labels holds"):  # while other data ranks wait to add up their routing
        engine.train_step(batch if engine.dp_rank else batch | {"labels": batch["input_ids"] + VOCAB})
    assert engine.train_step(batch).grad_norm > 0


def test_the_auxiliary_loss_reaches_the_routers_of_all_stages(ranks):
    ranks(2).run(partial(check_auxiliary_loss, pp_chunks=2))


def test_layer_drop(ranks):
    def run():
        assert_same_run(layer_drop.dropping_run("gpt2", {"pp_size": 2}), layer_drop.expected_run("gpt2"))
        model = partly_frozen("model.layers.2")
        engine = zoo.init_training(model, layer_drop.CONFIG, pp_size=2, pp_cuts=[3], gradient_accumulation_steps=2)
        kept = [layer_drop.gains(step, 4)[2] > 0 for step in range(7)]
        assert [norm > 0 for _, norm in history_of(engine, batches(7))] == kept and not all(kept)

    ranks(2).run(run)


def half_run(**options):
    config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    engine = zoo.init_training(gpt2(), config, optimizer=sgd, micro_batch_size=3, **options)
    results = [engine.train_step(share(batch, engine)) for batch in batches(6)]
    assert_trains_fused(engine)
    return [(r.loss, r.grad_norm) for r in results if not r.skipped], engine.skipped_steps, engine.loss_scale


def test_float16_skips_and_scales_as_without_stages(ranks):
    history, *scaling = half_run()
    assert 0 < len(history) < 6
    for found, *found_scaling in ranks(2).run(partial(half_run, pp_size=2)):
        assert found_scaling == scaling
        assert_close(found, history, rtol=2**-10, atol=0)  # one rounding: the tied gradients are added in float32


def check_evaluation(**options):
    plain, data = deep().eval(), [*changing(), *batches(3)]
    with torch.no_grad():
        weights = [int((batch["labels"][:, 1:] != -100).sum()) for batch in data]
        expected = sum(float(plain(**batch).loss) * weight for batch, weight in zip(data, weights, strict=True))
    engine = zoo.init_training(deep(attention_dropout=0.5), pp_size=2, micro_batch_size=2, lr=0, **options)
    shares = [data[engine.dp_rank :: engine.dp_size], [] if engine.dp_rank else data]
    for own in shares[: engine.dp_size]:
        assert engine.evaluate(iter(own)) == pytest.approx(expected / sum(weights), rel=1e-5)
        assert engine.module.training and engine.train_step(data[0]).grad_norm > 0
    assert len(zoo.report(engine).fused) == 4


@pytest.mark.parametrize("chunks", [1, 2])
def test_evaluate(ranks, chunks):
    ranks(2).run(partial(check_evaluation, pp_chunks=chunks))


def test_three_offloaded_stages_from_a_folder(ranks, tmp_path):
    """Offload puts FSDP2 on each stage. The middle one has nothing outside its blocks, and the last has no block."""
    gpt2().save_pretrained(tmp_path)
    data = changing()[:3]

    def run():
        engine = zoo.init_training(tmp_path, optimizer=sgd, pp_size=3, pp_cuts=[1, 4], offload_params="cpu")
        assert_same_run(engine_run(engine, data), plain_run(gpt2(), data, sgd))

    ranks(3).run(run)


def test_bfloat16_copies_beside_the_float32_shapes_of_other_stages(ranks):
    def run(**options):
        options |= {"dtype": "bfloat16", "micro_batch_size": 3, "offload_optimizer": "cpu"}
        return engine_run(zoo.init_training(deep(), optimizer=sgd, **options), batches(1))[0]

    ranks(2).run(lambda: assert_same_history(run(pp_size=2), run()))


@pytest.mark.slow
def test_every_decoder(ranks):
    def run():
        for case in conformance.CASES:
            if conformance.type_of(case) in built_in_policies() and conformance.is_causal(conformance.build(case)):
                check_layout(lambda case=case: conformance.build(case).train(), batches(2, 2), pp_size=2, pp_cuts=[1])
        check_layout(partial(steady, "opt-350m"), batches(2, 2), pp_size=2)

    ranks(2).run(run)
