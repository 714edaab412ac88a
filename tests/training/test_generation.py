"""`engine.generate` runs the inference path on the current weights, and training does not notice."""

import copy
import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests import conformance, seq2seq
from tests.inference import test_nested
from tests.marks import slow
from tests.models import FAMILIES, VOCAB, assert_close, left_padded, prompt, tiny
from tests.policies import test_experts
from tests.test_examples import run_python
from tests.training.runs import assert_same_run, batches, engine_run, lora, plain_run, sgd, share, steady
from zoo.graph.replay import CpuReplay
from zoo.inference.step import Step
from zoo.inject import injection
from zoo.training import twin

GREEDY = {"max_new_tokens": 6, "do_sample": False}
WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}


def assert_generates_as(engine, plain, inputs=None, **options):
    inputs = inputs or left_padded(5, 3)
    expected = plain.eval().generate(**inputs, **WITH_LOGITS | options)
    found = engine.generate(**inputs, **WITH_LOGITS | options)
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))
    assert engine.generate(**inputs, **GREEDY | options).tolist() == expected.sequences.tolist()


def assert_replayed(engine):
    report = zoo.report(engine)
    assert (report.fallbacks, report.graph) == ({}, report.backend != "reference")


def assert_follows_training(make, **options):
    engine, plain = zoo.init_training(make(), lr=0.05, **options), make()
    for batch in batches(2):
        assert_generates_as(engine, plain)
        engine.train_step(share(batch, engine))
        plain.load_state_dict(engine.full_state_dict())
    assert_generates_as(engine, plain)
    assert_replayed(engine)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: (calls.append(1), original(*args, **kwargs))[1])
    return calls


@pytest.mark.parametrize("family", [name if name == "gpt2" else slow(name) for name in FAMILIES])
def test_it_follows_the_weights_and_has_no_dropout(family):
    assert_follows_training(lambda: tiny(family))


@pytest.mark.parametrize(
    ("stage", "offloads", "adapts"),
    [
        (3, False, True),
        slow(2, True, False),
        *(slow(stage, False, adapts) for stage, adapts in [(0, False), (1, False), (1, True), (2, True), (3, False)]),
        slow(3, True, False),
        slow(3, True, True),
    ],
)
def test_it_follows_the_weights_in_every_stage(ranks, stage, offloads, adapts):
    options = {"zero_stage": stage} | ({"offload_optimizer": "cpu"} if offloads else {})
    options |= {"offload_params": "cpu"} if offloads and stage == 3 else {}
    ranks(2).run(lambda: assert_follows_training(lambda: lora(steady()) if adapts else steady("gpt2"), **options))


@pytest.mark.parametrize(("stage", "adapts"), [(3, True), slow(3, False), slow(2, False), slow(1, True), slow(0, True)])
def test_training_is_the_same_bit_for_bit(ranks, stage, adapts):
    def train(generates):
        model = lora(tiny("gpt2"), lora_dropout=0.1, fan_in_fan_out=True) if adapts else tiny("gpt2")
        torch.manual_seed(5)
        engine = zoo.init_training(model, zero_stage=stage, dtype="bfloat16", gradient_accumulation_steps=2, lr=0.01)
        next(module for module in model.modules() if isinstance(module, torch.nn.Dropout)).eval()

        def interlude():
            if generates:
                with torch.inference_mode():
                    engine.generate(torch.tensor([[3, 4]]), max_new_tokens=(2, 5)[engine.dp_rank], do_sample=False)

        results = []
        for batch in batches(4):
            interlude()
            loss = engine(**share(batch, engine)).loss
            interlude()
            engine.backward(loss)
            interlude()
            results.append(engine.step())
        assert zoo.report(engine).fallbacks == {}
        return results, [module.training for module in model.modules()], engine.full_state_dict()

    for found, expected in ranks(2).run(lambda: (train(True), train(False))):
        assert found[:2] == expected[:2]
        torch.testing.assert_close(found[2], expected[2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "odd_one"), [slow(3, "hooked"), slow(3, "alone"), slow(2, "hooked"), slow(2, "alone")]
)
def test_ranks_need_not_take_the_same_path(ranks, stage, odd_one):
    ids = prompt(1, 4)

    def train():
        engine, tokens = zoo.init_training(steady(), zero_stage=stage, optimizer=sgd), None
        if engine.dp_rank == 0:
            tokens = engine.generate(ids, synced_gpus=True, **GREEDY)
        elif odd_one == "hooked":
            with engine.module.model.norm.register_forward_hook(lambda *call: None):
                tokens = engine.generate(ids, **GREEDY)
        return tokens, engine_run(engine, batches(2), fused=False)

    for tokens, run in ranks(2).run(train):
        assert tokens is None or tokens.tolist() == steady().generate(ids, **GREEDY).tolist()
        assert_same_run(run, plain_run(steady(), batches(2), sgd))


