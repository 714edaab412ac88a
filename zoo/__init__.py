"""zoo makes a Hugging Face model fast with one call: `zoo.init_inference(model)` or `zoo.init_training(model)`."""

from zoo.errors import ZooError
from zoo.inference import init_inference
from zoo.inject.install import revert
from zoo.inject.report import report
from zoo.parallel import launch
from zoo.policies.registry import register_policy
from zoo.training.api import init_training

__all__ = ["ZooError", "init_inference", "init_training", "launch", "register_policy", "report", "revert"]
