"""Seconds that importing zoo and showing the command's help take, each in a new interpreter.

python benchmarks/startup.py
"""

import subprocess
import sys
import time
from pathlib import Path

from results import Result

ROUNDS = 5
COMMAND = Path(sys.executable).with_name("zoo")
IMPORTS = """
import time
import torch
for statement in ("import zoo", "zoo.init_inference", "zoo.init_training"):
    start = time.perf_counter()
    exec(statement)
    print(time.perf_counter() - start)
"""


def time_imports() -> list[float]:
    return list(map(float, subprocess.check_output([sys.executable, "-c", IMPORTS]).split()))


def time_help(*command: str) -> float:
    start = time.perf_counter()
    subprocess.check_output([COMMAND, *command, "--help"])
    return time.perf_counter() - start


def main() -> None:
    time_imports()  # compiles the modules, and reads them into the page cache
    bare, inference, training = map(list, zip(*(time_imports() for _ in range(ROUNDS)), strict=True))
    print(f"Seconds, median of {ROUNDS}")
    print(Result("import zoo, after torch", bare, 0.3, at_most=True))
    print(Result("then zoo.init_inference's imports", inference))
    print(Result("then zoo.init_training's imports", training))
    for command in ([], ["generate"], ["train"], ["plan"], ["convert"], ["bench"], ["doctor"]):
        seconds = [time_help(*command) for _ in range(ROUNDS)]
        print(Result(" ".join(["zoo", *command, "--help"]), seconds, 0.5, at_most=True))


if __name__ == "__main__":
    main()
