"""The probe for training: each fused block's output and gradients against the original's, on the same weights.

It works on float32 copies of one block at a time, so the model may be on any device, or still in its files.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from zoo.compat.experts import eagerly
from zoo.containers.training import TrainingMixture
from zoo.errors import UnsupportedError
from zoo.inject.blocks.probe import Read
from zoo.inject.swap import original_class
from zoo.inject.verify import BATCH, PADDING, POSITION_RANGE, TOKENS, hidden_of, is_clear_choice
from zoo.ops.training import Kernels
from zoo.policies.training import TrainingStack
from zoo.training.fusion.call import read_call
from zoo.training.fusion.stack import run_block, run_routed_block

TOLERANCE = 1e-4


class Difference(Exception):
    """Names the stage that differs."""


def probe(stack: TrainingStack, kernels: Kernels, device: torch.device, read: Read) -> None:
    """Raises UnsupportedError where the results differ by more than rounding explains."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
            Probe(stack, kernels, device, read).run()
    except Difference as stage:
        raise UnsupportedError(
            f"the probe found that the fused {stage} gives other results than the original"
        ) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"the probe could not run ({type(error).__name__}: {error})") from error


class Probe:
    def __init__(self, stack: TrainingStack, kernels: Kernels, device: torch.device, read: Read) -> None:
        self.stack, self.kernels, self.device, self.read = stack, kernels, device, read
        self.generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone
        self.done = 0

    def run(self) -> None:
        backbone, blocks = self.stack.reader.module, self.stack.blocks
        with self.copies(m for _, m in backbone.named_modules(memo=set(blocks))), ExitStack() as hooks:
            arguments = self.arguments(backbone)
            self.real = arguments["attention_mask"].flatten() == 1
            self.call = call = read_call(self.stack, self.kernels, arguments | {"output_attentions": False})
            self.expected_input = call.ends.enter(call.embeds, call.positions, call.context)
            self.block_copies = hooks.enter_context(ExitStack())
            for block in dict.fromkeys(blocks):
                hooks.enter_context(block.register_forward_pre_hook(self.before_block))
                hooks.enter_context(block.register_forward_hook(self.after_block, with_kwargs=True))
            hidden = original_class(backbone).forward(backbone, use_cache=False, **arguments)[0].flatten(0, 1)
            if not hidden[self.real].isfinite().all():
                raise ArithmeticError("the original model's output is not finite")
            if self.done != len(blocks):
                raise Difference("order of blocks")
            self.require_same(call.ends.leave(self.expected_input, call.context), hidden, "final norm")

    def arguments(self, backbone: nn.Module) -> dict[str, Any]:
        embedding, rotary = self.stack.ends().embedding, self.stack.rotary(self.device)
        tokens = min(TOKENS, embedding.position_limit)
        ids = torch.randint(len(embedding.tokens), (BATCH, tokens), generator=self.generator, device="cpu")
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        arguments["attention_mask"][1, : min(PADDING, tokens - 1)] = 0
        if rotary is not None and "position_ids" in inspect.signature(backbone.forward).parameters:
            step = max(
                1, min(rotary.steady_length or POSITION_RANGE, POSITION_RANGE, embedding.position_limit) // tokens
            )
            arguments["position_ids"] = torch.arange(tokens)[None] * step
        return {name: tensor.to(self.device) for name, tensor in arguments.items()}

    def before_block(self, block: nn.Module, args: Any) -> None:
        self.block_copies.enter_context(self.copies(block.modules()))

    def after_block(self, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        index, x, name = self.done, args[0], f"{self.stack.policy.blocks}.{self.done}"
        if block not in self.stack.blocks[index : index + 1]:
            raise Difference("order of blocks")
        self.require_same(self.expected_input, x.flatten(0, 1), f"path into {name}" if index else "embedding")
        counted = self.counted_rows(index, x.flatten(0, 1))[:, None]
        pull = torch.randn(len(self.real), x.shape[-1], generator=self.generator, device="cpu").to(x) * counted

        def results(forward: Callable[[Tensor], Tensor], dtype: torch.dtype = torch.float32) -> list[Tensor]:
            """What the block adds to its input, as a large residual would hide a wrong block, and the gradients."""
            with torch.enable_grad():
                leaf = x.to(dtype, copy=True).requires_grad_()
                added = (forward(leaf).flatten(0, -2) - leaf.flatten(0, 1)) * counted
                grads = torch.autograd.grad(added, [leaf, *block.parameters()], pull.to(dtype), materialize_grads=True)
            return [added.detach(), *grads]

        def original(leaf: Tensor) -> Tensor:
            rest, options = tree_map_only(
                Tensor, lambda t: t.to(leaf) if t.is_floating_point() else t, (args[1:], kwargs)
            )
            return hidden_of(block.forward(leaf, *rest, **options))

        ours = results(lambda leaf: run_block(self.stack, index, self.call.context, leaf.flatten(0, 1)))
        theirs = results(original)
        if not distance(ours, theirs) <= 1:
            # Some real blocks amplify rounding. The original, run in a wider type, shows how much.
            with self.copies(block.modules(), torch.float64), eagerly(block):
                exact = results(original, torch.float64)
            if not distance(ours, exact) <= 1 + 4 * distance(theirs, exact):
                raise Difference(f"block {name}")
        self.expected_input, self.done = hidden_of(output).flatten(0, 1), index + 1
        self.block_copies.close()

    def counted_rows(self, index: int, x: Tensor) -> Tensor:
        """The real ones, less a few that may rightly get other experts than in the original."""
        if not isinstance(mlp := self.stack.container(index, self.device).mlp, TrainingMixture):
            return self.real
        _, scores = run_routed_block(self.stack, index, self.call.context, x)
        clear = self.real & is_clear_choice(scores, mlp.experts.top_k, torch.float32)
        return clear if 2 * clear.sum() > self.real.sum() else self.real

    def require_same(self, found: Tensor, expected: Tensor, stage: str) -> None:
        if not distance([found[self.real]], [expected[self.real]]) <= 1:
            raise Difference(stage)

    @contextmanager
    def copies(self, modules: Iterable[nn.Module], dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """The modules in eval mode, on stand-ins for their tensors."""
        saved = [(module, module.training, dict(module._parameters), dict(module._buffers)) for module in modules]
        try:
            for module, _, parameters, buffers in saved:
                module.training = False
                for name, parameter in parameters.items():
                    if parameter is not None:
                        module._parameters[name] = nn.Parameter(self.read(parameter).to(self.device, dtype))
                module._buffers.update((name, b.to(self.device)) for name, b in buffers.items() if b is not None)
            yield
        finally:
            for module, mode, parameters, buffers in saved:
                module.training = mode
                module._parameters.update(parameters)
                module._buffers.update(buffers)


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The worst error of any tensor, in units of the tolerance."""
    sizes = torch.stack([tensor.norm() for tensor in expected])
    errors = torch.stack([torch.dist(a.to(b), b) for a, b in zip(found, expected, strict=True)])
    if len(sizes) > 2:  # a gradient may be zero but for rounding, as that of the keys' bias is
        sizes[2:].clamp_(min=sizes[2:].max() / 100)
    return float((errors / (TOLERANCE * sizes).clamp_min(1e-30)).max())
