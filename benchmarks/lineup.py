"""One model as zoo and its peers run it. The peers' copies are converted once, and kept in build/peers."""

import functools
import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import llama_cpp
import openvino_peer
import torch
import transformers as hf
from llama_cpp_peer import LlamaCpp, quantize_gguf, write_gguf
from openvino_peer import OpenVino
from texts import passages
from torch import Tensor
from transformers.initialization import no_init_weights

import zoo

CACHE = Path(__file__).parents[1] / "build/peers"
QUANTIZED_DTYPE = torch.float16  # of activations and the cache, which llama.cpp keeps in float16 too
# What each peer calls zoo's precisions.
GGUF_TYPES = {"bf16": ("BF16", "F16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}
OPENVINO_FORMATS = {"bf16": "fp16", "int8": "int8"}
LARGE = "Llama-3.2-1B's shape"
LARGE_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LARGE_SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}


def random_llama(sizes: dict[str, Any]) -> Any:
    """Drawing a billion numbers takes a minute, so all matrices are cut from one run of them, of a prime length."""
    with no_init_weights():
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.tie_weights()
    generator = torch.Generator().manual_seed(0)
    pool, size = (0.02 * torch.randn(2_000_000, generator=generator)).bfloat16(), 1_000_003
    for matrix in (weight.detach() for weight in model.parameters() if weight.ndim == 2):
        for piece in matrix.view(-1).split(size):
            piece.copy_(pool[int(torch.randint(len(pool) - size, (), generator=generator)) :][: len(piece)])
    return model.eval()


def made_once(path: Path, make: Callable[[Path], None]) -> Path:
    if not path.exists():
        partial = path.with_name(f"partial-{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


class Lineup(ExitStack):
    """Loads each contender when it is first asked for, and checks that a peer runs the same model."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.folder = name, CACHE / "".join(c if c.isalnum() else "-" for c in name)
        self._fused: dict[str, Any] = {}
        self._openvino: dict[str, list[OpenVino]] = {}

    @functools.cached_property
    def plain(self) -> Any:
        if self.name == LARGE:
            return random_llama(LARGE_SIZES)
        return hf.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).requires_grad_(False)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return hf.AutoTokenizer.from_pretrained(self.name)

    def zoo(self, precision: str) -> Any:
        if precision not in self._fused:
            options = {"dtype": "bf16"} if precision == "bf16" else {"dtype": QUANTIZED_DTYPE, "quantize": precision}
            source = self.name if self.name != LARGE else random_llama(LARGE_SIZES)
            self._fused[precision] = zoo.init_inference(source, device="cpu", strict=True, **options)
        return self._fused[precision]

    def check_fused(self) -> None:
        for model in self._fused.values():
            assert not zoo.report(model).fallbacks, zoo.report(model)

    def gguf(self, kind: str) -> Path:
        def make(path: Path) -> None:
            if dtype := {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}.get(kind):
                write_gguf(self.plain, path, dtype)
            else:  # from weights that have not been rounded before
                quantize_gguf(self.gguf("BF16" if self.name == LARGE else "F32"), path, kind)

        return made_once(self.folder / f"llama.cpp-{llama_cpp.__version__}" / f"{kind}.gguf", make)

    def llama_cpp(self, precision: str, stack: ExitStack, **sizes: int) -> list[LlamaCpp]:
        """With and without flash attention, in each type of that width. They last as long as `stack`."""
        paths = [self.gguf(kind) for kind in GGUF_TYPES[precision]]
        peers = [stack.enter_context(closing(LlamaCpp(p, flash, **sizes))) for p in paths for flash in (False, True)]
        tokens, expected = self._sample
        for peer in peers:
            found = peer.logits(tokens)
            agreement = torch.cosine_similarity(found - found.mean(1, True), expected - expected.mean(1, True)).mean()
            assert agreement > (0.8 if precision == "int4" else 0.98), f"llama.cpp runs another model: {agreement}"
        return peers

    def openvino(self, precision: str) -> list[OpenVino]:
        """With each of its kinds of attention."""
        if precision not in self._openvino:
            export = functools.partial(openvino_peer.export, self.name, weight_format=OPENVINO_FORMATS[precision])
            folder = made_once(self.folder / f"openvino-{OPENVINO_FORMATS[precision]}", export)
            peers = [self.enter_context(closing(OpenVino(folder, kind))) for kind in openvino_peer.ATTENTIONS]
            for peer in peers:  # it shows no logits
                shortfall = self.shortfall(self._sample[0], peer.generate(self._sample[0], 8)).mean()
                assert shortfall < 0.25, f"OpenVINO runs another model: {shortfall}"
            self._openvino[precision] = peers
        return self._openvino[precision]

    def shortfall(self, prompt: list[int], answer: list[int]) -> Tensor:
        """How far each token's logit lies below the best, in the plain model."""
        logits = self.plain(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :]
        return logits.amax(1) - logits[range(len(answer)), answer]

    @functools.cached_property
    def _sample(self) -> tuple[list[int], Tensor]:
        """A few tokens and their logits. torch may be very slow in bfloat16, so zoo stands in for the large model."""
        is_large = self.name == LARGE
        tokens = torch.arange(1000, 1004)[None] if is_large else passages(self.tokenizer)[:1, :24]
        return tokens[0].tolist(), (self.zoo("bf16") if is_large else self.plain)(tokens).logits[0].float()
