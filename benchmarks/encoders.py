"""bert-base in bfloat16 on a CPU: zoo beside transformers and OpenVINO.

python benchmarks/encoders.py [--rounds N] [--small]
"""

import argparse
import copy
import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from results import Result, ratios
from torch import Tensor

import zoo
from zoo.observe.speed import interleaved

SMALL = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
TOKENS = 128
# Each case's lengths, and its targets over the peers.
CASES = {
    "Batch 1": ([TOKENS], {"transformers": 1.3, "OpenVINO": 1.0}),
    "Batch 8": ([TOKENS] * 8, {"transformers": 1.3, "OpenVINO": 1.0}),
    "Batch 8, lengths from 16 to 128": (list(range(16, TOKENS + 1, 16)), {"transformers": 2.0}),
}
SLOW_SECONDS = 1.0  # a contender that takes this much more than thrice zoo's time is timed only once
Contender = Callable[[dict[str, Tensor]], Tensor]


def in_torch(model: Any) -> Contender:
    return lambda inputs: model(**inputs).last_hidden_state


def in_openvino(model: Any, example: dict[str, Tensor]) -> Contender:
    """Compiled for this very shape and for latency, in the precision that it finds best for the processor."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # or it reports each conversion
    import openvino as ov

    converted = ov.convert_model(model, example_input=example, input={name: x.shape for name, x in example.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = ov.compile_model(converted, "CPU", settings | {"ENABLE_HYPER_THREADING": True}).create_infer_request()

    def call(inputs: dict[str, Tensor]) -> Tensor:
        arrays = {name: x.numpy() for name, x in inputs.items()}
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return call


def race(
    contenders: dict[str, Contender], exact: Any, lengths: list[int], targets: dict[str, float], rounds: int
) -> list[Result]:
    real = torch.arange(TOKENS) < torch.tensor(lengths)[:, None]
    inputs = {"input_ids": torch.randint(1000, 30000, real.shape) * real, "attention_mask": real.long()}
    expected = in_torch(exact)(inputs)[real]
    if importlib.util.find_spec("openvino"):
        contenders = contenders | {"OpenVINO": in_openvino(exact, inputs)}

    def timed(contender: Contender) -> tuple[float, float]:
        time.sleep(0.05)  # until the threads of the one before have stopped spinning
        start = time.perf_counter()
        out = contender(inputs)
        return time.perf_counter() - start, float(torch.dist(out[real].float(), expected) / expected.norm())

    calls = {name: functools.partial(timed, contender) for name, contender in contenders.items()}
    warm = {name: call() for name, call in calls.items()}
    slow = {name: calls.pop(name) for name in list(calls) if warm[name][0] > 3 * warm["zoo"][0] + SLOW_SECONDS}
    runs = interleaved(calls, rounds) | {name: [call()] * rounds for name, call in slow.items()}
    seconds = {name: [run[0] for run in found] for name, found in runs.items()}
    results = [Result(f"{name}, ms", [1000 * s for s in found]) for name, found in seconds.items()]
    results += [Result(f"{name}, error, %", [100 * found[-1][1]]) for name, found in runs.items()]
    peers = [name for name in seconds if name != "zoo"]
    return results + [Result(f"speed over {x}", ratios(seconds[x], seconds["zoo"]), targets.get(x)) for x in peers]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--small", action="store_true", help="a narrow model, to try the benchmark out")
    options = parser.parse_args()
    if not importlib.util.find_spec("openvino"):
        print("OpenVINO is left out. For it: pip install openvino")
    exact = hf.BertModel(hf.BertConfig(**SMALL if options.small else {}))
    exact = exact.bfloat16().float().eval().requires_grad_(False)  # so that all contenders hold the same numbers
    fused = zoo.init_inference(copy.deepcopy(exact), dtype=torch.bfloat16, device="cpu", strict=True)
    models = {"zoo": fused, "transformers": copy.deepcopy(exact).bfloat16(), "transformers float32": exact}
    contenders = {name: in_torch(model) for name, model in models.items()}
    for title, (lengths, targets) in CASES.items():
        print(title, *race(contenders, exact, lengths, targets, options.rounds), sep="\n", flush=True)
    assert not zoo.report(fused).fallbacks


if __name__ == "__main__":
    main()
