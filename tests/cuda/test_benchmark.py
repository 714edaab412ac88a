from pathlib import Path

import torch


def test_the_gpu_benchmark_runs_on_the_executor(executor, monkeypatch):
    """It must work the first time that it meets a GPU. The figures mean nothing here."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import gpu

    shape, share = gpu.SHAPES["Llama-3.2-1B"]
    small = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    results = gpu.measure(shape | small | {"vocab_size": 50}, share, torch.device("cpu"), 1, 4, 1 << 10)
    assert [result.target for result in results] == [None, None, None, 0.6, 1]
    assert executor.replays > 2 * 4
