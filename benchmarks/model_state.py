"""The most memory that a rank's weights, gradients and optimizer state take at any moment of a step."""

import ctypes
import gc
import threading
import time

import torch

import zoo


class MallocInfo(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_size_t * 10),)


def live_bytes() -> int:
    """All that glibc has handed out and not got back."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    numbers = mallinfo().numbers
    return numbers[4] + numbers[7]  # mapped, and on the heap


def model_state(name: str, stage: int) -> tuple[int, int, int]:
    """The peak bytes over a step whose activations are next to nothing, the parameters, and those gathered at once."""
    gc.collect()
    before = live_bytes()
    engine = zoo.init_training(name, zero_stage=stage, dtype="bfloat16", gradient_accumulation_steps=2, strict=True)
    ids = torch.randint(engine.config.vocab_size, (2, 4))
    engine.train_step({"input_ids": ids, "labels": ids})
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.is_set():
            samples.append(live_bytes())
            time.sleep(2e-3)

    (watcher := threading.Thread(target=watch)).start()
    engine.train_step({"input_ids": ids, "labels": ids})
    done.set(), watcher.join()
    total = sum(parameter.numel() for parameter in engine.parameters())
    blocks = [engine.get_submodule(path) for path in zoo.report(engine).fused]
    block = sum(parameter.numel() for parameter in blocks[0].parameters())
    # The embedding and head, the block that runs, and the next.
    return max(samples) - before, total, total - (len(blocks) - 2) * block
