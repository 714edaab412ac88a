import json

import pytest
import torch

import zoo
import zoo.deepspeed as deepspeed
from tests.models import assert_close, prompt, tiny
from zoo.errors import ArgumentError, InputError, UnsupportedError


def serve(**options):
    plain, model, ids = tiny(), tiny(), prompt(2, 5)
    engine = deepspeed.init_inference(model, **options)
    assert engine.module is model and engine.config is model.config and engine.device == model.device
    assert_close(engine(ids).logits, plain(ids).logits)
    assert torch.equal(engine.generate(ids, max_new_tokens=5), plain.generate(ids, max_new_tokens=5))
    report = zoo.report(engine)
    assert (len(report.fused), report.skipped, report.fallbacks) == (2, {}, {})
    return report.tp_size


def test_a_config_and_keywords(tmp_path):
    config = {"dtype": "float", "kernel_inject": True, "tp": {"tp_size": 2, "enabled": False}, "max_tokens": 4}
    (path := tmp_path / "config.json").write_text(json.dumps(config | {"quant": {"enabled": False}, "ep_size": 1}))
    with pytest.warns(UserWarning, match=r"no effect in zoo: max_out_tokens, replace_method\.$"):
        assert serve(config=path, replace_with_kernel_inject=True, replace_method="auto", checkpoint=None) == 1


def test_tensor_parallelism(ranks):
    for options in ({"mp_size": 2}, {"tensor_parallel": {"tp_size": 2}}):
        assert ranks(2).run(lambda options: serve(dtype=torch.float32, **options), options) == [2, 2]


@pytest.mark.parametrize(("options", "scheme"), [({}, None), ({"dtype": torch.int8}, "int8")])
def test_the_default_type_is_deepspeeds(options, scheme):
    engine = deepspeed.init_inference(tiny(hidden_size=96, intermediate_size=64), **options)
    assert (engine.model.norm.weight.dtype, zoo.report(engine).quantize) == (torch.float16, scheme)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"checkpoint": "shards.json"}, UnsupportedError, "name or folder"),
        ({"quant": {"weight": {"num_bits": 4}}}, UnsupportedError, "quantize="),
        ({"moe": {"ep_size": 2}}, UnsupportedError, "moe.ep_size"),
        ({"tensor_parallel": {"size": 2}}, ArgumentError, "Did you mean 'tensor_parallel.tp_size'"),
        ({"tensor_parallel": 2}, InputError, "is a section"),
        ({"mp_size": 2, "tp": {"tp_size": 4}}, InputError, "Keep one"),
        ({"config": {"dtype": "fp32"}, "dtype": "bf16"}, InputError, "given twice"),
        ({"config": []}, ArgumentError, "cannot be a list"),
        ({"dtype": torch.float64}, InputError, "dtype cannot be"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        deepspeed.init_inference(model := tiny(), **options)
    assert model.dtype == torch.float32
