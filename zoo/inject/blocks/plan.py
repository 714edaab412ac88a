"""Decides which blocks are fused, changing nothing, and then installs that."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo import compat
from zoo.compat.lora import base_of, is_adapter
from zoo.errors import UnsupportedError
from zoo.inject.blocks.entry import entry_forward, forget_recordings
from zoo.inject.blocks.forward import block_forward
from zoo.inject.blocks.kinds import PACKAGES
from zoo.inject.blocks.padding import skipping_method
from zoo.inject.blocks.probe import Read
from zoo.inject.blocks.state import BLOCK, FUSION, Block, Fusion, block_of, fusion_of
from zoo.inject.origin import package_of
from zoo.inject.placement import place
from zoo.inject.swap import Override, original_class, swap
from zoo.ops import DTYPES
from zoo.policies.blocks.form import Form
from zoo.policies.blocks.layers import ConvForm


@dataclass
class Survey:
    """By path within the model."""

    fused: dict[str, str] = field(default_factory=dict)  # the container
    skipped: dict[str, str] = field(default_factory=dict)  # the reason


class BlockPlan:
    def __init__(self, model: nn.Module, fusion: Fusion) -> None:
        self.model, self.fusion = model, fusion
        self.blocks: dict[nn.Module, Block] = {}
        forms, kinds = {form.block: form for form in fusion.policy.forms}, dict[object, int]()
        self.entries = [model.get_submodule(path) for path in fusion.policy.entries]
        for module in (module for entry in self.entries for module in entry.modules()):
            cls = original_class(module)
            if (form := forms.get(cls.__name__)) and package_of(cls.__module__) in PACKAGES:
                self.blocks[module] = Block(fusion, form, kinds.setdefault(_description(module), len(kinds)))

    def survey(self, dtype: torch.dtype | None, device: torch.device, read: Read = Tensor.detach) -> Survey:
        """Probes the blocks, in `dtype` or else in their own types."""
        if refusal := self.fusion.policy.refusal(self.model):
            return Survey(skipped={"": refusal})
        return _survey(self.model, self.blocks.get, dtype, device, read)

    def overrides(self) -> dict[nn.Module, list[Override]]:
        overrides: dict[nn.Module, list[Override]] = defaultdict(list)
        for module, block in self.blocks.items():
            if _takes_same_arguments(block.form, module):
                overrides[module].append(("forward", block_forward))
        for entry in self.entries:
            overrides[entry].append(("forward", entry_forward))
        if method := self.fusion.policy.skips_padding:
            overrides[self.model].append((method, skipping_method))
        return overrides

    def mark(self) -> None:
        for module, block in self.blocks.items():
            vars(module)[BLOCK] = block
        for module in (self.model, *self.entries):
            vars(module)[FUSION] = self.fusion

    def install(self) -> None:
        """For inference."""
        overrides = self.overrides()
        overrides[self.model].append(("_apply", replacing_apply))
        for module, methods in overrides.items():
            swap(module, tuple(methods))
        self.mark()
        place_blocks(self.model, huge_pages=True)


def survey(model: nn.Module) -> Survey:
    """Of a model that is fused, as it stands now."""
    if refusal := vars(model)[FUSION].policy.refusal(model):
        return Survey(skipped={"": refusal})
    return _survey(model, block_of, None, None, Tensor.detach)


def _survey(
    model: nn.Module,
    find: Callable[[nn.Module], Block | None],
    dtype: torch.dtype | None,
    device: torch.device | None,
    read: Read,
) -> Survey:
    result, bypassed = Survey(), set[nn.Module]()
    for path, module in model.named_modules():
        if (block := find(module)) is None or module in bypassed:
            continue
        try:
            if not _takes_same_arguments(block.form, module):
                raise UnsupportedError(f"{block.form.block} takes other arguments in this release")
            form, reader = block.read(module)
            weight = next(iter(reader.weights), None)  # none if its layers all have adapters
            if dtype and device:
                block.fusion.prove(block, module, dtype, device, read)
            elif weight is not None and not weight.is_meta:
                block.fusion.prove(block, module, weight.dtype, weight.device)
        except UnsupportedError as error:
            result.skipped[path] = str(error)
        else:
            result.fused[path] = type(form.container).__name__
            bypassed.update(reader.bypassed)
            for inner in filter(None, map(find, reader.bypassed)):
                inner.within = block
    return result


def replacing_apply(original: Callable[..., Any], model: nn.Module, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """After a cast or a move, the weights are laid out again, and no recording holds on to the old ones."""
    if (fusion := fusion_of(model)) is None:
        return original(model, fn, *args, **kwargs)
    # sentence-transformers moves a model to where it is at each call, which must not cost it its graphs.
    sample, before = next(model.parameters(), torch.empty(0)).new_empty(0), _memory(model)
    if is_changing := fn(sample) is not sample:
        forget_recordings(model)
    fusion.is_offloaded = compat.is_offloaded(model)
    result = original(model, fn, *args, **kwargs)
    if is_changing or _memory(model) != before:
        forget_recordings(model)
        place_blocks(model, huge_pages=False)
    return result


def _memory(model: nn.Module) -> list[object]:
    return [x.data_ptr() if type(x) is nn.Parameter and x.layout == torch.strided else None for x in model.parameters()]


def place_blocks(model: nn.Module, huge_pages: bool) -> None:
    stacks: list[Sequence[nn.Module]] = []
    for module, block in _blocks(model):
        with suppress(AttributeError):  # a part was replaced
            stacks += filter(all, block.form.stacks(module))
    weights = [[getattr(base_of(layer), "weight", None) for layer in layers] for layers in stacks]
    # Adapters view and save their weights as if those were contiguous.
    adapted = {inner for module in model.modules() if is_adapter(module) for inner in module.modules()}
    place(model, huge_pages, channels_last=conv_weights(model, outside=adapted), stacks=weights)


def conv_weights(model: nn.Module, outside: Container[nn.Module] = ()) -> list[Tensor]:
    """Those that zoo may lay out with the channels last."""
    convs: Iterator[Any] = (
        module for module, block in _blocks(model) if block.form is ConvForm and not block.fusion.trains
    )
    return [conv.weight for conv in convs if conv not in outside and conv.weight.dtype in DTYPES]


def _blocks(model: nn.Module) -> Iterator[tuple[nn.Module, Block]]:
    return ((module, block) for module in model.modules() if (block := block_of(module)))


def _description(block: nn.Module) -> tuple[object, ...]:
    def of(module: nn.Module) -> tuple[object, ...]:
        settings = {
            name: value for name, value in vars(module).items() if type(value) in (bool, int, float, str, tuple)
        }
        settings.pop("layer_idx", None)  # only a cache goes by it
        shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
        return original_class(module), repr(settings), *shapes

    return tuple(map(of, block.modules()))


def _takes_same_arguments(form: type[Form], module: nn.Module) -> bool:
    return _signatures_match(form.forward, original_class(module).forward)


@functools.cache
def _signatures_match(fused: Callable[..., Any], original: Callable[..., Any]) -> bool:
    """A later release may add arguments at the end. A form refuses those when they are passed."""

    def named(function: Callable[..., Any], skipped: int) -> list[tuple[str, object]]:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
        return [(each.name, each.default) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    ours, theirs = named(fused, 2), named(original, 1)
    pairs = zip(ours, theirs, strict=False)
    return len(theirs) >= len(ours) and all(other in (own, (own[0], inspect.Parameter.empty)) for own, other in pairs)
