"""`engine.generate`: the fused, replayed inference path, on a twin of the model that takes its weights each time."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from zoo import compat
from zoo.compat import lora
from zoo.compat.copies import has_inference_hooks
from zoo.errors import UnsupportedError
from zoo.inference.api import init_inference, inject_parts
from zoo.inject.install import STRICT_ADVICE, TRAINING
from zoo.inject.match import find_matches
from zoo.inject.origin import LIBRARIES, has_method_from, own_packages, policy_of
from zoo.inject.report import report
from zoo.inject.watch import is_patched
from zoo.training.fusion.state import Training
from zoo.training.parallel.partners import Partners
from zoo.training.twin import Outline, Twin
from zoo.training.zero import Replicas

# Autocast lets the trained model take these in float32, which is how its own layers make them. The twin has none.
ACTIVATIONS = ("inputs_embeds", "decoder_inputs_embeds", "encoder_outputs")


class Generation:
    def __init__(self, zero: Replicas, dtype: torch.dtype) -> None:
        self._zero, self._dtype, self._device = zero, dtype, zero.world.device
        self._partners = Partners(zero.layout)
        self._twin: Twin | None = None
        self._counted = Counter[str]()  # the twin's slow paths that the engine's report has
        self._in_use = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Generation, (self._zero, self._dtype)  # a copy of the engine has no use for the twin

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module: Any = self._zero.model
        own_generate, training, partners = module.generate, vars(module).get(TRAINING), self._partners
        if _hands_keywords_to_transformers(module):
            # It would have all ranks exchange a flag for each token. Those of one dp_rank may stop when they like.
            kwargs = kwargs | {"synced_gpus": False}
        if partners.need_all_ranks:
            self._zero.meet()
        partners.require_same_call(args, kwargs, getattr(module, "generation_config", None))
        if training is not None:  # or the user has reverted the model, or injected it for inference
            with ExitStack() as stack:
                stack.enter_context(torch.autocast(self._device.type, enabled=False))
                try:
                    twin = stack.enter_context(self._current_twin(training, kwargs))
                except UnsupportedError as reason:
                    if partners.need_all_ranks:
                        raise UnsupportedError(
                            f"With pp_size or ep_size no rank has the whole model, so generate needs its fused copy, "
                            f"but {reason}. Change that, or generate from what engine.save_pretrained writes."
                        ) from None
                    training.count(f"generate is not fused: {reason}")
                else:
                    given = {name: kwargs[name] for name in ACTIVATIONS if name in kwargs}
                    with partners.generating(twin):
                        return twin.generate(*args, **kwargs | compat.map_tensors(self._in_compute_type, given))
        with self._zero.whole(), partners.generating(module):
            return own_generate(*args, **kwargs)

    def _in_compute_type(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    @contextmanager
    def _current_twin(self, training: Training, kwargs: dict[str, Any]) -> Iterator[Any]:
        """A refusal is not remembered: its cause may be any setting or weight, and may be gone by the next call."""
        module, team = self._zero.model, self._partners.team()
        with ExitStack() as stack:
            with self._partners.refusing_together(), torch.inference_mode(False):  # later calls write to the weights
                _require_plain(model := lora.base_model(module), kwargs)
                if is_patched(module, "generate"):  # on PEFT's wrapper
                    raise UnsupportedError("the generate of the model was replaced")
                outline = Outline(model, self._dtype, self._zero)
                if not self._in_use.acquire(blocking=False):
                    raise UnsupportedError("another call of it is running")
                stack.callback(self._in_use.release)
                outline.require_room(self._device)
                twin = self._twin if self._twin and self._twin.key == outline.key else Twin(outline, self._device, team)
                stack.enter_context(twin.holding_memory())
            with self._partners.refusing_together(), torch.inference_mode(False):
                twin.refresh(outline, self._zero)
                twin.model.generation_config = module.generation_config  # a PEFT model may have its own
            with self._partners.refusing_together(), torch.inference_mode(False):
                if twin is not self._twin:
                    self._twin, self._counted = None, Counter()
                    self._inject(twin)
            self._twin = twin
            try:
                yield twin.model
            finally:
                self._add_to_report(twin, training)

    def _inject(self, twin: Twin) -> None:
        try:
            if twin.team is None:
                init_inference(twin.model, device=self._device, strict=True)
            else:
                inject_parts(twin.model, twin.team, self._device)
        except UnsupportedError as error:
            raise UnsupportedError(str(error).partition(f".{STRICT_ADVICE}")[0]) from None

    def _add_to_report(self, twin: Twin, training: Training) -> None:
        found = report(twin.model)
        training.report.graph = found.graph
        for reason in (Counter(found.fallbacks) - self._counted).elements():
            training.count(reason)
        self._counted = Counter(found.fallbacks)
        if found.skipped:  # it would remember a failed probe, though the weights change under it
            self._twin = None


def _hands_keywords_to_transformers(module: nn.Module) -> bool:
    model = module.get_base_model() if lora.is_peft_model(module) else module  # type: ignore[operator]
    has_usual = isinstance(model, GenerationMixin) and has_method_from(model, "generate")
    return has_usual and not any(is_patched(each, "generate") for each in (module, model))


def _require_plain(model: nn.Module, kwargs: dict[str, Any]) -> None:
    """Raises UnsupportedError if someone's code expects to see the trained modules run."""
    if not isinstance(model, GenerationMixin) or not any(find_matches(model, {})):
        raise UnsupportedError(f"no policy knows {type(model).__name__}")
    packages = own_packages(policy(model.config)) if (policy := policy_of(model)) else LIBRARIES
    for method in ("forward", "generate", *compat.STEP_METHODS):
        if not has_method_from(model, method, packages):
            raise UnsupportedError(f"the model has its own {method}")
    if mode := compat.intercepting_mode():
        raise UnsupportedError(mode)
    if "adapter_names" in kwargs:
        raise UnsupportedError("the rows have different adapters")
    for path, module in model.named_modules():
        if has_inference_hooks(module):
            raise UnsupportedError(f"a hook is set on {path or 'the model'}")
        for name, value in vars(module).items():
            if callable(value) and inspect.isfunction(getattr(type(module), name, None)) and is_patched(module, name):
                raise UnsupportedError(f"the {name} of {path or 'the model'} was replaced")
