"""`zoo.Trainer`: transformers' loop, on zoo's engine."""

from zoo.trainer.seq2seq import Seq2SeqTrainer
from zoo.trainer.trainer import Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
