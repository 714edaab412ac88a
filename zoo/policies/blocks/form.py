"""A policy names a model's classes and the forms of its blocks. A form says all about one class of block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from zoo.errors import UnsupportedError
from zoo.ops.diffusion import DiffusionOps, Packing
from zoo.policies.blocks.reader import BlockReader
from zoo.policies.blocks.sharding import Chain

Noise = Callable[..., Tensor]  # random numbers of a shape


@dataclass(frozen=True)
class Run:
    """What a block's call runs on."""

    ops: DiffusionOps
    dtype: torch.dtype
    casts: bool  # under autocast. Otherwise an input of another type is the original code's to refuse
    packing: Packing | None = None  # if the call skips its padding

    def checked(self, x: Any, *ndims: int) -> Tensor:
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested:
            raise UnsupportedError(f"an input is a {type(x).__name__}, not a dense tensor")
        if (ndims and x.ndim not in ndims) or not x.numel():
            raise UnsupportedError(f"an input has the shape {tuple(x.shape)}")
        if x.dtype != self.dtype and not self.casts:
            raise UnsupportedError(f"the inputs are of {x.dtype} and of {self.dtype}")
        return x

    def tokens(self, x: Any, *ndims: int) -> Tensor:
        return self.checked(x, *ndims).to(self.dtype).contiguous()

    def image(self, x: Any) -> Tensor:
        return self.checked(x, 4).permute(0, 2, 3, 1).to(self.dtype).contiguous()


class Form:
    """Reads a block as it stands, by default for each call. Raises UnsupportedError for what it does not fuse.

    `forward` takes a `Run`, and then the arguments of the block's own `forward`.
    """

    block: ClassVar[str]  # the class's name
    is_reusable: ClassVar[bool] = False  # a call leaves it as it is, so it serves for as long as the model is unchanged
    probed_rows: ClassVar[int | None] = None  # of each weight, if fewer do as well
    mixes_types: ClassVar[bool] = False  # its input and weights may differ in type, which it checks itself
    container: Any
    forward: Callable[..., Any]

    def __init__(self, read: BlockReader) -> None:
        raise NotImplementedError

    @staticmethod
    def example(block: Any, noise: Noise) -> dict[str, Any]:
        """Small arguments for the probe."""
        raise NotImplementedError

    @staticmethod
    def simplify(copy: Any) -> None:
        """Takes what the container only calls out of the probe's copy of a block."""

    @staticmethod
    def stacks(block: Any) -> Sequence[Sequence[nn.Module]]:
        """Linear layers that read the same input, and so gain from lying side by side."""
        return ()

    @staticmethod
    def chains(read: BlockReader) -> Sequence[Chain]:
        """What may be split over ranks. The blocks within this one speak for themselves."""
        return ()


class BlockPolicy:
    model_types: ClassVar[tuple[str, ...]] = ()  # of transformers, for tables and tests. Models are found by class
    classes: ClassVar[tuple[str, ...]]  # of diffusers or transformers, by name
    forms: ClassVar[tuple[type[Form], ...]]
    entries: ClassVar[tuple[str, ...]] = ("",)  # the modules whose blocks are fused, and whose calls are replayed
    splits: ClassVar[bool] = False  # over ranks, by its forms' chains
    methods: ClassVar[tuple[str, ...]] = ("forward",)  # by which users call the model
    shared: ClassVar[tuple[str, ...]] = ()  # blocks whose weights the model also uses outside of them
    prompt: ClassVar[str | None] = None  # the argument that stays the same from step to step
    # Arguments that may be numbers, and the type of tensor that the model makes of each kind of number.
    numbers: ClassVar[dict[str, dict[type, torch.dtype]]] = {}
    skips_padding: ClassVar[str | None] = None  # the method that may, going by its `attention_mask`

    @staticmethod
    def refusal(model: Any) -> str | None:
        """Why the whole model runs its original code, as it is set up."""
        return None

    @staticmethod
    def read_tokens(model: Any, arguments: Mapping[str, Any], real: Tensor, masks_outputs: bool) -> Tensor | None:
        """The positions that count even if they are padding, as booleans that broadcast to `real`. None for all.

        `masks_outputs` says that the caller ignores the padded positions of results that have one for each token.
        """
        return None


def refuse_extras(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if args or kwargs:
        raise UnsupportedError(f"a block was given {next(iter(kwargs), 'an unknown argument')}")
