"""The arguments and outputs of a fused `forward`, against the plain model's."""

import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import zoo
from tests.models import FAMILIES, assert_close, assert_fell_back, assert_fused, left_padded, pair, prompt
from zoo import compat

families = pytest.mark.parametrize("family", FAMILIES)


def compare(plain, model, *args, **kwargs):
    found, expected = model(*args, **kwargs), plain(*args, **kwargs)
    assert (type(found), found.keys()) == (type(expected), expected.keys())
    assert_close(found.logits, expected.logits)
    return found, expected


@families
def test_the_original_blocks_do_not_run(family, monkeypatch):
    _, model = pair(family)
    for owner, name in ((torch.nn.functional, "linear"), (torch, "addmm")):  # what Linear and Conv1D call
        monkeypatch.setattr(owner, name, None)
    assert model(prompt(1, 4)).logits.isfinite().all()
    assert model.generate(prompt(1, 4), max_new_tokens=3).shape == (1, 7)


@families
def test_labels(family):
    plain, model = pair(family)
    inputs = left_padded(4, 11)
    found, expected = compare(plain, model, **inputs, labels=inputs["input_ids"])
    assert_close(found.loss, expected.loss)
    assert_fused(model)


@families
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_masks_with_right_padding_and_holes(family, dtype):
    plain, model = pair(family)
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [1, 0, 1, 0, 1, 1], [0, 0, 0, 0, 0, 0]])
    compare(plain, model, prompt(3, 6), attention_mask=mask.to(dtype))
    assert_fused(model)


@families
def test_positions_embeddings_and_idle_keywords(family):
    plain, model = pair(family)
    positions = torch.tensor([[3, 4, 9, 700], [0, 0, 1, 2]])
    compare(plain, model, prompt(2, 4), position_ids=positions)
    compare(plain, model, prompt(2, 4).int(), position_ids=positions[:1], num_items_in_batch=None)
    compare(plain, model, prompt(4, 2).t().contiguous(), token_type_ids=prompt(2, 4), logits_to_keep=1)
    compare(plain, model, inputs_embeds=torch.randn(2, 5, 48))
    compare(plain, model, inputs_embeds=torch.randn(2, 1, 48), use_cache=False)
    assert_fused(model)


@pytest.mark.parametrize("variant", [*FAMILIES, "opt-350m"])
def test_hidden_states_and_tuples(variant):
    (plain, model), ids = pair(variant), prompt(2, 5)
    found, expected = compare(plain, model, ids, output_hidden_states=True)
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours, theirs)
    found, expected = (m.base_model(ids, return_dict=False, output_hidden_states=True) for m in (model, plain))
    assert list(map(type, found)) == list(map(type, expected))
    assert_fused(model)


@families
def test_positional_arguments_and_a_cache_that_is_not_asked_back(family):
    (plain, model), ids = pair(family), prompt(2, 5)
    mask = torch.tensor([[0, 1, 1, 1, 1]] * 2)
    compare(plain, model, *((ids, mask) if family in ("llama", "opt") else (ids, None, mask)))
    found, expected = (m(ids, past_key_values=hf.DynamicCache(), use_cache=False) for m in (model, plain))
    assert found.keys() == expected.keys()
    assert_fused(model)


@families
def test_attention_weights(family):
    plain, model = pair(family, attn_implementation="eager")
    found, expected = compare(plain, model, prompt(2, 5), output_attentions=True)
    assert_close(found.attentions[1], expected.attentions[1])
    compare(plain, model, prompt(2, 5))  # the hooks that transformers has now installed are not a user's
    assert zoo.report(model).fallbacks == {"attention weights were asked for": 1}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, "4-D"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "other than 0 and 1"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}, "packed"),
        ({"position_ids": torch.tensor([[0, 0.5, 1, 1.5]])}, "not integers"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_unusual_arguments_take_the_slow_path(arguments, reason):
    plain, model = pair()
    compare(plain, model, prompt(1, 4), **arguments)
    assert_fell_back(model, reason)


@families
def test_gradients(family):
    (plain, model), ids = pair(family), prompt(2, 5)
    embeds = torch.randn(2, 5, 48, requires_grad=True)
    assert_close(*(torch.autograd.grad(m(inputs_embeds=embeds, labels=ids).loss, embeds)[0] for m in (model, plain)))
    for m in (plain, model):
        m.requires_grad_(True)(ids, labels=ids).loss.backward()
    assert_close(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, plain)))
    with torch.no_grad():
        compare(plain, model, ids)
    assert zoo.report(model).fallbacks == {"gradients are needed": 2}


def test_a_head_trains_on_a_fused_backbone():
    (plain, model), ids = pair(), prompt(2, 5)
    for m in (plain, model):
        m.lm_head.requires_grad_(True)
        m(ids, labels=ids).loss.backward()
    assert_close(model.lm_head.weight.grad, plain.lm_head.weight.grad)
    assert_fused(model)


def test_autocast():
    plain, model = pair()
    with torch.autocast("cpu"):
        compare(plain, model, prompt(1, 4))
    assert_fell_back(model, "autocast")


def test_dispatch_modes_and_forward_differentiation():
    (plain, model), ids, found = pair(attn_implementation="eager"), prompt(1, 4), []
    embeds, direction = torch.randn(2, 1, 4, 48)
    for m in (plain, model):
        with FlopCounterMode(display=False) as counter:
            m(ids)
        with forward_ad.dual_level():
            logits = m(inputs_embeds=forward_ad.make_dual(embeds, direction)).logits
            found.append((counter.get_total_flops(), forward_ad.unpack_dual(logits).tangent.tolist()))
    assert found[0] == found[1]
    assert_fell_back(model, "dispatch mode")


def test_fake_tensors_never_reach_a_kernel():
    (plain, model), ids = pair(), prompt(1, 4)
    model.bfloat16().float()  # the next call would probe again
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(ids, use_cache=False).logits.shape == (1, 4, 101)
    compare(plain.bfloat16().float(), model, ids)
    assert list(zoo.report(model).fallbacks.values()) == [1]


def test_torch_compile_traces_the_original():
    (plain, model), ids = pair(), prompt(1, 4)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids, use_cache=False).logits, plain(ids).logits)


def test_inference_mode_and_out_of_it():
    with torch.inference_mode():
        (plain, model), ids = pair("gpt2"), prompt(1, 6)
        cache = model(ids[:, :4])[compat.CACHE]
        model(ids[:, 4:5], past_key_values=cache)
        tokens = model.generate(ids, max_new_tokens=3)
    assert_close(model(ids[:, 5:], past_key_values=cache).logits, plain(ids).logits[:, 5:])
    assert torch.equal(model.generate(ids, max_new_tokens=3), tokens)
    assert_fused(model)
