"""Policies for models that are fused block by block, and the kinds of block that they share."""
