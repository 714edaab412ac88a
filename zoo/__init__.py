"""zoo makes a Hugging Face model fast with one call: `zoo.init_inference(model)`."""

from zoo.errors import ZooError
from zoo.inference import init_inference
from zoo.inject.install import revert
from zoo.inject.report import report
from zoo.policies.registry import register_policy

__all__ = ["ZooError", "init_inference", "register_policy", "report", "revert"]
