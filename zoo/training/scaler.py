"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

from typing import Any

from zoo.errors import NumericalError
from zoo.training.config import LossScaling


class LossScaler:
    """Halves the scale on overflows and doubles it after a window without one, on the same steps as DeepSpeed."""

    def __init__(self, settings: LossScaling | None) -> None:
        self._settings = settings or LossScaling(static=1.0)
        self.dynamic = self._settings.static is None
        self.scale: float = self._settings.static or self._settings.initial
        self._clean_steps = 0
        self._overflows = 0  # those that hysteresis has forgiven

    def update(self, overflow: bool) -> None:
        """Call once for each optimizer step, skipped or not."""
        if not self.dynamic:
            return
        settings = self._settings
        if not overflow:
            grow = self._clean_steps > 0 and self._clean_steps % settings.window == 0
            if grow:
                self.scale *= 2
            if grow or settings.consecutive_hysteresis:
                self._overflows = 0
        elif self._overflows + 1 < settings.hysteresis:
            self._overflows += 1
        elif self.scale == settings.minimum:
            raise NumericalError(
                f"Gradients overflow float16 even at the lowest loss scale, {self.scale:g}. Train in bfloat16, "
                "lower the learning rate, or check the data for NaN."
            )
        else:
            self.scale = max(self.scale / 2, settings.minimum)
        self._clean_steps = 0 if overflow else self._clean_steps + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "dynamic": self.dynamic,
            "scale": self.scale,
            "clean_steps": self._clean_steps,
            "overflows": self._overflows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only a dynamic scale carries over, and only to a dynamic run: a bfloat16 run's 1.0 would underflow."""
        if self.dynamic and state.get("dynamic"):
            self.scale, self._clean_steps, self._overflows = state["scale"], state["clean_steps"], state["overflows"]
        else:
            self.scale, self._clean_steps, self._overflows = self._settings.static or self._settings.initial, 0, 0
