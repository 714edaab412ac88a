"""docs/migration.md is true to the code."""

import inspect
import re
from functools import partial
from operator import attrgetter

import pytest
from torch import nn

import zoo.deepspeed as deepspeed
from tests.deepspeed import key_table
from zoo.deepspeed import refusals
from zoo.errors import UnsupportedError

TEXT = key_table.PAGE.read_text()


@pytest.fixture
def engine(alone):
    return deepspeed.initialize(model=nn.Linear(1, 1), config={"optimizer": {"type": "SGD"}})[0]


def rows(head):
    """The quoted words in each cell of a table."""
    body = re.search(rf"^\| {head} \|.*\n\|[-|]+\n((\|.*\n)+)", TEXT, re.M)[1]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:-1]] for line in body.splitlines()]


def exported(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield from exported(value, f"{prefix}{name}.") if inspect.ismodule(value) else [prefix + name]


def test_the_generated_lists_are_current():
    assert key_table.updated(TEXT) == TEXT, "run `python -m tests.deepspeed.key_table`"


def test_each_supported_name_is_listed(engine):
    prefixed = [(module, name) for (module,), names in rows("Module") for name in names]
    assert {f"{module}.{name}" for module, name in prefixed} == {
        *exported(deepspeed, "deepspeed."),
        *(f"get_accelerator().{name}" for name in dir(deepspeed.get_accelerator()) if name[0] != "_"),
    }
    names = {name for _, cell in rows("Engine") for name in cell}
    added = {*vars(kind := type(engine)), *vars(kind.__base__), *kind.__annotations__}
    assert names >= {name for name in added if name[0] != "_"} - {"adopt"}
    assert [name for name in names if not hasattr(engine, name)] == []


def test_each_listed_argument_is_taken_or_refused(engine):
    calls = {
        "initialize": partial(deepspeed.initialize, model=nn.Linear(1, 1), config={}),
        "zero.GatheredParameters": lambda **given: deepspeed.zero.GatheredParameters([], **given).__enter__(),
        "ops.adam.FusedAdam": partial(deepspeed.ops.adam.FusedAdam, list(engine.parameters())),
        "ops.adam.DeepSpeedCPUAdam": partial(deepspeed.ops.adam.DeepSpeedCPUAdam, list(engine.parameters())),
        "engine.backward": partial(engine.backward, None),
        "engine.load_checkpoint": partial(engine.load_checkpoint, "nowhere"),
    }
    for (name,), supported, idle, refused in rows("Call"):
        function = attrgetter(name.removeprefix("engine."))(engine if name.startswith("engine.") else deepspeed)
        taken = {p.name for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD}
        taken |= deepspeed.zero.INIT_HINTS | deepspeed.zero.INIT_REFUSED if name == "zero.Init" else set()
        assert {word.partition("=")[0] for word in (*supported, *idle, *refused)} == taken, name
        for word in refused:
            keyword, _, value = word.partition("=")
            with pytest.raises(UnsupportedError, match=keyword):
                calls.get(name, function)(**{keyword: value != "False"})


@pytest.mark.parametrize("name", [*refusals.ADVICE, "utils.other", "comm.other", "engine.other"])
def test_refused_names_say_what_to_use(engine, name):
    owner, _, last = name.rpartition(".")
    holder = engine if owner == "engine" else attrgetter(owner)(deepspeed) if owner else deepspeed
    words = re.escape(f"no {name}. {refusals.ADVICE.get(name, '')}")
    assert not hasattr(holder, last)
    with pytest.raises(UnsupportedError, match=words):
        getattr(holder, last)
    if holder is not engine:
        for statement in (f"from {holder.__name__} import {last}", f"import zoo.deepspeed.{name}.inner"):
            with pytest.raises(ImportError, match=words):
                exec(statement)
