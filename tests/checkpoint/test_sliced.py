"""Loading shard by shard, against from_pretrained."""

import json
import os

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from tests.models import FAMILIES, VOCAB, assert_close, prompt, tiny
from zoo.checkpoint import full_state_dict, load_model, open_model
from zoo.errors import InputError, LoadError, UnsupportedError
from zoo.parallel import join_world

CPU = torch.device("cpu")
SMALL = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**SMALL, num_attention_heads=2, num_labels=1))


def mixtral():
    config = hf.MixtralConfig(**SMALL, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3)
    return hf.MixtralForCausalLM(config)


def fused_qkv():
    return hf.NomicBertModel(hf.NomicBertConfig(**SMALL, num_attention_heads=2))


def shard(model, world, shard_size=None, offload=False):
    policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
    blocks = [block for part in model.modules() if isinstance(part, torch.nn.ModuleList) for block in part]
    for part in (*blocks, model):
        fully_shard(part, mesh=world.mesh(shard_size or world.size), offload_policy=policy)
    return model


def rewrite(folder, change):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def save_bin(model, folder, shards=1, is_zip=True):
    """As transformers did before safetensors."""
    model.save_pretrained(folder)
    os.remove(folder / "model.safetensors")
    files = [f"pytorch_model-{n}.bin" for n in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    state = model.state_dict()
    weight_map = {key: files[number * shards // len(state)] for number, key in enumerate(state)}
    for file in files:
        part = {key: tensor for key, tensor in state.items() if weight_map[key] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=is_zip)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def assert_same_tensors(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_loads_as_transformers(source):
    expected = load_model(source, None, None, False)
    model, stored = open_model(source, None, False)
    parameters = list(model.parameters())
    assert all(p.is_meta for p in parameters) and not any(b.is_meta for b in model.buffers())
    stored.fill(model, CPU)
    assert all(p is q for p, q in zip(parameters, model.parameters(), strict=True))
    assert_same_tensors(dict(model.named_parameters()), dict(expected.named_parameters()))  # ties appear once
    assert_same_tensors(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in expected.parameters()]
    assert (type(model), model.name_or_path, model.training) == (type(expected), expected.name_or_path, False)
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.config._attn_implementation == expected.config._attn_implementation
    assert getattr(model, "generation_config", None) == getattr(expected, "generation_config", None)
    return model


@pytest.mark.parametrize("variant", [*FAMILIES, "llama-yarn", "llama-biases-tied", "opt-projected"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, "1GB"), (torch.bfloat16, "20KB")])
def test_a_folder_loads_as_in_transformers(variant, dtype, size, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.checkpoint.stored.PIECE", 5000)
    model = tiny(variant).to(dtype)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path, max_shard_size=size)
    assert assert_loads_as_transformers(tmp_path).dtype == dtype


@pytest.mark.parametrize(("shards", "is_zip"), [(1, True), (3, True), (1, False)])
def test_bin_files_load_as_in_transformers(shards, is_zip, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.checkpoint.stored.PIECE", 5000)
    monkeypatch.setattr("zoo.checkpoint.stored.MAPPED_BYTES", 100_000)
    save_bin(tiny("gpt2").half(), tmp_path, shards, is_zip)
    assert assert_loads_as_transformers(tmp_path).dtype == torch.float16


def test_experts_are_stacked_as_in_transformers(tmp_path):
    config = mixtral().config
    config.num_local_experts = 11  # so that 10 has to sort after 2
    hf.MixtralForCausalLM(config).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_loads_as_transformers(tmp_path)


def test_a_bin_file_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_bin(tiny(), tmp_path)
    torch.save({"weight": Maker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="will not unpickle"):
        open_model(tmp_path, None, False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_an_index_may_not_point_outside_its_folder(is_absolute, tmp_path):
    tiny().save_pretrained(folder := tmp_path / "model", max_shard_size="50KB")
    shard, index = next(folder.glob("model-00002-*")), folder / "model.safetensors.index.json"
    shard.symlink_to(outside := shard.rename(tmp_path / "blob"))
    assert_loads_as_transformers(folder)  # as in the hub's cache
    index.write_text(index.read_text().replace(shard.name, str(outside) if is_absolute else "../blob"))
    for load in (lambda: open_model(folder, None, False), lambda: load_model(folder, None, None, False)):
        with pytest.raises(LoadError, match="blob, outside its folder"):
            load()


def test_old_files_and_configs(tmp_path):
    tiny("gpt2").half().save_pretrained(tmp_path)
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.float16)}
    rewrite(tmp_path, lambda tensors: {key.removeprefix("transformer."): t for key, t in tensors.items()} | mask)
    edit_config(tmp_path, dtype=None, architectures=None, max_length=9)
    os.remove(tmp_path / "generation_config.json")
    model = assert_loads_as_transformers(tmp_path)
    assert (model.dtype, model.generation_config.max_length) == (torch.float16, 9)


def test_bert_with_old_names(tmp_path):
    bert().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {key.replace("Norm.weight", "Norm.gamma"): t + 1 for key, t in tensors.items()})
    assert_loads_as_transformers(tmp_path)


def test_persistent_and_scalar_buffers(tmp_path):
    model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))
    model(torch.randn(2, 3, 16, 16))
    model.save_pretrained(tmp_path)
    assert assert_loads_as_transformers(tmp_path).embedder.embedder.normalization.num_batches_tracked == 1


def test_weights_that_stay_float32(tmp_path):
    config = hf.T5Config(vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    hf.T5ForConditionalGeneration(config).half().save_pretrained(tmp_path)
    assert {p.dtype for p in assert_loads_as_transformers(tmp_path).parameters()} == {torch.float16, torch.float32}


@pytest.mark.parametrize("take", [dict.pop, dict.get], ids=["the other name", "both names"])
def test_tied_weights_under_either_name(take, tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {"lm_head.weight": take(tensors, "transformer.wte.weight").clone(), **tensors})
    model = assert_loads_as_transformers(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)]
)
def test_a_hub_name(name):
    assert_loads_as_transformers(name)


