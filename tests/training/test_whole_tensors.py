"""Loading, export, checkpoints and access by name under each layout, against one plain process."""

import json
import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.testing import assert_close

import zoo
from tests.models import tiny
from tests.policies.test_experts import build
from tests.training.layouts import history_of
from tests.training.runs import assert_same_history, assert_trains_fused, batches, lora, plain_run, sgd, share, steady
from tests.training.test_access import EXACT, noise
from tests.training.test_resume import scrambled
from zoo.checkpoint import whole_parameter
from zoo.checkpoint.stored import Stored
from zoo.convert.conversion import convert
from zoo.errors import CheckpointError, InputError, UnsupportedError

SAMPLE = Path(__file__).parent / "samples" / "version2"
CLOSE = {"rtol": 0, "atol": 1e-4}
MODELS = {
    "gpt2": partial(steady, "gpt2", n_positions=16, n_layer=2),  # fused QKV, and tied
    "llama": partial(steady, num_attention_heads=3, num_key_value_heads=1),  # uneven heads, and a copied KV head
    "mixtral": lambda: build("mixtral").train(),  # 5 experts
}
EACH_KIND = re.compile(r"wte|embed_tokens|ln_f.bias|1\.(.*c_attn|attn.c_proj.bias|.*k_proj|.*experts|input_layernorm)")
TP, SP, PP, EP = ({f"{name}_size": 2} for name in ("tp", "sp", "pp", "ep"))
Z0, Z1, Z2, Z3 = ({"zero_stage": stage} for stage in range(4))
ON_TWO = {"gpt2": [TP, PP, SP | Z3, TP], "llama": [PP, TP, Z2], "mixtral": [EP | Z0, TP, PP, EP | Z3]}
ON_FOUR = {
    "gpt2": [TP | Z3, PP | Z1, TP | PP, TP | SP | Z2],
    "llama": [TP | Z3, PP | SP | Z3, TP | Z0, TP | PP, TP | Z1],
    "mixtral": [EP | Z3, EP | TP | Z2, EP | PP | Z0, EP | Z0, {"ep_size": 4} | Z1, EP | SP | Z2],
}


def adam(parameters):
    """Its large eps keeps rounding from becoming whole steps."""
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3)


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def scheduled(make_optimizer, parameters):
    scheduler = decaying(optimizer := make_optimizer(parameters))
    optimizer.register_step_post_hook(lambda *call: setattr(optimizer, "_opt_called", True) or scheduler.step())
    return optimizer


def stored_in(folder):
    return dict(hf.AutoModelForCausalLM.from_pretrained(folder).state_dict())


def resume_in_turn(ranks, folder, name, layouts, optimizer):
    """One step plain, one in each layout, and one plain again. Each starts from the checkpoint of the last."""
    make_model, data = MODELS[name], list(batches(len(layouts) + 2, rows=4))

    def link(step, options):
        model = scrambled(make_model()) if step else make_model()
        engine = zoo.init_training(model, optimizer=optimizer, lr_scheduler=decaying, **options)
        if step:
            assert (engine.load_checkpoint(folder), engine.global_step) == (step - 1, step)
        (result,) = history_of(engine, [data[step]])
        assert_trains_fused(engine)
        engine.save_checkpoint(folder, state=step, asynchronous=step % 2 == 1)
        engine.save_pretrained(folder / f"export{step}", max_shard_size="30KB")
        engine.wait_for_checkpoint()
        return result, engine.full_state_dict()

    first = link(0, {})
    by_rank = ranks.run(lambda: [link(step, options) for step, options in enumerate(layouts, 1)])
    links = [first, *by_rank[0], link(len(data) - 1, {})]
    assert_close(by_rank[1:], by_rank[:1] * len(by_rank[1:]), **EXACT)
    for step, (_, weights) in enumerate(links):
        history, expected = plain_run(make_model(), data[: step + 1], partial(scheduled, optimizer))
        assert_close(weights, dict(expected), **CLOSE)
        assert_close(stored_in(folder / f"export{step}"), weights, **EXACT)
        convert(str(folder / f"global_step{step + 1}"), str(folder / f"converted{step}"))
        assert_close(stored_in(folder / f"converted{step}"), weights, **EXACT)
        if name == "gpt2":
            assert weights["lm_head.weight"] is weights["transformer.wte.weight"]
            assert "lm_head" not in (folder / f"export{step}" / "model.safetensors.index.json").read_text()
    assert_same_history([result for result, _ in links], history)


@pytest.mark.parametrize(("name", "optimizer"), [("gpt2", adam), ("llama", sgd), ("mixtral", adam)])
def test_a_run_resumes_from_layout_to_layout(ranks, tmp_path, name, optimizer):
    resume_in_turn(ranks(2), tmp_path, name, ON_TWO[name], optimizer)


