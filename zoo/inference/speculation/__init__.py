"""Speculative decoding: something cheap guesses the next tokens, and one step of the model checks them all."""

from zoo.inference.speculation.cursor import Cursor
from zoo.inference.speculation.loop import SpeculativeLoop
from zoo.inference.speculation.options import read_drafting

__all__ = ["Cursor", "SpeculativeLoop", "read_drafting"]
