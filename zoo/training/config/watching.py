"""The keys that watch a run: monitors, timers and the log. They cannot change results, so none is ever refused."""

import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from zoo.training.config.kinds import Integer, Lowered, Names, Section


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) in (int, float) else value  # such as a job's number


def _ungarbled(text: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise ValueError("Save the config as UTF-8")
    return text


Text = Annotated[str, BeforeValidator(_text), AfterValidator(_ungarbled)]
Whole = Annotated[Integer, Field(ge=0)]


class Switched(Section):
    enabled: bool = False


class Files(Switched):
    output_path: Text = ""
    job_name: Text = "DeepSpeedJobName"


class Wandb(Switched):
    project: Text = "deepspeed"
    group: Text | None = None
    team: Text | None = None


class Comet(Switched):
    samples_log_interval: Whole = 100
    project: Text | None = None
    workspace: Text | None = None
    api_key: Text | None = Field(default=None, repr=False)
    experiment_name: Text | None = None
    experiment_key: Text | None = None
    online: bool | None = None
    mode: Literal["get", "create", "get_or_create"] | None = None


class FlopsProfiler(Switched):
    profile_step: Whole = 1
    module_depth: Annotated[Integer, Field(ge=-1)] = -1
    top_modules: Whole = 1
    detailed: bool = True
    output_file: Text | None = None


class CommsLogger(Switched):
    verbose: bool = False
    prof_all: bool = True
    prof_ops: Names = ()


class WatchKeys(Section):
    tensorboard: Files = Field(default_factory=Files)
    csv_monitor: Files = Field(default_factory=Files)
    wandb: Wandb = Field(default_factory=Wandb)
    comet: Comet = Field(default_factory=Comet)
    flops_profiler: FlopsProfiler = Field(default_factory=FlopsProfiler)
    comms_logger: CommsLogger = Field(default_factory=CommsLogger)
    wall_clock_breakdown: bool = False
    memory_breakdown: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], Lowered] | None = None


@dataclass(frozen=True)
class WatchSpec:
    """Ranks may differ in these, as nothing that watches takes part in an exchange."""

    monitors: dict[str, Any] = field(default_factory=dict)  # the enabled sections, by name
    flops_profiler: FlopsProfiler | None = None
    comms_logger: CommsLogger | None = None
    wall_clock_breakdown: bool = False
    memory_breakdown: bool = False
    log_level: str | None = None
    faults: tuple[str, ...] = ()  # why something that was asked for stays off

    @classmethod
    def of(cls, keys: WatchKeys, faults: list[str]) -> "WatchSpec":
        sections = {name: getattr(keys, name) for name in ("tensorboard", "csv_monitor", "wandb", "comet")}
        return cls(
            {name: section for name, section in sections.items() if section.enabled},
            keys.flops_profiler if keys.flops_profiler.enabled else None,
            keys.comms_logger if keys.comms_logger.enabled else None,
            keys.wall_clock_breakdown,
            keys.memory_breakdown,
            keys.log_level,
            tuple(faults),
        )
