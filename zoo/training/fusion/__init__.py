"""Finds what can train on fused kernels, proves it, and puts it in the place of the original code."""
