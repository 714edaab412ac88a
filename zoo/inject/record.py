"""What injection notes about a model: the flags that it changes, and what it left unfused."""

from dataclasses import dataclass, field

import torch
from torch import nn

from zoo.inject.match import join

RECORD = "_zoo_record"  # on the module that the user passed, or on each component of a pipeline


@dataclass
class Record:
    """What to report, and what `revert` restores."""

    training: dict[str, bool]  # by module path
    trainable: dict[str, bool]  # by parameter name
    backend: str = "reference"
    skipped: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "Record":
        return cls(
            {path: module.training for path, module in model.named_modules()},
            {name: parameter.requires_grad for name, parameter in model.named_parameters()},
        )

    @classmethod
    def before_injection(cls, model: nn.Module) -> "Record":
        """Looks through earlier injections of the model or of its parts."""
        record = cls.of(model)
        for path, module in model.named_modules():
            if (earlier := vars(module).get(RECORD)) and earlier.fits(module):
                for flags, older in ((record.training, earlier.training), (record.trainable, earlier.trainable)):
                    flags.update((join(path, name), flag) for name, flag in older.items() if join(path, name) in flags)
        return record

    def fits(self, model: nn.Module) -> bool:
        """Not once parameters have been added, as by an adapter: whoever added them has set the flags since."""
        return all(name in self.trainable for name, _ in model.named_parameters())

    def restore(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            module.training = self.training.get(path, module.training)
        for name, parameter in model.named_parameters():
            if self.trainable[name]:
                with torch.inference_mode(parameter.is_inference()):
                    parameter.requires_grad_(True)