@pytest.mark.slow
def test_stage_3_gathers_one_block_at_a_time(ranks):
    def most_gathered():
        engine, counts = zoo.init_training(steady("gpt2"), zero_stage=3), []

        def merge_into(*arguments):
            counts.append(sum(type(block.ln_1.weight) is torch.nn.Parameter for block in engine.transformer.h))
            original(*arguments)

        original = twin.lora.merge_into
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(twin.lora, "merge_into", merge_into)
            engine.generate(prompt(1, 4), **GREEDY)
        return max(counts), {type(weight).__name__ for weight in engine.parameters()}

    assert ranks(2).run(most_gathered) == [(1, {"DTensor"})] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_half_precision_equals_inference_on_the_same_weights(dtype):
    engine, inputs = zoo.init_training(steady(), dtype=dtype), left_padded(5, 3)
    found, expected = (x.generate(**inputs, **WITH_LOGITS) for x in (engine, zoo.init_inference(tiny(), dtype=dtype)))
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert_replayed(engine)


def test_activations_in_float32_are_taken_as_under_autocast():
    engine, ids = zoo.init_training(seq2seq.tiny(), dtype="bfloat16", verify=False).eval(), prompt(1, 5)
    encoded, embeds = engine.get_encoder()(ids), engine.get_input_embeddings()(ids)
    resident = zoo.init_inference(seq2seq.tiny(), dtype="bfloat16", verify=False)
    rounded = type(encoded)(encoded.last_hidden_state.bfloat16())
    for name, wide, same in (("encoder_outputs", encoded, rounded), ("inputs_embeds", embeds, embeds.bfloat16())):
        found, expected = (x.generate(**{name: y}, **WITH_LOGITS) for x, y in ((engine, wide), (resident, same)))
        assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert_replayed(engine)


def test_an_engine_can_be_copied():
    engine = zoo.init_training(steady(), verify=False, lr=0.05)
    engine.generate(prompt(1, 4), **GREEDY)
    reference = copy.deepcopy(engine)
    engine.train_step(next(batches(1)))
    assert_generates_as(reference, steady())


def adapted(model, **options):
    options = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