def load_by_name(folder, name, layouts):
    expected = dict(MODELS[name]().state_dict())
    for options in layouts:
        with pytest.MonkeyPatch.context() as patch:
            counts, rows = [], Stored.rows
            patch.setattr(Stored, "rows", lambda *call, c=counts, r=rows: c.append((x := r(*call)).numel()) or x)
            engine = zoo.init_training(folder, verify=False, **options)
        assert sum(counts) < 0.8 * sum(weight.numel() for weight in MODELS[name]().parameters()), options
        assert any(weight.is_meta for weight in engine.module.parameters()) == ("pp_size" in options)
        assert_close(engine.full_state_dict(), expected, **EXACT)
        assert_close({key: whole_parameter(engine.module, key, torch.float32) for key in expected}, expected, **EXACT)


def edit_a_run(name, options):
    """Reads and sets weights, gradients and moments, and does the same to a plain model."""
    plain, close = MODELS[name](), {"rtol": 1e-4, "atol": 2e-5}
    engine = zoo.init_training(MODELS[name](), optimizer=adam, gradient_clipping=0, **options)
    optimizer, weights = adam(plain.parameters()), dict(plain.named_parameters())
    weights = {key: weight for key, weight in weights.items() if EACH_KIND.search(key)}
    for step, batch in enumerate(batches(2, rows=4)):
        for key, weight in weights.items():
            assert engine.full_grad(key) is None
            engine.set_full_parameter(key, weight.data.add_(noise(weight, step)))
        if "pp_size" in options:  # which takes only whole steps
            engine.train_step(share(batch, engine)), plain(**batch).loss.backward()
        else:
            engine.backward(engine(**share(batch, engine)).loss)
            for part in zip(*(value.tensor_split(engine.dp_size) for value in batch.values()), strict=True):
                (plain(**dict(zip(batch, part, strict=True))).loss / engine.dp_size).backward()
            for key, weight in weights.items():
                assert_close(engine.full_grad(key), weight.grad, **close)
                engine.set_full_grad(key, weight.grad.copy_(noise(weight, 5)))
                assert_close(engine.full_grad(key), weight.grad, **close)
            engine.step()
        optimizer.step(), optimizer.zero_grad()
        for key, weight in weights.items():
            assert_close(engine.full_parameter(key), weight.data, **close)
            # The moments fit each other. Over a far smaller second one, a step magnifies any rounding.
            state = {"exp_avg": noise(weight, 6), "exp_avg_sq": noise(weight, 6) ** 2, "step": torch.tensor(7.0)}
            for kind, value in state.items():
                assert_close(engine.full_optimizer_state(key, kind), optimizer.state[weight][kind], **close)
                engine.set_full_optimizer_state(key, kind, optimizer.state[weight][kind].copy_(value))
    with pytest.raises(InputError, match="keeps no tensor 'momentum'"):  # also on the ranks that do not hold it
        engine.full_optimizer_state(key, "momentum")
    assert_close(engine.full_state_dict(), dict(plain.state_dict()), **CLOSE)
    assert_trains_fused(engine)


@pytest.mark.parametrize(("name", "options"), [("gpt2", PP), ("llama", TP), ("mixtral", EP | Z0)], ids=str)
def test_gradients_and_state_by_name(ranks, name, options):
    ranks(2).run(edit_a_run, name, options)


@pytest.mark.parametrize(("name", "layouts"), [("gpt2", [TP, PP]), ("mixtral", [EP | Z0, TP])], ids=["gpt2", "mixtral"])
def test_a_rank_reads_only_its_pieces(ranks, tmp_path, name, layouts):
    MODELS[name]().save_pretrained(tmp_path)
    ranks(2).run(load_by_name, tmp_path, name, layouts)


@pytest.mark.slow
@pytest.mark.parametrize("options", [TP, PP], ids=str)
def test_an_adapter_resumes_and_is_exported_whole(ranks, tmp_path, options):
    import peft

    data = list(batches(2))

    def train():
        engine = zoo.init_training(lora(steady()), optimizer=sgd, **options)
        history_of(engine, data[:1]), engine.save_checkpoint(tmp_path)
        engine = zoo.init_training(scrambled(lora(steady())), optimizer=sgd, **options)
        engine.load_checkpoint(tmp_path), history_of(engine, data[1:])
        engine.save_pretrained(tmp_path / "adapter")

    ranks(2).run(train)
    found = peft.PeftModel.from_pretrained(steady(), tmp_path / "adapter").state_dict()
    assert_close(found, plain_run(lora(steady()), data, sgd)[1], **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("options", [TP, PP, SP | Z3], ids=str)
def test_dropout_and_the_loss_scale_go_on_exactly(ranks, tmp_path, options):
    data, config = list(batches(3)), {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 1}}

    def train():
        first, second = (
            zoo.init_training(tiny("gpt2", n_positions=16), config, optimizer=sgd, **options) for _ in "ab"
        )
        torch.manual_seed(dist.get_rank())
        history_of(first, data[:2]), first.save_checkpoint(tmp_path)
        scale, expected = first.loss_scale, history_of(first, data[2:])
        second.load_checkpoint(tmp_path)
        assert second.loss_scale == scale > 2**8
        assert history_of(second, data[2:]) == expected
        assert_close(second.full_state_dict(), first.full_state_dict(), **EXACT)

    ranks(2).run(train)


