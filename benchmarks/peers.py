"""zoo beside llama.cpp and OpenVINO GenAI on a CPU, against zoo's targets. Run it with nothing else running.

What it measures replaces the same parts of docs/performance.json, from which it rebuilds the table and the chart.
"""

import argparse
import json
import os
import time
from dataclasses import asdict
from importlib.metadata import distributions, version
from pathlib import Path

import openvino_peer
import races
import torch
import transformers
from lineup import LARGE, Lineup
from page import rebuild

from zoo.ops import select_backend

DOCS = Path(__file__).parents[1] / "docs"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
MODELS = {"SmolLM2-135M": SMOL, "GPT-2": GPT2, "1B": LARGE}
# In the order of the table, with the models that each runs on.
PARTS = {
    "decode": (races.decode, (SMOL, GPT2)),
    "large": (races.large, (LARGE,)),
    "prefill": (races.prefill, (SMOL, GPT2)),
    "batch": (races.batch, (SMOL, GPT2)),
    "long": (races.long, (SMOL,)),
    "lookup": (races.lookup, (SMOL, GPT2)),
    "quality": (races.quality, (SMOL, GPT2)),
}


def describe_machine() -> dict[str, object]:
    versions = {name: version(name) for name in ("torch", "transformers", "llama-cpp-python")}
    sites = [str(site) for site in openvino_peer.PYTHON.parents[1].glob("lib/*/site-packages")]
    versions |= {found.name: found.version for found in distributions(name="openvino-genai", path=sites)}
    processor, kernels = torch.cpu.get_capabilities()["cpu_name"], select_backend(torch.device("cpu")).detail
    return {"processor": processor, "threads": torch.get_num_threads(), "kernels": kernels, "versions": versions}


def merge(path: Path, entry: dict[str, object]) -> None:
    entries = json.loads(path.read_text()) if path.exists() else []
    by_key = {(list(PARTS).index(x["part"]), list(MODELS).index(x["model"])): x for x in (*entries, entry)}
    partial = path.with_suffix(".part")
    partial.write_text("[\n" + ",\n".join(json.dumps(by_key[key]) for key in sorted(by_key)) + "\n]\n")
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}; or page, to time nothing"
    )
    parser.add_argument("--model", action="append", choices=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=DOCS, help="for the results, the chart and the page")
    arguments = parser.parse_args()
    if set(arguments.parts) - {*PARTS, "page"} or arguments.rounds < 1:
        parser.error(f"Choose parts from {', '.join(PARTS)} and page, and at least one round.")
    if "OMP_WAIT_POLICY" in os.environ:
        print("OMP_WAIT_POLICY is set, which changes the speed of zoo and of llama.cpp.")
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    results, machine = arguments.folder / "performance.json", describe_machine()
    for model in arguments.model or MODELS:
        with Lineup(MODELS[model]) as lineup:
            for part, (measure, names) in PARTS.items():
                if part in arguments.parts and lineup.name in names:
                    start = time.perf_counter()
                    found = measure(lineup, arguments.rounds)
                    lineup.check_fused()
                    print(f"{model}, {part} ({time.perf_counter() - start:.0f} s)")
                    for row in found:
                        print(f"{row.ratio}  {' against '.join(row.medians)} {row.unit}", flush=True)
                    merge(results, {"part": part, "model": model, "machine": machine, "rows": list(map(asdict, found))})
    rebuild(results)


if __name__ == "__main__":
    main()
