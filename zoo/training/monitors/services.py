"""The monitors that send to a service: Weights & Biases and Comet."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from zoo.errors import InputError
from zoo.training.config.watching import Comet, Wandb
from zoo.training.monitors.client import PREFIX, Client, Row, precede
from zoo.training.monitors.own_random import give_own_generators

AXIS = "samples"
_started: list[Any] = []  # the open runs that zoo began. An engine joins the script's run, but not another engine's


class WandbClient(Client):
    package = "wandb"
    _starting = threading.Lock()

    def __init__(self, section: Wandb) -> None:
        self._section = section

    def load(self) -> None:
        import wandb

        self._wandb: Any = wandb

    def open(self, flush: Callable[[], object]) -> None:
        with self._starting:
            run, section = self._wandb.run, self._section
            self._is_own = run is None or run in _started
            if self._is_own:
                beside = {} if run is None else {"reinit": "create_new"}
                run = self._wandb.init(project=section.project, group=section.group, entity=section.team, **beside)
                _started.append(run)
        self._run, self._samples = run, 0
        run.define_metric(f"{PREFIX}*", step_metric=AXIS)
        precede(run, "finish", flush)

    def write(self, rows: list[Row]) -> None:
        """W&B drops a row whose step lies behind the run's, as after a resume or the script's own `log`. So the step
        is the samples only where it can be, and the charts take a column of their own for their axis."""
        step = self._run.step
        for samples, values in _merged(rows):
            step, self._samples = max(samples, step + (samples != self._samples)), samples
            self._run.log(values | {AXIS: samples}, step=step)

    def close(self) -> None:
        if self._is_own:
            _started.remove(self._run)
            has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
            self._run.finish(exit_code=int(has_crashed))


class CometClient(Client):
    package = "comet-ml"

    def __init__(self, section: Comet) -> None:
        self._section, self.api_key = section, section.api_key
        self._sent: dict[str, int] = {}  # the samples at which each tag last was

    def load(self) -> None:
        # It draws from Python's generator. On one rank and at no fixed time, that would change a seeded shuffle.
        give_own_generators("comet_ml")
        import comet_ml

        self._comet: Any = comet_ml

    def open(self, flush: Callable[[], object]) -> None:
        comet, section = self._comet, self._section
        options = section.model_dump(include={"api_key", "project", "workspace", "experiment_key", "mode", "online"})
        running = comet.get_running_experiment()
        if running in _started and not (section.mode or section.experiment_key):
            options["mode"] = "create"
        config = comet.ExperimentConfig(
            # By default it asks the clouds' metadata servers, even offline, and all output passes through its pipes.
            log_env_details=bool(comet.get_config("comet.auto_log.env_details")),
            auto_output_logging=comet.get_config("comet.auto_log.output_logger") or "simple",
        )
        self._experiment = experiment = comet.start(**options, experiment_config=config)
        self._is_own = experiment is not running
        if self._is_own:
            _started.append(experiment)
        if section.experiment_name is not None:
            experiment.set_name(section.experiment_name)
        precede(experiment, "end", flush)

    def write(self, rows: list[Row]) -> None:
        if not (self._experiment.alive or self._experiment.disabled):  # it would drop the rows and say nothing
            raise InputError("Comet's experiment did not start, or has ended.")
        every, sent = self._section.samples_log_interval, self._sent
        for samples, _, values in rows:
            for tag, value in values.items():
                if tag not in sent or not 0 <= samples - sent[tag] < every:
                    sent[tag] = samples
                    self._experiment.log_metric(tag, value, step=samples)

    def rewind(self, samples: int) -> None:
        self._sent.clear()

    def close(self) -> None:
        if self._is_own:
            _started.remove(self._experiment)
            if not self._experiment.ended:
                self._experiment.end()


def _merged(rows: list[Row]) -> list[tuple[int, dict[str, float]]]:
    """A step's loss shares its place with the other figures of the step before."""
    merged: list[tuple[int, dict[str, float]]] = []
    for samples, _, values in rows:
        earlier = merged.pop()[1] if merged and merged[-1][0] == samples else {}
        merged.append((samples, earlier | values))
    return merged
