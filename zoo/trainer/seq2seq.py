"""transformers' evaluation by generating, on the engine."""

from typing import Any

import transformers

from zoo.errors import UnsupportedError
from zoo.trainer.trainer import Trainer


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` on zoo's engine. It takes `zoo_config`, as `zoo.Trainer` does."""

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._generates:
            return super().prediction_step(model, inputs, *args, **kwargs)
        # transformers calls `self.model.generate`, which would neither gather the weights nor use the compute type.
        module, self.model = self.model, model
        try:
            return super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.model = module

    @property
    def _generates(self) -> bool:
        return getattr(self.args, "predict_with_generate", False)

    def _check(self) -> None:
        super()._check()
        if self._generates and self._sizes.pp > 1:
            raise UnsupportedError("predict_with_generate does not work with pp_size. Call trainer.engine.generate.")
