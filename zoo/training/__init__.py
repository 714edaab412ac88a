"""Training: the entry point, its config, the engine and ZeRO."""
