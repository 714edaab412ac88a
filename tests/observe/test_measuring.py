import itertools
from types import SimpleNamespace

import torch

from tests.conformance import build
from tests.models import pair, prompt, tiny
from zoo.observe import memory, speed


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.available_bytes(torch.device("cpu")) == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.available_bytes(torch.device("cpu")) > 1 << 20


def test_the_prompts_time_is_not_in_the_decode_rate(monkeypatch):
    _, model = pair()
    clock = itertools.chain([0, 1, 10], itertools.count(12, 2))  # start, prompt streamed, first token, the others
    monkeypatch.setattr(speed, "time", type("Time", (), {"perf_counter": lambda: next(clock)}))
    assert speed.time_generate(model, prompt(3, 4), 5) == speed.Speed(first_token_seconds=10, tokens_per_second=1.5)


def test_tokens_that_come_together_all_count(monkeypatch):
    def generate(prompt, streamer, **options):
        for count in (4, 2, 3, 5):  # the prompt, the first tokens, the others
            streamer.put(torch.zeros(1, count))

    clock = itertools.count()
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert speed.time_generate(SimpleNamespace(generate=generate), prompt(1, 4), 10) == speed.Speed(2, 4)


def test_a_step_reads_a_tied_table_but_no_other():
    model = tiny("gpt2")
    assert speed.bytes_per_step(model) == 4 * model.num_parameters() - model.transformer.wpe.weight.nbytes


def test_a_step_reads_neither_an_encoder_nor_idle_experts():
    t5, mixtral = build("t5"), build("mixtral")
    block = t5.decoder.block[0]
    weights = sum(weight.numel() for weight in block.parameters()) - 2 * block.layer[1].EncDecAttention.k.weight.numel()
    weights -= block.layer[0].SelfAttention.relative_attention_bias.weight.numel()
    assert speed.bytes_per_step(t5) == 4 * (len(t5.decoder.block) * weights + 48 + t5.lm_head.weight.numel())
    idle = sum(weight[2:].numel() for weight in mixtral.parameters() if weight.ndim == 3)
    assert speed.bytes_per_step(mixtral) == 4 * (mixtral.num_parameters(exclude_embeddings=True) - idle)
