"""The fused ops. Native code knows these, and never an architecture."""

from zoo.ops.abi import DTYPES
from zoo.ops.backends import REFERENCE, Backend, select_backend, using
from zoo.ops.fused import advance, attention, embed, linear, norm, qkv, rope_table, sample
from zoo.ops.state import CacheLayout, CacheView, SampleSettings, SampleState
from zoo.ops.weights import QKV, Activation, Heads, Linear, Norm, Scoring

__all__ = [
    "DTYPES",
    "QKV",
    "REFERENCE",
    "Activation",
    "Backend",
    "CacheLayout",
    "CacheView",
    "Heads",
    "Linear",
    "Norm",
    "SampleSettings",
    "SampleState",
    "Scoring",
    "advance",
    "attention",
    "embed",
    "linear",
    "norm",
    "qkv",
    "rope_table",
    "sample",
    "select_backend",
    "using",
]
