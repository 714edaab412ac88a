"""OpenVINO GenAI as a peer. It stays loaded in a process of its own, and keeps its own time."""

import json
import subprocess
from pathlib import Path
from typing import Any

import torch

from zoo.observe.speed import Speed

PYTHON = Path(__file__).parents[1] / ".venv-openvino/bin/python"
WORKER = [PYTHON, Path(__file__).with_name("openvino_worker.py")]
ATTENTIONS = ("PA", "SDPA")  # its paged and its stateful pipeline


def export(name: str, folder: Path, weight_format: str) -> None:
    result = subprocess.run([*WORKER, "export", name, weight_format, folder], capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"Could not export {name} for OpenVINO:\n{result.stderr}")


class OpenVino:
    def __init__(self, folder: Path, attention: str) -> None:
        command = [*WORKER, "serve", folder, attention, str(torch.get_num_threads())]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.version = self._answer()

    def close(self) -> None:
        self._worker.communicate()

    def generate(self, prompt: list[int], new_tokens: int) -> list[int]:
        return self._ask([prompt], new_tokens)["tokens"][0]

    def time_generate(self, prompts: list[list[int]], new_tokens: int) -> Speed:
        """Pass new prompts each time: it keeps the keys and values of those that it has seen."""
        answer = self._ask(prompts, new_tokens)
        rate = len(prompts) * (new_tokens - 1) / answer["decode_seconds"] if new_tokens > 1 else 0.0
        return Speed(answer["seconds"] - answer["decode_seconds"], rate)

    def _ask(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        print(json.dumps([prompts, new_tokens]), file=self._worker.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if not (line := self._worker.stdout.readline()):
            raise RuntimeError("OpenVINO's worker has ended; its error is above.")
        return json.loads(line)