def save_streams(folder, options):
    engine = zoo.init_training(MODELS["gpt2"](), verify=False, **options)
    torch.manual_seed(dist.get_rank()), random.seed(5 + dist.get_rank() % 2 * ("tp_size" in options))
    engine.save_checkpoint(folder, state=dist.get_rank())
    return dist.get_rank(), torch.rand(1).item(), random.random()


def load_streams(folder, options):
    engine = zoo.init_training(MODELS["gpt2"](), verify=False, **options)
    torch.manual_seed(9 + dist.get_rank()), random.seed(9)
    return engine.load_checkpoint(folder), torch.rand(1).item(), random.random()


def test_ranks_of_one_dp_rank_follow_one_saved_rank(ranks, tmp_path):
    def there_and_back():
        saved = save_streams(tmp_path, {})
        joined = load_streams(tmp_path, TP)
        own = save_streams(tmp_path, TP)
        assert load_streams(tmp_path, TP) == own
        return saved, joined, load_streams(tmp_path, {})

    saved, joined, parted = zip(*ranks(2).run(there_and_back), strict=True)
    assert joined == (saved[0], saved[0])
    assert parted[0] == saved[0]
    assert [len(set(stream)) for stream in zip(*parted, strict=True)] == [1, 2, 1]


def test_state_that_is_unlike_a_cut_parameter_is_refused(ranks, tmp_path):
    class Rowwise(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["rows"] = torch.ones(len(parameter), 1)

    def stepped(**options):
        engine = zoo.init_training(steady(), optimizer=Rowwise, verify=False, **options)
        history_of(engine, batches(1))
        return engine

    def refuse():
        before = (engine := stepped(**TP)).full_state_dict()
        for error, call, arguments in [
            (InputError, engine.save_checkpoint, [tmp_path / "new"]),
            (CheckpointError, engine.load_checkpoint, [tmp_path]),
            (UnsupportedError, engine.full_optimizer_state, ["lm_head.weight", "rows"]),
        ]:
            with pytest.raises(error, match="not shaped like its parameter"):
                call(*arguments)
        assert_close(engine.full_state_dict(), before, **EXACT)

    stepped().save_checkpoint(tmp_path)
    ranks(2).run(refuse)
    assert not (tmp_path / "new").exists()


def sample_engine(**options):
    """The sample holds this at tp_size=2: weights that count up from 0, and their negatives as momentum.

    It must never be written again.
    """
    model = steady("gpt2", n_embd=4, n_head=2, n_layer=1, n_positions=2, vocab_size=5)
    return zoo.init_training(model, optimizer=sgd, verify=False, **options)


def test_the_version_2_sample_loads():
    index = json.loads((SAMPLE / "zoo-1-index.json").read_text())
    assert (index["dp_ranks"], len(index["tensors"]["model/transformer.h.0.attn.c_attn.bias"]["pieces"])) == ([0, 0], 6)
    engine = sample_engine()
    assert (engine.load_checkpoint(SAMPLE), engine.global_step) == ({"rank": 0}, 1)
    for name, weight in engine.module.named_parameters():
        assert weight.flatten().tolist() == list(range(weight.numel()))
        assert torch.equal(engine.full_optimizer_state(name, "momentum_buffer"), -weight)


# ---- On four ranks. These stay together, as the fixture would start the ranks again ----


@pytest.mark.slow
@pytest.mark.parametrize(("name", "optimizer"), [("gpt2", sgd), ("llama", adam), ("mixtral", adam)])
def test_a_run_resumes_between_layouts_with_zero_on_top(ranks, tmp_path, name, optimizer):
    resume_in_turn(ranks(4), tmp_path, name, ON_FOUR[name], optimizer)


@pytest.mark.slow
def test_each_dp_rank_keeps_its_streams_when_the_ranks_are_rearranged(ranks, tmp_path):
    def rearrange():
        return save_streams(tmp_path, TP), load_streams(tmp_path, PP), load_streams(tmp_path, {})

    saved, staged, parted = zip(*ranks(4).run(rearrange), strict=True)
    assert staged == (saved[0], saved[2], saved[0], saved[2])
    assert [len(set(stream)) for stream in zip(*parted, strict=True)] == [1, 4, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layouts"),
    [("gpt2", [TP | PP, PP | Z2, TP | SP | Z0]), ("llama", [TP | Z3]), ("mixtral", [EP | Z0, EP | Z3, EP | TP | Z1])],
    ids=list(MODELS),
)
def test_loading_and_access_by_name_with_zero_on_top(ranks, tmp_path, name, layouts):
    MODELS[name]().save_pretrained(tmp_path)
    ranks(4).run(load_by_name, tmp_path, name, layouts)
    ranks(4).run(lambda: [edit_a_run(name, options) for options in layouts])
