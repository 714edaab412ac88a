"""LLaMA's block."""

from zoo.containers.gpt2 import GPT2Container


class LlamaContainer(GPT2Container):
    """GPT-2's equations. RMSNorm, RoPE, grouped heads and the gate all come with the parts."""
