"""GatheredParameters and the safe_ functions, on 2 ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zoo.deepspeed as deepspeed
from tests.training.runs import assert_trains_fused, batches, steady
from zoo.deepspeed import utils
from zoo.deepspeed.zero import GatheredParameters
from zoo.errors import ArgumentError, InputError, UnsupportedError

NAME = "model.layers.1.mlp.up_proj.weight"


def start(model, stage, **keys):
    optimizer = {"type": "AdamW", "params": {"lr": 0.0}}
    config = {"train_batch_size": 12, "optimizer": optimizer, "zero_optimization": {"stage": stage}} | keys
    return deepspeed.initialize(model=model, config=config)[0]


def read_and_write(stage, is_half):
    rank, plain, (batch,) = dist.get_rank(), steady(tie_word_embeddings=True), batches(1)
    with pytest.warns(UserWarning, match="saves no memory") if rank == 0 else torch.no_grad(), deepspeed.zero.Init():
        model = steady(tie_word_embeddings=True)
    with GatheredParameters(model.model.norm.weight, modifier_rank=1):
        model.model.norm.weight.data.fill_(rank + 1)
    plain.model.norm.weight.data.fill_(2)
    early = dict(model.named_parameters())
    engine = start(model, stage, bf16={"enabled": is_half})
    assert stage < 3 or not any(parameter.numel() for parameter in early.values())  # which would hold the whole model

    def check():
        torch.testing.assert_close(engine.full_state_dict(), dict(plain.state_dict()), rtol=0, atol=0)
        for name in (NAME, "model.embed_tokens.weight", "model.norm.weight"):
            for held in (model.get_parameter(name), early[name]):
                with GatheredParameters(held):
                    assert torch.equal(held.data.clone(), plain.get_parameter(name).to(held.dtype))
        loss = engine(**batch).loss
        torch.testing.assert_close(loss, plain(**batch).loss, rtol=0.02 if is_half else 1e-5, atol=0)
        engine.backward(loss)
        engine.step()

    def edit(target, weight):
        weight.data[-1] = 0.5  # the other rows keep the digits that bfloat16 lacks
        nn.init.constant_(target.lm_head.weight[:3], 0.25)
        target.model.norm.weight.data = torch.full_like(target.model.norm.weight, 1.5)

    check()
    with GatheredParameters([early[NAME], model.lm_head.weight, model.model.norm.weight], modifier_rank=1):
        edit(model, early[NAME]) if rank == 1 else early[NAME].data.zero_()
    edit(plain, plain.get_parameter(NAME))
    check()
    plain.model.norm.weight.data.fill_(0.75)
    with GatheredParameters(model.parameters(), modifier_rank=0):
        assert "Parameter containing" in repr(model.lm_head.weight)
        if rank == 0:
            model.load_state_dict({"model.norm.weight": plain.model.norm.weight}, strict=False)
    engine.load_state_dict({"module.model.layers.0.input_layernorm.weight": torch.full((48,), rank + 1.0)}, False)
    plain.model.layers[0].input_layernorm.weight.data.fill_(1)
    check()
    utils.safe_set_full_fp32_param(early[NAME], plain.get_parameter(NAME).data.mul_(2))
    assert torch.equal(utils.safe_get_full_fp32_param(model.get_parameter(NAME)), plain.get_parameter(NAME))
    check()
    utils.safe_set_full_optimizer_state(early[NAME], ones := torch.ones(70, 48), "exp_avg")
    assert torch.equal(utils.safe_get_full_optimizer_state(early[NAME], "exp_avg"), ones)
    assert_trains_fused(engine)


CROSSED = [pytest.param(stage, stage != 2, marks=pytest.mark.slow) for stage in range(4)]


@pytest.mark.parametrize(("stage", "is_half"), [(0, False), (1, False), (2, True), (3, False), *CROSSED])
def test_reading_and_writing(ranks, stage, is_half):
    ranks(2).run(read_and_write, stage, is_half)


def misuse(folder):
    rank, plain, model, (batch,) = dist.get_rank(), steady(), steady(), batches(1)
    engine, ids = start(model, 3), batch["input_ids"][:1, :4]
    weight = model.get_parameter(NAME)
    with GatheredParameters(model.parameters()):
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        if rank == 0:
            model.save_pretrained(folder)
            torch.testing.assert_close(type(plain).from_pretrained(folder).state_dict(), plain.state_dict())
        assert torch.equal(engine.generate(ids, max_new_tokens=3), plain.generate(ids, max_new_tokens=3))
        with torch.no_grad():
            torch.testing.assert_close(engine(**batch).loss, plain(**batch).loss)
        with pytest.raises(UnsupportedError, match="takes no gradient"):
            weight.sum().backward()
        for call in (engine.step, engine.train_step, engine.full_state_dict, lambda: utils.safe_get_full_grad(weight)):
            with pytest.raises(InputError, match="inside GatheredParameters"):
                call()
        with pytest.raises(InputError, match="again"), GatheredParameters(weight):
            pass
        weight.data.mul_(2)  # which is dropped, with no modifier_rank
        for call in (engine, engine.generate):
            with pytest.raises(InputError, match="was edited"):
                call(ids)
    with pytest.raises(Exception, match="of rank 1"), GatheredParameters(weight, modifier_rank=0):
        weight.data.zero_()
        assert rank == 0, "a slip of rank 1"
    with pytest.raises(InputError, match="another shape"), GatheredParameters(weight, modifier_rank=0):
        weight.data = torch.zeros(3)
    for source, words in ((2, "from 0 to 1"), (rank, "differ in modifier_rank")):
        with pytest.raises(InputError, match=words), GatheredParameters(weight, modifier_rank=source):
            pass
    with pytest.raises(InputError, match="differ in the parameters"):
        GatheredParameters(weight if rank else model.lm_head.weight).__enter__()
    with pytest.raises(ArgumentError, match="no parameter"), GatheredParameters(model.named_parameters()):
        pass
    with pytest.raises(InputError, match="initialize first"):
        utils.safe_get_full_fp32_param(plain.lm_head.weight)
    with GatheredParameters(None, enabled=False):
        torch.testing.assert_close(engine.full_state_dict(), dict(plain.state_dict()), rtol=0, atol=0)

    # The head outside of the model's forward, as a fused loss of the script's own would use it.
    for trained in (plain, engine):
        hidden = trained(ids, output_hidden_states=True).hidden_states[-1]
        with GatheredParameters(trained.lm_head.weight, fwd_module=trained):
            loss = (hidden @ trained.lm_head.weight.T).square().mean()
        engine.backward(loss) if trained is engine else loss.backward()
    torch.testing.assert_close(utils.safe_get_full_grad(model.lm_head.weight), plain.lm_head.weight.grad)
    assert_trains_fused(engine)

    split = start(steady(), 1, tensor_parallel={"autotp_size": 2})
    with pytest.raises(UnsupportedError, match="ZeRO alone"), GatheredParameters(split.lm_head.weight, 0):
        pass


def test_other_uses_and_misuses(ranks, tmp_path):
    ranks(2).run(misuse, tmp_path)


@pytest.mark.parametrize(("option", "error"), [("mpu", UnsupportedError), ("remote_devices", ArgumentError)])
def test_init_refuses(option, error):
    with pytest.raises(error, match=option):
        deepspeed.zero.Init(**{option: object()})
