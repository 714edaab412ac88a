"""Weights as small integers with one scale for each group of a row."""

from zoo.ops.quantized.codes import GROUP, PANEL, WIDTHS, Rows
from zoo.ops.quantized.rounding import exact_products
from zoo.ops.quantized.tensor import Quantized, memory_of

__all__ = ["GROUP", "PANEL", "WIDTHS", "Quantized", "Rows", "exact_products", "memory_of"]
