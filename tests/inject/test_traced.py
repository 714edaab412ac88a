"""The norms and gated MLPs of models that no policy serves."""

import copy
import gc
import pickle
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import prune

import zoo
from tests.models import HALVES, TOKENS, assert_close, assert_fell_back, assert_same_tokens, left_padded, prompt, widen
from zoo.errors import UnsupportedError, ZooWarning
from zoo.inject.traced import forms

WIDTH = 24
SIZES = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
LIMIT = None
CALLS = []


def unknown(model_type="cohere", **options):
    config = hf.AutoConfig.for_model(model_type, **TOKENS | SIZES | {"num_hidden_layers": 2} | options)
    return widen(hf.AutoModelForCausalLM.from_config(config)).requires_grad_(False)


def fuse(plain, **options):
    with pytest.warns(ZooWarning, match="no policy knows|holds no transformers model") as caught:
        model = zoo.init_inference(copy.deepcopy(plain), **options)
    assert len(caught) == 1
    return model


def kinds(model):
    return sorted(zoo.report(model).fused.values())


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH)), 1e-3

    def normed(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.normed(x) * self.weight


class MLP(nn.Module):
    def __init__(self, act="silu"):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.act, self.drop, self.limit = hf.activations.ACT2FN[act], nn.Dropout(0.5), None

    def forward(self, x, scale=None):
        gate = self.gate(x) if self.limit is None else self.gate(x).clamp(max=self.limit)
        out = self.down(self.drop(self.act(gate) * self.up(x)))
        return out if scale is None else out * scale


class Packed(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.both, self.down, self.which = nn.Linear(WIDTH, 80), nn.Linear(40, WIDTH), gate

    def forward(self, x):
        halves = self.both(x).chunk(2, dim=-1)
        return self.down(F.gelu(halves[self.which]) * halves[1 - self.which])


def variant(base, forward):
    return type(f"Other{base.__name__}", (base,), {"forward": forward})()


def layer_norm(self, x):
    deviation = torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + self.eps)
    return self.weight * (x - x.mean(-1, keepdim=True)) / deviation + self.bias


def counting(self, x):
    self.calls = 1
    return self.normed(x)


def forgiving(self, x):
    try:
        x = x.clamp(max=1e4)
    except Exception:
        x = x.float()
    return self.normed(x)


def matching():
    activations = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2")
    plus_one = variant(Norm, lambda self, x: (self.normed(x.float()) * (1.0 + self.weight.float())).type_as(x))
    norms = [Norm(), plus_one, variant(Norm, layer_norm), variant(Norm, lambda self, x: self.normed(x))]
    return widen(nn.ModuleList([*norms, *map(MLP, activations), Packed(0), Packed(1)]))


def test_each_form_matches_its_original(target):
    plain = matching().requires_grad_(False)
    model = fuse(plain)
    for x in (torch.randn(2, 5, WIDTH), torch.randn(WIDTH), torch.randn(2, 3, 5, WIDTH).transpose(1, 2)):
        for index, (ours, theirs) in enumerate(zip(model, plain, strict=True)):
            assert_close(ours(x), theirs(x))
            assert index > 3 or ours(x).stride() == theirs(x).stride()
    report = zoo.report(model)
    assert (len(report.fused), report.fallbacks, report.backend) == (len(plain), {}, target)


NEAR_MISSES = {
    "clamp": (Norm, lambda self, x: self.normed(x.clamp(-1e4, 1e4))),
    "'clamp'": (Norm, forgiving),
    "abs": (Norm, lambda self, x: self.normed(x) if x.abs().max() < 1e4 else x),
    "shape": (Norm, lambda self, x: self.normed(x) if x.shape[1] < 4096 else x),
    "is_grad_enabled": (Norm, lambda self, x: x if torch.is_grad_enabled() else self.normed(x)),
    "CALLS": (Norm, lambda self, x: (CALLS.append(1), self.normed(x))[1]),
    "side effects": (Norm, counting),
    "half": (Norm, lambda self, x: self.normed(x).half().float()),
    "mul": (Norm, lambda self, x: self.normed(x).mul_(self.weight)),
    "mean": (Norm, lambda self, x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + self.eps)),
    "one input": (Norm, lambda self, x, gate: self.normed(x) * gate),
    "not that of a norm": (Norm, lambda self, x: self.normed(x) * self.weight * 1.000001),
    "or a gated MLP": (MLP, lambda self, x: self.down(self.act(self.gate(x)) * (self.up(x) + 1e-9))),
}


def test_what_differs_at_all_is_left_and_reported():
    plain = nn.ModuleDict({str(index): variant(*case) for index, case in enumerate(NEAR_MISSES.values())})
    report = zoo.report(fuse(plain))
    assert (report.fused, CALLS) == ({}, [])
    for index, reason in enumerate(NEAR_MISSES):
        assert reason in report.skipped[str(index)]


