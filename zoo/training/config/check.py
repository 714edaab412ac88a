"""Sorts a config's keys into honoured, hints, refused and unknown, and words the errors."""

import difflib
import reprlib
from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from zoo.errors import InputError, UnsupportedError, ZooError, unknown_keyword
from zoo.training.config.file import is_comment
from zoo.training.config.keys import HINTS, REFUSED
from zoo.training.config.kinds import Section
from zoo.training.config.schema import Config, Keywords
from zoo.training.config.watching import WatchKeys

S = TypeVar("S", bound=Section)


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, bool]]:
    for name, field in section.model_fields.items():
        inner = field.default_factory
        yield prefix + name, inner is not None
        if isinstance(inner, type):
            yield from _fields(inner, f"{prefix}{name}.")


HONOURED = dict(_fields(Config))  # {dotted key: whether it is a section}
KNOWN = sorted({*HONOURED, *HINTS, *REFUSED})
# Keywords of init_training and of transformers' Trainer that people put in a config.
_OTHER_NAMES = {
    "zero_stage": "zero_optimization.stage",
    "shard_size": "zero_optimization.mics_shard_size",
    "micro_batch_size": "train_micro_batch_size_per_gpu",
    "total_steps": "scheduler.params.total_num_steps",
    "dtype": "bf16.enabled",
    "learning_rate": "optimizer.params.lr",
    "max_grad_norm": "gradient_clipping",
    "gradient_checkpointing": "zoo.activation_checkpointing",
}


class Checked:
    """A valid config, with the keys that were "auto" and those that have no effect."""

    def __init__(self, raw: Mapping[str, Any], unread: Container[str] = ()) -> None:
        """The keys in `unread` count as hints."""
        self._unread = unread
        self.auto: set[str] = set()
        self.hints: list[str] = []
        self.faults: list[str] = []  # of the keys that only watch
        self._unknown: list[str] = []
        strict, watching = _modernize(raw), dict[str, Any]()
        for name in WatchKeys.model_fields:
            watching |= self._tolerate(name, strict.pop(name, None))
        self.config = _validate(Config, self._sift(strict, "") | watching)
        # After the values, since the keys of an optimizer that zoo lacks are unknown too.
        if self._unknown:
            raise InputError(" ".join(f"Unknown key {key!r}. {_advice(key)}" for key in self._unknown))

    def _tolerate(self, name: str, value: Any) -> dict[str, Any]:
        """A key that only watches may hold anything. Its unknown keys are hints, and a bad value switches it off."""
        if value is False or (isinstance(value, Mapping) and value.get("enabled") is False):
            return {}
        try:
            sifted = self._sift({name: value}, "")
            _validate(WatchKeys, sifted)
        except ZooError as error:
            is_secret = "api_key" in str(error)  # the message quotes the value
            cause = "api_key must be ASCII text, in a section such as {...}." if is_secret else error
            self.faults.append(f"{name} has no effect, as {cause}")
            sifted = {}
        self.hints += self._unknown
        self._unknown = []
        return sifted

    def _sift(self, section: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        honoured = {}
        for name, value in section.items():
            key = f"{prefix}{name}"
            if is_comment(str(name)):
                continue
            if key not in KNOWN or "." in str(name):
                self._unknown.append(key)
            elif value is None:
                continue
            elif key in HINTS or key in self._unread:
                self.hints.append(key)
            elif isinstance(value, str) and value == "auto":
                self.auto.update((key, f"{key}.enabled"))
            elif refusal := REFUSED.get(key):
                if refusal.applies(value):
                    raise UnsupportedError(
                        f"{key} asks for {refusal.feature}, which zoo does not implement, and ignoring it would "
                        f"change results. {refusal.fix}"
                    )
            elif not HONOURED[key]:
                honoured[name] = value
            elif isinstance(value, Mapping):
                honoured[name] = self._sift(value, f"{key}.")
            else:
                inner = next((each for each in HONOURED if each.startswith(f"{key}.")), None)
                fix = f"zoo.{key}" if f"zoo.{key}" in HONOURED else inner
                advice = f"Did you mean {fix!r}?" if fix else "Write an object: {...}."
                raise InputError(f"{key} is a section, so it cannot be {reprlib.repr(value)}. {advice}")
        return honoured


def check_keywords(overrides: Mapping[str, Any]) -> Keywords:
    for name in overrides:
        if name not in Keywords.model_fields:
            raise unknown_keyword("init_training", name, Keywords.model_fields)
    # None leaves the choice to the config, except that it switches offload off.
    offloads = ("offload_optimizer", "offload_params", "offload_activations")
    given = {name: "none" if value is None and name in offloads else value for name, value in overrides.items()}
    return _validate(Keywords, {name: value for name, value in given.items() if value is not None})


def _modernize(raw: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(raw)
    if "bfloat16" in config:
        if "bf16" in config:
            raise InputError("bf16 and bfloat16 are two names of one section. Keep bf16.")
        config["bf16"] = config.pop("bfloat16")
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    drop = config.get("progressive_layer_drop")
    if drop is False or (isinstance(drop, Mapping) and drop.get("enabled") in (False, None)):
        del config["progressive_layer_drop"]  # whatever else it holds
    return config


def _validate(model: type[S], values: dict[str, Any]) -> S:
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])[1:]
    if error["type"] == "missing":
        raise InputError(f"{key} is missing. Give two numbers.")
    cause = error.get("ctx", {}).get("error")
    start = f"{key} cannot be {reprlib.repr(error['input'])}."
    if isinstance(cause, ZooError):
        raise type(cause)(f"{start} {str(cause).removeprefix(start).strip()}")
    demand = str(cause or error["msg"]).replace("Input should", "It must").replace("valid tuple", "list")
    raise InputError(f"{start} {demand}.")


def _advice(key: str) -> str:
    section, _, name = key.rpartition(".")
    if key in KNOWN:
        return f"Write {name!r} inside the section {section!r}, without dots."
    if name in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[name]!r}?"

    def likeness(known: str) -> tuple[float, bool]:
        its_section, _, its_name = known.rpartition(".")
        return difflib.SequenceMatcher(None, name.lower(), its_name).ratio(), its_section == section

    best = max(KNOWN, key=likeness)
    ratio, same_section = likeness(best)
    return f"Did you mean {best!r}?" if ratio >= (0.6 if same_section else 0.75) else "Remove it."
