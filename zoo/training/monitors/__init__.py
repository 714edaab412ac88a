"""Sends a run's figures to TensorBoard, CSV files, Weights & Biases and Comet."""