def test_the_probe_catches_a_wrong_kernel(monkeypatch):
    infer = forms.TracedNorm.infer
    monkeypatch.setattr(forms.TracedNorm, "infer", lambda *args: infer(*args) * 1.001)
    report = zoo.report(fuse(nn.ModuleList([Norm()])))
    assert not report.fused and "probe" in report.skipped["0"]


@pytest.mark.parametrize(
    ("model_type", "options", "norms", "mlps"),
    [
        ("cohere", {}, 3, 2),
        ("stablelm", {}, 0, 2),  # torch's LayerNorm gains nothing
        ("glm", {"head_dim": 16}, 5, 2),
        ("gpt_oss", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}, 5, 0),
    ],
)
def test_a_model_with_no_policy(model_type, options, norms, mlps):
    plain, inputs = unknown(model_type, **options), left_padded(7, 4)
    model = fuse(plain)
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_same_tokens(plain, model, **inputs, max_new_tokens=4)
    report = zoo.report(model)
    assert kinds(model) == ["TracedGatedMLP"] * mlps + ["TracedNorm"] * norms and not report.fallbacks
    assert f"no policy knows the model type {model_type!r}" in report.skipped[""]
    assert any(".mlp" in path for path in report.skipped) == (not mlps)


def test_strict_raises_and_changes_nothing():
    model = unknown()
    classes = list(map(type, model.modules()))
    with pytest.raises(
        UnsupportedError, match="no policy knows the model type 'cohere', so only 2 gated MLPs and 3 norms"
    ):
        zoo.init_inference(model, strict=True)
    assert list(map(type, model.modules())) == classes


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision(dtype):
    exact, ids = unknown(), prompt(2, 9)
    plain, model = copy.deepcopy(exact), fuse(exact, dtype=dtype)
    for parameter in plain.parameters():
        parameter.data = parameter.data.to(dtype)
    ours, theirs = ((each(ids).logits - exact(ids).logits).abs().mean() for each in (model, plain))
    assert ours <= 1.5 * theirs and model(ids).logits.dtype == dtype
    assert len(kinds(model)) == 5 and not zoo.report(model).fallbacks


CHANGES = {
    "eps": (lambda pair: setattr(pair[0], "eps", 0.5), None),
    "edit": (lambda pair: pair[1].up.weight.mul_(2), None),
    "new weight": (lambda pair: setattr(pair[0], "weight", nn.Parameter(pair[0].weight * 2, False)), None),
    "no bias": (lambda pair: setattr(pair[1].up, "bias", None), None),
    "activation": (lambda pair: setattr(pair[1], "act", nn.ReLU()), None),
    "own hook": (lambda pair: pair[1].register_forward_hook(lambda *call: call[-1] * 2), None),
    "limit": (lambda pair: setattr(pair[1], "limit", 0.1), "clamp"),
    "hook": (lambda pair: pair[1].up.register_forward_hook(lambda *call: call[-1] * 2), "hook"),
    "method": (lambda pair: setattr(pair[0], "normed", torch.tanh), "not that of"),
    "forward": (lambda pair: setattr(pair[1].act, "forward", torch.tanh), "replaced"),
    "dropout": (lambda pair: pair.train(), "dropout"),
    "float64": (lambda pair: pair.double(), "float32"),
    "gradients": (lambda pair: pair.requires_grad_(True), "gradients"),
    "strides": (lambda pair: setattr(pair[1].up.weight, "data", pair[1].up.weight.t().contiguous().t()), "dense"),
    "pruning": (lambda pair: prune.l1_unstructured(pair[0], "weight", 0.5), "parameters"),
    "parametrization": (lambda pair: nn.utils.parametrize.register_parametrization(pair[0], "weight", nn.Tanh()), ""),
}


def run(pair):
    torch.manual_seed(0)
    return pair[1](pair[0](torch.randn(3, WIDTH).to(pair[1].down.weight.dtype)))


@pytest.fixture
def pairs():
    plain = widen(nn.ModuleList([Norm(), MLP()])).requires_grad_(False)
    model = fuse(plain)
    assert_close(run(model), run(plain))
    return plain, model


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_takes_effect(pairs, name):
    (plain, model), (change, reason) = pairs, CHANGES[name]
    change(plain), change(model)
    assert_close(run(model), run(plain))
    if reason is None:
        assert len(kinds(model)) == 2 and not zoo.report(model).fallbacks
    else:
        assert_fell_back(model, reason)


def test_threads_and_inference_mode_share_a_module(pairs):
    plain, model = pairs
    inputs = torch.randn(200, 1, WIDTH)
    with torch.inference_mode():
        model[1](inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(model[1], inputs))), plain[1](inputs))
    assert not zoo.report(model).fallbacks


