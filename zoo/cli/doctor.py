"""`zoo doctor`: what is installed, and whether it works."""

import platform
import warnings
from importlib import metadata
from pathlib import Path

import torch
import transformers
import typer

from zoo.cli.options import Doctor
from zoo.errors import ZooError, ZooWarning
from zoo.inference import init_inference
from zoo.inject.report import report
from zoo.ops import select_backend
from zoo.ops.cpu import CpuBackend
from zoo.ops.cpu.library import usable_isas
from zoo.policies.registry import built_in_policies

HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# By the names that pip takes. They are looked up and not imported: some take seconds, or patch other libraries.
OPTIONAL = {
    "accelerate": "zoo.Trainer",
    "peft": "LoRA",
    "diffusers": "diffusion models",
    "flash-attn": "attention on a GPU",
    "tensorboard": "the TensorBoard monitor",
    "wandb": "the Weights & Biases monitor",
    "comet-ml": "the Comet monitor",
}


def run(given: Doctor) -> None:
    versions = [f"{name} {_version(name)}" for name in ("zoo-engine", "torch", "transformers")]
    _show("versions", ", ".join([*versions, f"Python {platform.python_version()}"]))
    for index, (name, purpose) in enumerate(OPTIONAL.items()):
        _show("" if index else "optional", f"{name} {_version(name)}, for {purpose}")
    _show("processor", f"{torch.cpu.get_capabilities().get('cpu_name', '')} ({platform.machine()})")
    _show("CPU kernels", ", ".join(usable_isas()) or "none")
    huge_pages = HUGE_PAGE_SETTING.exists() and "[never]" not in HUGE_PAGE_SETTING.read_text()
    _show("huge pages", "available" if huge_pages else "not available, which slows decoding on a CPU")
    _show("model types", ", ".join(built_in_policies()))
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    healthy = [_check(device) for device in devices]
    if not all(healthy):
        raise typer.Exit(1)


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # zoo itself too, when it runs from a checkout
        return "(not installed)"


def _check(device: torch.device) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ZooWarning)
        try:
            backend = select_backend(device)
            threads = f", {backend.threads()} threads" if isinstance(backend, CpuBackend) else ""
            _show(str(device), f"{backend.name} back end ({backend.detail}{threads})")
            failure = _self_test(device)
        except ZooError as error:
            failure = str(error)
    for message in dict.fromkeys(str(warning.message) for warning in caught if warning.category is ZooWarning):
        _show("  warning", message)
    _show("  self-test", f"FAILED: {failure}" if failure else "passed")
    return not failure


def _self_test(device: torch.device) -> str | None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=99, initializer_range=0.2, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval().to(device), torch.arange(3, 15, device=device)[None]
    expected = model.generate(prompt, max_new_tokens=8)
    init_inference(model, device=device, strict=True)
    if not torch.equal(model.generate(prompt, max_new_tokens=8), expected):
        return "a tiny LLaMA generated other tokens than in transformers"
    return next(iter(report(model).fallbacks), None)


def _show(label: str, text: str) -> None:
    print(f"{label:<14}{text}")
