"""Fuses the norms and gated MLPs of a model that no policy serves."""
