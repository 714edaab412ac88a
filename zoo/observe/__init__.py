"""Measuring the machine and the model."""
