"""`zoo plan`'s memory beside that of real runs on CPU ranks, and what sequence parallelism saves.

python benchmarks/planning.py [--only plan|sequence] [--cases WORD ...] [--layers N] [--tokens N]

Memory is the resident set, as Linux counts it, so the machine need not be quiet.
"""

import argparse
import gc
import re
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from model_state import live_bytes
from results import Result

import zoo
from zoo.ops.cpu.memory import return_freed_memory
from zoo.parallel import Ranks
from zoo.parallel.layout import Sizes
from zoo.planning.job import CPU, Choice, Job
from zoo.planning.search import estimate
from zoo.planning.shapes import Shapes, read_model

# Each sequence has 256 tokens, so weights and their state fill the memory. In the narrow model activations do.
TOKENS = {"narrow LLaMA": 1024}
NARROW = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "vocab_size": 4096}
WIDE = {"hidden_size": 1024, "num_attention_heads": 16, "vocab_size": 16384, "tie_word_embeddings": False}
MODELS = {
    "GPT-2": hf.GPT2Config(n_embd=1024, n_head=16, n_layer=6, vocab_size=16384, bos_token_id=0, eos_token_id=0),
    "LLaMA": hf.LlamaConfig(**WIDE, num_key_value_heads=4, intermediate_size=2816, num_hidden_layers=6),
    "Mixtral": hf.MixtralConfig(**WIDE, num_key_value_heads=4, intermediate_size=1024, num_hidden_layers=3),
    "narrow LLaMA": hf.LlamaConfig(**NARROW, num_hidden_layers=12),
}
HALF, FLOAT = torch.bfloat16, torch.float32
CASES = [  # model, ranks, sequences in a step, type, layout
    ("GPT-2", 1, 2, FLOAT, Choice(Sizes(), 0, 1, 2)),
    ("LLaMA", 1, 2, HALF, Choice(Sizes(), 0, 1, 1)),
    ("Mixtral", 1, 1, HALF, Choice(Sizes(), 0, 1, 1)),
    ("narrow LLaMA", 1, 6, FLOAT, Choice(Sizes(), 0, 1, 6)),
    ("GPT-2", 2, 2, HALF, Choice(Sizes(), 0, 1, 1)),
    ("LLaMA", 2, 2, HALF, Choice(Sizes(), 1, 2, 1)),
    ("GPT-2", 2, 2, HALF, Choice(Sizes(), 2, 2, 1)),
    ("LLaMA", 2, 2, HALF, Choice(Sizes(), 3, 2, 1, "full")),
    ("Mixtral", 2, 2, HALF, Choice(Sizes(), 3, 2, 1)),
    ("GPT-2", 2, 2, FLOAT, Choice(Sizes(tp=2), 0, 1, 2)),
    ("LLaMA", 2, 2, FLOAT, Choice(Sizes(sp=2), 2, 2, 2, "selective")),
    ("LLaMA", 2, 2, HALF, Choice(Sizes(pp=2), 0, 1, 1)),
    ("Mixtral", 2, 2, HALF, Choice(Sizes(ep=2), 2, 2, 1)),
]


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def start_peak() -> int:
    """Gives freed memory back and forgets the peak so far. Returns what is left."""
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def random_batch(engine: Any, rows: int, tokens: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(engine.dp_rank)
    ids = torch.randint(engine.config.vocab_size, (rows, tokens), generator=generator)
    return {"input_ids": ids, "labels": ids}


def two_steps(folder: str, config: dict[str, Any], tokens: int) -> tuple[int, int, int]:
    """The resident set's peak, its size before the model, and the most that was allocated beyond what was then."""
    hf.logging.disable_progress_bar()
    before, samples, done = start_peak(), [live_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(2e-3):
            samples.append(live_bytes())

    engine = zoo.init_training(folder, config, strict=True, verify=False)
    batch = random_batch(engine, config["train_batch_size"] // engine.dp_size, tokens)
    engine.train_step(batch)  # only the next step has the optimizer's state throughout
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    engine.train_step(batch)
    done.set(), watcher.join()
    assert not zoo.report(engine).fallbacks
    return resident("VmHWM"), before, max(samples) - samples[0]


def planned(folder: Path, words: list[str]) -> None:
    print(f"{'':<72}{'GB a rank':>14}{'error':>8}{'no process':>12}{'tensors':>9}")
    errors = []
    for name, size, rows, dtype, choice in CASES:
        title = f"{name}, {size} rank{'s' * (size > 1)}, {str(dtype)[6:]}, {choice}"
        if words and not any(word in title for word in words):
            continue
        if not (saved := folder / name).exists():
            hf.AutoModelForCausalLM.from_config(MODELS[name], dtype=HALF).save_pretrained(saved)
        tokens = TOKENS.get(name, 256)
        job, shapes = Job(CPU, size, size, tokens, rows, dtype), Shapes(read_model(str(saved)))
        memory = estimate(shapes, shapes.parts(choice.sizes), choice, job).memory
        with closing(Ranks(size)) as ranks:  # new ones, as a process stays larger after an earlier case
            peaks, befores, lives = zip(*ranks.run(two_steps, str(saved), choice.config(job), tokens), strict=True)
        peak, own = max(peaks), memory.total - memory.process
        ratios = memory.total / peak, own / (peak - befores[peaks.index(peak)]), (own - memory.allocator) / max(lives)
        errors.append(error := [ratio - 1 for ratio in ratios])
        figures = f"{memory.total / 1e9:.2f} for {peak / 1e9:.2f}"
        print(f"{title:<72}{figures:>14}{error[0]:>+8.1%}{error[1]:>+12.1%}{error[2]:>+9.1%}", flush=True)
    names = "largest error, %", "without the process, %", "of live tensors alone, %"
    for name, column, target in zip(names, zip(*errors, strict=True), (15, None, None), strict=False):
        print(Result(name, [100 * max(map(abs, column))], target, at_most=True))


def growth(folder: str, sp_size: int, tokens: int) -> tuple[int, int]:
    """How far the peak rises in a forward and a backward pass of 16 tokens, and of all. Gradients exist before."""
    hf.logging.disable_progress_bar()
    options = {"sp_size": sp_size, "zero_stage": 0, "gradient_accumulation_steps": 9}
    engine, found = zoo.init_training(folder, strict=True, verify=False, **options), []
    for count in (16, 16, tokens):
        batch, before = random_batch(engine, 1, count), start_peak()
        engine.backward(engine(**batch).loss)
        engine.step()
        found.append(resident("VmHWM") - before)
    assert not zoo.report(engine).fallbacks
    return found[1], found[2]


def sequence(folder: Path, ranks: dict[int, Ranks], layers: int, tokens: int) -> None:
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(**shape, num_hidden_layers=layers, vocab_size=49152, tie_word_embeddings=True)
    hf.LlamaForCausalLM(config).save_pretrained(saved := str(folder / "SmolLM2"))
    print(f"SmolLM2-135M's shape with {layers} layers, float32, one sequence of {tokens} tokens")
    (short, long), *_ = ranks[1].run(growth, saved, 1, tokens)
    for rank, (own_short, own_long) in enumerate(ranks[2].run(growth, saved, 2, tokens)):
        print(f"  rank {rank} of 2 grows by {own_long / 1e6:.0f} MB, and by {own_short / 1e6:.0f} for 16 tokens")
        print(Result("activations over one rank's", [(own_long - own_short) / (long - short)], 0.6, at_most=True))
    print(f"  one rank grows by {long / 1e6:.0f} MB, and by {short / 1e6:.0f} for 16 tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["plan", "sequence"])
    parser.add_argument("--cases", nargs="*", default=[], help="those whose line has one of these words")
    parser.add_argument("--layers", type=int, default=30, help="for the sequence")
    parser.add_argument("--tokens", type=int, default=2048, help="of the sequence")
    options = parser.parse_args()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "sequence":
            planned(Path(folder), options.cases)
        if options.only != "plan":
            with closing(Ranks(1)) as one, closing(Ranks(2)) as two:
                sequence(Path(folder), {1: one, 2: two}, options.layers, options.tokens)


if __name__ == "__main__":
    main()
