"""The fused ops. Native code knows these, and never an architecture."""

from zoo.ops.abi import DTYPES
from zoo.ops.backends import REFERENCE, Backend, select_backend, summing_backend, using
from zoo.ops.fused import advance, all_reduce, attention, embed, experts, linear, norm, qkv, rope_table, rotate, sample
from zoo.ops.state import CacheLayout, CacheView, SampleSettings, SampleState
from zoo.ops.team import Team
from zoo.ops.weights import QKV, Activation, Experts, HeadNorms, Heads, LearnedBias, Linear, Norm, Scoring

__all__ = [
    "DTYPES",
    "QKV",
    "REFERENCE",
    "Activation",
    "Backend",
    "CacheLayout",
    "CacheView",
    "Experts",
    "HeadNorms",
    "Heads",
    "LearnedBias",
    "Linear",
    "Norm",
    "SampleSettings",
    "SampleState",
    "Scoring",
    "Team",
    "advance",
    "all_reduce",
    "attention",
    "embed",
    "experts",
    "linear",
    "norm",
    "qkv",
    "rope_table",
    "rotate",
    "sample",
    "select_backend",
    "summing_backend",
    "using",
]