ADAPTERS = {
    "dora": ("llama", {"use_dora": True}),
    "dora-conv1d": ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    "rslora-biases": ("llama-biases-tied", {"use_rslora": True, "lora_bias": True}),
    "tied-embedding": ("llama-biases-tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied-head": ("llama-biases-tied", {"target_modules": ["lm_head"]}),
    "saved-modules": ("llama-biases-tied", {"modules_to_save": ["lm_head", "embed_tokens"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", [name if name == "tied-embedding" else slow(name) for name in ADAPTERS])
def test_kinds_of_lora_switched_on_and_off(name):
    plain = adapted(steady(ADAPTERS[name][0]), **ADAPTERS[name][1])
    engine = zoo.init_training(copy.deepcopy(plain), verify=False)
    before = engine.full_state_dict()
    assert_generates_as(engine, plain)
    with engine.disable_adapter(), plain.disable_adapter():
        assert_generates_as(engine, plain)
    assert_generates_as(engine, plain)
    assert_replayed(engine)
    torch.testing.assert_close(engine.full_state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_several_adapters_and_a_merged_one():
    plain = adapted(steady())
    plain.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    engine = zoo.init_training(copy.deepcopy(plain))
    for change in (lambda x: x.set_adapter(["default", "other"]), lambda x: x.merge_adapter()):
        change(engine.module.base_model), change(plain.base_model)
        assert_generates_as(engine, plain)
    assert_replayed(engine)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(["llama", "opt-350m", "bloom"]), st.integers(1, 9), st.lists(st.integers(1, 12), max_size=3))
def test_any_rank_and_batch(variant, rank, lengths):
    plain = adapted(steady(variant), r=rank)
    engine = zoo.init_training(copy.deepcopy(plain))
    assert_generates_as(engine, plain, left_padded(4, *lengths))
    assert_replayed(engine)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_addresses", [True, False])
@pytest.mark.parametrize("kind", ["t5", "t5-lora", "mixtral", "mixtral-lora", "llava"])
def test_other_kinds_of_model(kind, keeps_addresses, monkeypatch):
    monkeypatch.setattr(twin, "HAS_HUGE_PAGES", keeps_addresses and twin.HAS_HUGE_PAGES)
    experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    plain, inputs = {
        "t5": lambda: (seq2seq.tiny(), {"input_ids": prompt(2, 7)}),
        "t5-lora": lambda: (adapted(seq2seq.tiny("t5"), task_type="SEQ_2_SEQ_LM"), {"input_ids": prompt(2, 7)}),
        "mixtral": lambda: (test_experts.build("mixtral"), None),
        "mixtral-lora": lambda: (adapted(test_experts.build("mixtral"), **experts), None),
        "llava": lambda: (test_nested.tiny().requires_grad_(), test_nested.with_images()),
    }[kind]()
    engine = zoo.init_training(copy.deepcopy(plain))
    assert_generates_as(engine, plain, inputs)
    for model in (engine, plain):
        for weight in model.parameters():
            weight.data *= 1.1
    assert_generates_as(engine, plain, inputs)
    assert_replayed(engine)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma2", "gpt_neo", "gptj", "phi3", "falcon", "qwen3"])
def test_other_architectures(case):
    plain = conformance.build(case).requires_grad_()
    engine = zoo.init_training(copy.deepcopy(plain))
    assert_generates_as(engine, plain)
    assert_replayed(engine)


def test_settings_edits_and_checkpoints_are_followed(tmp_path):
    engine, plain = zoo.init_training(steady(), lr=0.05), steady()
    engine.enable_input_require_grads()  # a hook, which gradient checkpointing sets too
    engine.save_checkpoint(tmp_path)
    engine.train_step(next(batches(1)))
    engine.generate(prompt(1, 3), **GREEDY)
    engine.load_checkpoint(tmp_path)
    assert_generates_as(engine, plain)
    for model in (engine.module, plain):
        model.lm_head.weight.data[7] *= 3  # no version counter shows this
        model.model.norm.variance_epsilon = 5.0
        model.generation_config = hf.GenerationConfig(repetition_penalty=5.0, pad_token_id=0)
    assert_generates_as(engine, plain)
    for model in (engine.module, plain):
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert_generates_as(engine, plain, num_beams=2)
    assert_replayed(engine)


@pytest.mark.slow
def test_hidden_states_after_the_trained_model_gave_some():
    engine, ids = zoo.init_training(steady()), prompt(1, 4)
    engine(ids, output_hidden_states=True, use_cache=True)
    options = WITH_LOGITS | {"output_hidden_states": True, "output_attentions": True}
    found, expected = (model.generate(ids, **options).hidden_states for model in (engine, steady()))
    assert_close(torch.stack(found[-1]), torch.stack(expected[-1]))
    assert zoo.report(engine).fallbacks["attention weights were asked for"] == GREEDY["max_new_tokens"]


@pytest.mark.skipif(not twin.HAS_HUGE_PAGES, reason="only Linux keeps the addresses")
@pytest.mark.parametrize("is_plentiful", [True, slow(False)])
def test_recordings_stay_and_memory_goes(monkeypatch, is_plentiful):
    model = tiny(vocab_size=1 << 17)
    engine, size = zoo.init_training(model, verify=False), sum(weight.nbytes for weight in model.parameters())
    steps, probes = counting(monkeypatch, Step, "__init__"), counting(monkeypatch, injection, "probe")
    monkeypatch.setattr(twin, "fits", lambda wanted, device: is_plentiful or wanted <= size)
    during = []

    def held():
        """Less the pages that the system may take at any time, if zoo is to leave it that choice."""
        fields = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/self/smaps_rollup").read_text()))
        return 1024 * (int(fields["Rss"]) - is_plentiful * int(fields["LazyFree"]))

    streamer = SimpleNamespace(put=lambda tokens: during.append(held()), end=lambda: None)
    for _ in range(3):
        engine.generate(prompt(1, 4), streamer=streamer, max_new_tokens=2)
    assert during[-1] - held() > 0.9 * size
    assert (len(steps), len(probes)) == (1, 1)


def test_memory_that_moves_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(twin, "HAS_HUGE_PAGES", False)
    probes, replays = counting(monkeypatch, injection, "probe"), counting(monkeypatch, CpuReplay, "__call__")
    engine, plain = zoo.init_training(steady("gpt2"), lr=0.05), steady("gpt2")
    for batch in batches(2):
        engine.train_step(batch)
        plain.load_state_dict(engine.full_state_dict())
        assert_generates_as(engine, plain)
        assert not any(weight.untyped_storage().nbytes() for weight in engine._generation._twin.model.parameters())
    assert len(probes) == 1 and (replays or zoo.report(engine).backend == "reference")
    assert_replayed(engine)


class OwnGenerate(hf.LlamaForCausalLM):
    def generate(self, ids, max_new_tokens, do_sample):
        return super().generate(ids, max_new_tokens=max_new_tokens, do_sample=do_sample)


class OwnSteps(hf.LlamaForCausalLM):
    steps = 0

    def _update_model_kwargs_for_generation(self, *args, **kwargs):
        self.steps += 1
        return super()._update_model_kwargs_for_generation(*args, **kwargs)


def test_a_method_of_the_loop_runs_on_the_trained_model():
    engine = zoo.init_training(tiny(auto=OwnSteps), verify=False)
    engine.generate(prompt(1, 4), min_new_tokens=3, max_new_tokens=3)
    assert engine.module.steps == 3


def test_a_generate_that_was_replaced_on_the_adapters_wrapper_is_called():
    engine, ids = zoo.init_training(adapted(steady()), verify=False), prompt(1, 4)
    own = engine.module.generate
    expected = own(ids, **GREEDY)[:, 4:]
    engine.module.generate = lambda ids: own(ids, **GREEDY)[:, 4:]
    assert engine.generate(ids).tolist() == expected.tolist()
    assert zoo.report(engine).fallbacks["generate is not fused: the generate of the model was replaced"] == 1


def hooked():
    model = steady()
    model.lm_head.register_forward_hook(lambda module, args, output: output.flip(-1))
    return model


def patched():
    model = steady()
    model.model.norm.forward = lambda x: -x
    return model


def ia3():
    config = peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)
    return peft.get_peft_model(steady(), config)


def unknown():
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 1}
    return hf.PersimmonForCausalLM(hf.PersimmonConfig(vocab_size=VOCAB, pad_token_id=0, **sizes))


@pytest.mark.filterwarnings("ignore::zoo.errors.ZooWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (hooked, "a hook is set on lm_head"),
        slow(patched, "the forward of model.norm was replaced"),
        slow(ia3, "IA3Config"),
        slow(unknown, "no policy knows"),
        slow(lambda: tiny(auto=OwnGenerate), "its own generate"),
        (lambda: tiny(hidden_act="tanh"), "no fused form of that activation"),
    ],
)
def test_what_has_no_fused_path_runs_its_own_code_and_is_counted(make, reason):
    plain, ids = make().eval(), prompt(1, 4)
    engine = zoo.init_training(copy.deepcopy(plain), verify=False)
    for _ in range(2):
        assert engine.generate(ids, **GREEDY).tolist() == plain.generate(ids, **GREEDY).tolist()
    counts = [n for why, n in zoo.report(engine).fallbacks.items() if re.match(f"generate is not fused.*{reason}", why)]
    assert counts == [2]


def test_a_refusal_lasts_no_longer_than_its_cause():
    engine = zoo.init_training(steady(), verify=False)
    attention = engine.module.model.layers[0].self_attn
    attention.is_causal = False  # a setting, so the modules and shapes stay as they are
    engine.generate(prompt(1, 4), **GREEDY)
    before = zoo.report(engine)
    assert any(why.startswith("generate is not fused") for why in before.fallbacks)
    attention.is_causal = True
    assert_generates_as(engine, steady())
    assert zoo.report(engine).fallbacks == before.fallbacks


def test_without_room_for_the_copy_it_still_generates(monkeypatch):
    monkeypatch.setattr(twin, "fits", lambda size, device: False)
    engine = zoo.init_training(steady())
    assert_generates_as(engine, steady())
    assert zoo.report(engine).fallbacks["generate is not fused: there is no memory for a copy of the weights"] == 2


@pytest.mark.slow
def test_a_call_within_a_call_and_a_call_that_fails():
    engine, ids, inner = zoo.init_training(steady()), prompt(1, 4), []

    def processor(tokens, scores):
        inner.append(engine.generate(ids, **GREEDY).tolist())
        return scores

    with pytest.raises(IndexError, match="vocabulary"):
        engine.generate(torch.tensor([[VOCAB]]), **GREEDY)
    assert_generates_as(engine, steady())
    assert_replayed(engine)
    expected = steady().generate(ids, **GREEDY).tolist()
    assert engine.generate(ids, logits_processor=[processor], **GREEDY).tolist() == expected == inner[-1]


@pytest.mark.slow
def test_the_benchmark_reports_its_targets(tmp_path):
    steady().save_pretrained(tmp_path)
    output = run_python("benchmarks/generation.py", tmp_path, "--rounds", "1", "--tokens", "4")
    assert output.count("target >=") == 3
