"""A quantized model that is split over ranks, against one that is not."""

import copy
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zoo
from tests import conformance, diffusion
from tests.checkpoint.test_quantized_files import MODELS, UP, flip, quantized
from tests.models import assert_fused, prompt, tiny
from zoo.checkpoint.stored import Stored
from zoo.convert.conversion import convert
from zoo.errors import InputError, LoadError, UnsupportedError
from zoo.ops.quantized import Quantized, exact_products
from zoo.parallel.layers import split_parameters

UNEVEN = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72}
CASES = MODELS | {"llama": tiny, "uneven-tied": lambda: tiny("llama-biases-tied", **UNEVEN)}


def split(source, **options):
    return zoo.init_inference(source, tp_size=dist.get_world_size(), **options)


def assert_holds_its_part(model, whole):
    """Returns whether a cut went through a group."""
    parts, ours, theirs = split_parameters(model), dict(model.named_parameters()), dict(whole.named_parameters())
    assert list(ours) == list(theirs) and any(isinstance(x, Quantized) and id(x) in parts for x in ours.values())
    for name, weight in ours.items():
        assert (type(weight), weight.dtype) == (type(theirs[name]), theirs[name].dtype)
        found, expected = (x.widened(torch.float32) if isinstance(x, Quantized) else x for x in (weight, theirs[name]))
        if id(weight) in parts:
            expected = parts[id(weight)][1].take(expected, dist.get_rank())
        assert torch.equal(found, expected), name
    return any(getattr(weight, "first_column", 0) for weight in ours.values())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_split(make, scheme, folder):
    plain = make()
    whole, model = quantized(plain, scheme, verify=False), split(folder / "quantized")
    batch = conformance.batch_for(plain)
    with exact_products():
        found, expected = (conformance.results_of(each(**batch), batch)[0] for each in (model, whole))
        assert (found - expected).abs().max() < 1e-3 * expected.abs().max()
        conformance.assert_same_generation(whole, model, searches=[{}])
    conformance.assert_all_fused(model)
    model.save_pretrained(folder / "again")
    assert contents(folder / "again") == contents(folder / "quantized")
    for source in (plain, folder / "plain"):
        assert_holds_its_part(split(source, quantize=scheme, verify=False), whole)
    assert_holds_its_part(split(copy.deepcopy(whole), verify=False), whole)
    return assert_holds_its_part(model, whole)


def run_split(ranks, make, scheme, folder):
    make().save_pretrained(folder / "plain")
    zoo.init_inference(folder / "plain", quantize=scheme, verify=False).save_pretrained(folder / "quantized")
    assert any(ranks.run(check_split, make, scheme, folder))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gpt2", 3),
        ("uneven-tied", 2),
        ("experts", 2),
        ("flan", 2),
        ("bert", 2),
        pytest.param("llama", 3, marks=pytest.mark.slow),
    ],
)
def test_each_rank_holds_its_part_of_the_same_codes(name, size, ranks, tmp_path):
    run_split(ranks(size), CASES[name], "int8" if name == "llama" else "int4", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", conformance.CASES)
def test_every_policy(case, ranks, tmp_path):
    run_split(ranks(2), lambda: conformance.build(case), "int4", tmp_path)


def test_rank_shards_and_a_cast(ranks, tmp_path):
    def check():
        whole = quantized(tiny("gpt2"), dtype="bfloat16", verify=False)
        for source in (tmp_path / "shards", tiny("gpt2")):
            model = split(source, quantize="int4", dtype="bfloat16")
            assert_holds_its_part(model, whole)
            model.generate(prompt(1, 4), max_new_tokens=2)
            assert_fused(model)

    tiny("gpt2").save_pretrained(tmp_path / "plain")
    convert(tmp_path / "plain", tmp_path / "shards", tp=3)
    ranks(2).run(check)


def test_a_rank_reads_only_the_blocks_with_its_rows(ranks, tmp_path):
    def rows_read():
        with mock.patch.object(Stored, "rows", autospec=True, side_effect=Stored.rows) as rows:
            split(tmp_path, verify=False)
        return sum(c.args[2] - c.args[1] for c in rows.call_args_list if c.args[0].key == "lm_head.weight.words")

    quantized(tiny(vocab_size=16384), "int8", verify=False).save_pretrained(tmp_path)
    assert ranks(2).run(rows_read) == [8192, 8192]


def test_errors_reach_all_ranks(ranks, tmp_path):
    def check():
        rank, plain = dist.get_rank(), tiny()
        plain.lm_head.weight.data[-1, 0] = torch.nan  # in the last rank's part
        before = list(plain.parameters())
        for source, options, error, message in [
            (plain, {"quantize": "int8"}, InputError, "lm_head.weight holds NaN"),
            (tiny(), {"quantize": ["int8", "int3"][rank]}, InputError, "quantize cannot be"),
            (tiny(), {"quantize": ["int8", None][rank]}, InputError, "differ in quantize"),
            (tmp_path / "good", {"quantize": "int8"}, InputError, "int4 already"),
            (tmp_path / ["good", "damaged"][rank], {}, LoadError, "checksum"),
            (tmp_path / ["good", "other"][rank], {}, InputError, "differ in the weight"),
        ]:
            with pytest.raises(error, match=message):
                split(source, **options)
        assert all(a is b for a, b in zip(before, plain.parameters(), strict=True)) and not split_parameters(plain)
        model = quantized(tiny())
        expected = model(ids := prompt(1, 5)).logits
        with (
            mock.patch("zoo.inject.injection.probe", side_effect=UnsupportedError("it differs") if rank else None),
            pytest.raises(UnsupportedError, match="it differs"),
        ):
            split(model)
        assert torch.equal(model(ids).logits, expected)
        assert_fused(model)

    quantized(tiny(), verify=False).save_pretrained(tmp_path / "good")
    quantized(tiny(), "int8", verify=False).save_pretrained(tmp_path / "other")
    flip(f"{UP}.words")(shutil.copytree(tmp_path / "good", tmp_path / "damaged"))
    ranks(2).run(check)


@pytest.mark.slow
def test_a_pipeline(ranks, tmp_path):
    def check():
        whole, pipe = (
            zoo.init_inference(diffusion.pipeline(), quantize="int8"),
            split(diffusion.pipeline(), quantize="int8"),
        )
        pipe.save_pretrained(tmp_path)
        for each in (pipe, split(tmp_path)):
            assert_holds_its_part(each.unet, whole.unet)
            with exact_products():
                assert (diffusion.draw(each) - diffusion.draw(whole)).abs().max() < 1e-2

    ranks(2).run(check)
