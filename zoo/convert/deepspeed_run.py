"""Reads what a DeepSpeed checkpoint holds beside the weights, so that its run can go on in zoo."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zoo.convert.deepspeed import Layout, open_deepspeed, read_optimizers, read_runs, trained_layout
from zoo.convert.pickles import Record, Stored, load, understood
from zoo.convert.source import Source
from zoo.errors import CheckpointError, UnsupportedError

MOMENTS = ("exp_avg", "exp_avg_sq")
# DeepSpeed puts a script's client state in one dict with these.
_OWN_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments
    lr_scheduler data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples
    dp_world_size mp_world_size checkpoint_parallel_dimensions ds_config ds_version universal_checkpoint_info"""
OWN_KEYS = frozenset(_OWN_KEYS.split())


@dataclass
class Run:
    weights: Source
    global_step: int
    skipped_steps: int
    global_samples: int | None
    scheduler: dict[str, Any] | None
    client_state: Any
    # By a parameter's name: what reads its optimizer state, and its group's hyperparameters.
    states: dict[str, Callable[[], dict[str, Any]]] = field(default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)


def open_run(folder: Path, with_optimizer: bool) -> Run:
    """`folder` is one tag's."""
    if (weights := open_deepspeed(folder)) is None:
        raise CheckpointError(f"{folder} holds no *_states.pt files. Pass the folder that DeepSpeed saved into.")
    with understood(folder):
        model = load(min(folder.glob("*mp_rank_00_model_states.pt")))
        state = {key: _plain(value, key) for key, value in model.items() if key not in OWN_KEYS}
        scheduler = _plain(model.get("lr_scheduler"), "lr_scheduler")
        steps, skipped = int(model["global_steps"]), int(model["skipped_steps"])
        samples = int(model["global_samples"]) if "global_samples" in model else None
        run = Run(replace(weights, kind=str(folder)), steps, skipped, samples, scheduler, state)
        if with_optimizer:
            _add_adam(run, folder, model.get("param_shapes"))
    return run


def _add_adam(run: Run, folder: Path, groups: Any) -> None:
    """Adam's moments lie in flat pieces just as the masters do."""
    optimizers = read_optimizers(folder)
    is_stage_3 = bool(optimizers) and optimizers[0]["zero_stage"] == 3
    inner: list[Any] = [own.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state") for own in optimizers]
    pieces = [list(map(own["state"].get, sorted(own["state"]))) if isinstance(own, dict) else [] for own in inner]
    if not pieces or not all(own and all(piece.keys() - {"step"} == set(MOMENTS) for piece in own) for own in pieces):
        raise UnsupportedError(
            f"zoo reads Adam's state from checkpoints of ZeRO stages 1 to 3, and {folder} holds none. "
            "Pass load_optimizer_states=False."
        )
    masters = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    layouts: dict[str, Layout] = {}
    for key in MOMENTS:
        ranks = [own | {masters: [piece[key] for piece in its]} for own, its in zip(optimizers, pieces, strict=True)]
        layouts[key] = trained_layout(groups, ranks)
    step = float(_plain(pieces[0][0].get("step", run.global_step - run.skipped_steps), "step"))

    def read(name: str) -> dict[str, Any]:
        return {"step": torch.tensor(step)} | {key: read_runs(*layout[name]) for key, layout in layouts.items()}

    # Stage 3 cuts a large group into several pieces, and lists the shapes by piece.
    by_piece = [settings for settings in inner[0]["param_groups"] for _ in settings["params"]]
    for shapes, settings in zip(groups, by_piece, strict=True):
        run.states |= {name: partial(read, name) for name in shapes}
        run.settings |= dict.fromkeys(shapes, _plain(settings, "param_groups"))


def _plain(value: Any, key: str) -> Any:
    """With its tensors read."""
    if isinstance(value, Stored):
        return value.read()
    if isinstance(value, dict):
        return {inner: _plain(item, key) for inner, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(item, key) for item in value)
    if isinstance(value, Record) or callable(value):
        raise UnsupportedError(
            f"The checkpoint's {key!r} holds the pickled object {getattr(value, 'name', '')}, and zoo unpickles none. "
            "Run `zoo convert` for the weights, or save it again in DeepSpeed without that object."
        )
    return value