def test_patched_classes_globals_and_configs_take_effect(pairs, monkeypatch):
    plain, model = pairs
    with monkeypatch.context() as patch:
        patch.setattr(Norm, "normed", lambda self, x: x)
        patch.setattr(F, "silu", torch.tanh)
        assert_close(run(model), run(plain))
        assert not kinds(model)
    assert len(kinds(model)) == 2

    def forward(self, x):
        return self.normed(x if LIMIT is None and self.config.limit is None else x.clamp(max=0.0))

    norm = variant(Norm, forward)
    norm.config = hf.PreTrainedConfig(limit=None)
    model = fuse(nn.ModuleList([norm]))
    for names, name in ((globals(), "LIMIT"), (vars(model[0].config), "limit")):
        assert kinds(model)
        with monkeypatch.context() as patch:
            patch.setitem(names, name, 1)
            assert not model[0](torch.ones(WIDTH)).any()


def test_arguments_autocast_and_bad_input_reach_the_original(pairs):
    plain, model = pairs
    x = torch.randn(2, WIDTH)
    assert_close(model[1](x, 3.0), plain[1](x, 3.0))
    with torch.autocast("cpu"):
        assert torch.equal(model[1](x), plain[1](x))
    assert model[0](x[:0]).shape == (0, WIDTH)
    with pytest.raises(RuntimeError, match="shapes"):
        model[1](x[:, 1:])
    assert sum(zoo.report(model).fallbacks.values()) == 3  # an empty call is no slow one


def test_an_adapter_takes_effect_and_fusion_resumes_once_it_is_merged():
    import peft

    model, ids = fuse(unknown()), prompt(2, 5)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()
    with torch.no_grad():
        expected = adapted(ids).logits
    assert_fell_back(model, "adapter")
    assert_close(adapted.merge_and_unload()(ids).logits, expected)
    assert len(kinds(model)) == 5


def test_copies_saving_and_reverting(tmp_path):
    plain, ids = unknown(), prompt(2, 5)
    model, expected = fuse(plain), plain(ids).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(ids).logits, expected)
        other.model.norm.weight.zero_()
        assert not other(ids).logits.any() and len(kinds(other)) == 5 and not zoo.report(other).fallbacks
    model.save_pretrained(tmp_path)
    assert torch.equal(hf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    zoo.revert(model)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert not [name for module in model.modules() for name in vars(module) if name.startswith("_zoo")]


def test_the_weights_go_with_the_model():
    model = fuse(nn.ModuleList([Norm(), MLP()]))
    gc.disable()
    try:
        run(model)
        weights = list(map(weakref.ref, model.parameters()))
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_gradients_of_each_form(target):
    plain = matching()
    for module in plain.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model = zoo.init_training(copy.deepcopy(plain)).module
    x, seed = torch.randn(2, 5, WIDTH, requires_grad=True), torch.randn(2, 5, WIDTH)
    for pair in zip(model, plain, strict=True):
        grads = (torch.autograd.grad(each(x), [x, *each.parameters()], seed, materialize_grads=True) for each in pair)
        for ours, theirs in zip(*grads, strict=True):
            assert_close(ours, theirs)
    assert len(kinds(model)) == len(plain) and not zoo.report(model).fallbacks


def train(model, batch, steps=2, **options):
    engine = zoo.init_training(model, optimizer=lambda x: torch.optim.SGD(x, 0.1), gradient_clipping=0.0, **options)
    losses = [engine.train_step(batch).loss for _ in range(steps)]
    return losses, zoo.report(engine)


def plain_losses(model, batch, steps=2):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.1), []
    for _ in range(steps):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_training_whole_and_sharded(ranks):
    plain, ids = unknown().requires_grad_(True), prompt(2, 9)
    batch = {"input_ids": ids, "labels": ids}
    sharded = ranks(2).run(lambda: train(plain, batch, zero_stage=3, activation_checkpointing="full"))
    half = train(copy.deepcopy(plain), batch, dtype=torch.bfloat16, activation_checkpointing="selective")
    expected = plain_losses(plain, batch)
    for (losses, report), tolerance in ((sharded[0], 1e-4), (half, 2e-2)):
        assert losses == pytest.approx(expected, rel=tolerance)
        assert len(report.fused) == 5 and not report.fallbacks


def test_beside_a_tp_plan(ranks):
    plain, ids = unknown(), prompt(2, 6)

    def on_rank():
        with warnings.catch_warnings(action="ignore"):
            model = zoo.init_inference(plain, tp_size=2)
        return model(ids).logits, zoo.report(model), model.model.layers[0].mlp.up_proj.weight.shape[0]

    for logits, report, features in ranks(2).run(on_rank):
        assert_close(logits, plain(ids).logits)
        assert (len(report.fused), report.fallbacks) == (5, {}) and features < 72
