"""Fuses a model block by block. Its own `forward` still leads through the blocks, so all its options keep working."""
