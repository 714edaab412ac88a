import os
import pickle
import shutil
import zipfile
from contextlib import closing
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.convert.samples.deepspeed import make
from zoo.convert import pickles
from zoo.convert.deepspeed import open_deepspeed
from zoo.errors import CheckpointError, UnsupportedError

SAMPLES = Path(make.__file__).parent


def assert_expected(source, folder):
    expected = load_file(folder / "expected.tensors")
    assert source.shapes == {name: tuple(tensor.shape) for name, tensor in expected.items()}
    torch.testing.assert_close({name: read() for name, read in source.tensors.items()}, expected, rtol=0, atol=0)


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / name) / "global_step1"


@pytest.mark.parametrize("tag", ["", "global_step1"])
@pytest.mark.parametrize("name", make.SAMPLES)
def test_samples_give_their_masters(name, tag):
    source = open_deepspeed(SAMPLES / name / tag)
    ranks, _, zero = make.SAMPLES[name]
    assert source.kind == f"DeepSpeed ZeRO-{zero['stage']} checkpoint of {ranks} ranks"
    assert_expected(source, SAMPLES / name)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_fresh_checkpoints_equal_deepspeeds_consolidation(ranks, tmp_path):
    with closing(ranks(2)) as pool:  # no other test should get ranks that DeepSpeed has set up
        for stage, precision in product((1, 2, 3), ("fp32", "bf16", "fp16")):
            folder = tmp_path / f"zero{stage}-{precision}"
            pool.run(make.train, folder, precision, {"stage": stage}, timeout=500)  # DeepSpeed compiles at first use
            assert_expected(open_deepspeed(folder), folder)


def test_other_folders_are_not_claimed(tmp_path):
    assert open_deepspeed(tmp_path) is None
    assert open_deepspeed(SAMPLES / "make.py") is None
    assert open_deepspeed(SAMPLES.parent / "megatron/gpt2/iter_0000007") is None


@pytest.mark.parametrize("name", ["zero2-fp16", "zero3-bf16"])
def test_each_missing_or_truncated_file_is_named(tmp_path, name):
    folder = copy_of(name, tmp_path)
    for file in sorted(folder.iterdir()):
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(CheckpointError, match=f"{file.name} is truncated"):
            open_deepspeed(folder)
        file.unlink()
        with pytest.raises(CheckpointError, match=f"{file.name} is missing"):
            open_deepspeed(folder)
        file.write_bytes(whole)


@pytest.mark.parametrize("name", ["zero1-fp32", "zero3-bf16"])
def test_no_masters(tmp_path, name):
    folder = copy_of(name, tmp_path)
    for file in folder.glob("*optim_states.pt"):
        file.unlink()
    with pytest.raises(CheckpointError, match="hold the master weights"):
        open_deepspeed(folder)


@pytest.mark.parametrize(("rank", "message"), [(1, "from another run"), (2, "3 .* files for a run on 2 ranks")])
def test_files_of_another_run(tmp_path, rank, message):
    folder = copy_of("zero1-fp32", tmp_path)
    shutil.copy(SAMPLES / f"zero2-fp16/global_step1/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", folder)
    with pytest.raises(CheckpointError, match=message):
        open_deepspeed(folder)


@pytest.mark.parametrize(
    ("file", "feature"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_01-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "experts"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(tmp_path, file, feature):
    folder = copy_of("zero1-fp32", tmp_path)
    (folder / file).touch()
    with pytest.raises(UnsupportedError, match=f"{file} .* {feature}"):
        open_deepspeed(folder)


@pytest.mark.parametrize("tag", ["", "gone", ".."])
def test_latest_must_name_a_folder_beside_it(tmp_path, tag):
    (tmp_path / "latest").write_text(tag)
    with pytest.raises(CheckpointError, match="no folder beside it"):
        open_deepspeed(tmp_path)


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def test_pickled_calls_have_no_effect(tmp_path):
    marker, file = tmp_path / "marker", tmp_path / "file.pt"
    calls = [Call(os.mkdir, str(marker)), Call(Path.touch, marker), Call(open, str(marker), "w")]
    calls.append(Call(torch._tensor._rebuild_from_type_v2, os.mkdir, None, (str(marker),), {}))
    torch.save({"calls": calls, "weight": torch.ones(2)}, file)
    found = pickles.load(file)
    assert found["weight"].read().tolist() == [1, 1]
    file.write_bytes(pickle.dumps(calls))
    assert all(isinstance(call, pickles.Record) for call in found["calls"] + pickles.load_pickle(file))
    assert not marker.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_of_every_kind(tmp_path, zipped):
    base, marked = torch.randn(4, 6), torch.randn(3)
    marked.note = "an attribute"
    tensors = [base, base.T, base[1:3, ::2], base[2, 3], base[:0], base[0].expand(2, 6), base.bfloat16(), base > 0]
    tensors += [torch.nn.Parameter(base), marked, *[base.to(torch.float8_e5m2)] * zipped]
    torch.save(tensors, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
    for stored, tensor in zip(pickles.load(tmp_path / "file.pt"), tensors, strict=True):
        assert (stored.read().dtype, stored.read().tolist()) == (tensor.dtype, tensor.tolist())


def test_reads_stay_inside_the_tensor(tmp_path):
    file, out = tmp_path / "file.pt", torch.empty(3)
    torch.save(torch.arange(99.0)[10:20], file)
    stored = pickles.load(file)
    stored.read_into(out, 7)
    assert out.tolist() == [17, 18, 19]
    with pytest.raises(CheckpointError, match="8 to 11"):
        stored.read_into(out, 8)
    os.truncate(file, stored.storage.start + 50)
    with pytest.raises(CheckpointError, match="ends inside a tensor"):
        stored.read()


@pytest.mark.parametrize(
    ("entry", "change", "message"),
    [
        ("data.pkl", lambda data: data.replace(b"K\x0b", b"K\x5a"), "outside its storage"),
        ("data/0", lambda data: data[:-4], "not whole"),
        ("byteorder", lambda data: b"big", "big-endian"),
    ],
)
def test_inconsistent_archives(tmp_path, entry, change, message):
    torch.save(torch.arange(99.0)[11:31], tmp_path / "good.pt")
    with zipfile.ZipFile(tmp_path / "good.pt") as good, zipfile.ZipFile(tmp_path / "bad.pt", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, change(good.read(name)) if name == f"good/{entry}" else good.read(name))
    with pytest.raises(CheckpointError, match=message):
        pickles.load(tmp_path / "bad.pt")
