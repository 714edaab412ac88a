"""Putting fused code into a model, keeping it in step with the model, and taking it out again."""