def save_with_remote_code(folder):
    tiny().save_pretrained(folder)
    (folder / "homemade.py").write_text("import transformers\nclass Homemade(transformers.LlamaForCausalLM): pass\n")
    edit_config(folder, auto_map={"AutoModelForCausalLM": "homemade.Homemade"})


def test_remote_code_runs_only_when_trusted(tmp_path):
    save_with_remote_code(tmp_path)
    names = [type(open_model(tmp_path, None, trust)[0]).__name__ for trust in (False, True)]
    assert names == ["LlamaForCausalLM", "Homemade"]


def untie(folder):
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"] + 1})


def drop_a_tensor(folder):
    rewrite(folder, lambda tensors: dict(list(tensors.items())[1:]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f: os.rename(f / "model.safetensors", f / "pytorch_model.bin"), LoadError, "bin is damaged"),
        (lambda f: os.remove(f / "model.safetensors"), UnsupportedError, "no weight files"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), UnsupportedError, "quantized"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), UnsupportedError, "adapter"),
        (lambda f: fused_qkv().save_pretrained(f), UnsupportedError, "converts .*Wqkv"),
        (untie, UnsupportedError, "stored with different values"),
        (drop_a_tensor, LoadError, "lack 1 weights, such as transformer.h"),
        (lambda f: edit_config(f, vocab_size=99), LoadError, r"wte.weight has shape \(101, 48\).*\(99, 48\)"),
        (lambda f: os.truncate(f / "model.safetensors", 999), LoadError, "model.safetensors is truncated"),
        (lambda f: os.remove(f / "config.json"), LoadError, "There is no"),
    ],
)
def test_what_cannot_be_opened(change, error, message, tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    change(tmp_path)
    with pytest.raises(error, match=message):
        open_model(tmp_path, None, False)
    assert not torch.nn.Linear(1, 1).weight.is_meta


def test_a_missing_shard_is_named(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    os.remove(next(tmp_path.glob("model-00002-*")))
    with pytest.raises(LoadError, match="model-00002-of-"):
        open_model(tmp_path, None, False)


def test_a_parameter_added_before_filling_is_refused(tmp_path):
    tiny().save_pretrained(tmp_path)
    model, stored = open_model(tmp_path, None, False)
    model.extra = torch.nn.Linear(1, 1, device="meta")
    with pytest.raises(InputError, match=r"extra\.weight was added"):
        stored.fill(model, CPU)


def fill_and_step(folder, ids, shard_size, offload):
    world = join_world()
    model, stored = open_model(folder, None, False)
    stored.fill(shard(model.float(), world, shard_size, offload), CPU)
    before = full_state_dict(model, world)
    model(ids).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        return before, model(ids).logits


@pytest.mark.parametrize(
    ("make", "size", "shard_size", "offload"),
    [
        (lambda: tiny("llama").bfloat16(), 3, 3, False),
        (lambda: tiny("gpt2"), 2, 2, True),
        (bert, 3, 3, False),  # its head has one row, so two ranks hold nothing of it
        (lambda: tiny("bloom"), 2, 1, False),
        pytest.param(lambda: tiny("opt"), 4, 2, False, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_model_fills_and_trains(make, size, shard_size, offload, ranks, tmp_path):
    make().save_pretrained(tmp_path, max_shard_size="50KB")
    plain, ids = load_model(tmp_path, torch.float32, None, False), prompt(2, 6)
    results = ranks(size).run(fill_and_step, tmp_path, ids, shard_size, offload)
    for state, _ in results:
        assert_same_tensors(state, plain.state_dict())
    plain(ids).logits.square().mean().backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    for _, logits in results:
        assert_close(logits, plain(ids).logits)


def peak_growth(action):
    """In bytes, of resident memory, mapped files included."""

    def read(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = read("VmRSS")
    action()
    return read("VmHWM") - before


def wide():
    """About 200 MB, in tensors of at most 8 MB."""
    return tiny(hidden_size=512, intermediate_size=4096, num_attention_heads=4, num_hidden_layers=7)


def measure_filling(folder):
    def load():
        model, stored = open_model(folder, None, False)
        stored.fill(shard(model, join_world()), CPU)

    shard(tiny(), join_world())  # so that imports do not count
    return peak_growth(load)


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's memory counters")
@pytest.mark.parametrize("save", [hf.PreTrainedModel.save_pretrained, pytest.param(save_bin, marks=pytest.mark.slow)])
def test_a_rank_holds_little_more_than_its_share(save, ranks, tmp_path):
    save(wide(), tmp_path)
    size = max(path.stat().st_size for path in tmp_path.iterdir())
    assert max(ranks(3).run(measure_filling, tmp_path)) < 0.55 * size
