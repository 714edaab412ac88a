"""DeepSpeed's calls, on zoo: `import zoo.deepspeed as deepspeed`. docs/migration.md lists them."""

from zoo.deepspeed import accelerator, comm, ops, refusals, utils, zero
from zoo.deepspeed.accelerator import get_accelerator
from zoo.deepspeed.comm import init_distributed
from zoo.deepspeed.engine import DeepSpeedEngine
from zoo.deepspeed.serving import InferenceEngine, init_inference
from zoo.deepspeed.training import add_config_arguments, initialize

__all__ = [
    "DeepSpeedEngine",
    "InferenceEngine",
    "accelerator",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "ops",
    "utils",
    "zero",
]
__version__ = "0.20.4+zoo"  # scripts choose their calls by it
__getattr__ = refusals.for_module(__name__)
