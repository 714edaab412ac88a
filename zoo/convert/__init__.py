"""Moves weights from the formats that users have to Hugging Face safetensors, or to per-rank shards."""
