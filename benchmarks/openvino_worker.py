"""OpenVINO GenAI's side of `openvino_peer.py`. It runs in an environment of its own, without zoo.

openvino_worker.py export MODEL WEIGHT_FORMAT FOLDER
openvino_worker.py serve FOLDER ATTENTION THREADS
"""

import json
import os
import sys
import time


def export(name: str, weight_format: str, folder: str) -> None:
    from optimum.commands.optimum_cli import main

    sys.argv[1:] = ["export", "openvino", "--model", name, "--weight-format", weight_format, folder]
    sys.argv += ["--task", "text-generation-with-past", "--library", "transformers"]
    main()


def serve(folder: str, attention: str, threads: str) -> None:
    """Answers each line of JSON with one."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    settings = {"ATTENTION_BACKEND": attention, "INFERENCE_NUM_THREADS": int(threads), "ENABLE_HYPER_THREADING": True}
    pipeline = genai.LLMPipeline(folder, "CPU", **settings)
    print(json.dumps(genai.__version__), file=answers, flush=True)
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        ids = np.array(prompts, dtype=np.int64)
        inputs = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(np.ones_like(ids)))
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        start = time.perf_counter()
        result = pipeline.generate(inputs, config)
        seconds = time.perf_counter() - start
        times = result.perf_metrics.raw_metrics.m_new_token_times  # in milliseconds
        assert {len(times), *map(len, result.tokens)} == {new_tokens}, "the rows did not take their steps together"
        answer = {"tokens": result.tokens, "seconds": seconds, "decode_seconds": (times[-1] - times[0]) / 1e3}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # or it reports each conversion
    {"export": export, "serve": serve}[sys.argv[1]](*sys.argv[2:])
