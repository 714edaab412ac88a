"""Writes the lists of keys and refused names into docs/migration.md: python -m tests.deepspeed.key_table"""

import re
from collections import defaultdict
from pathlib import Path

from zoo.deepspeed import refusals, serving
from zoo.training.config.check import HONOURED
from zoo.training.config.keys import HINTS, REFUSED

PAGE = Path(__file__).parents[2] / "docs/migration.md"
ADAPTERS_OWN = {"dataloader_drop_last"}


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def by_section(*kinds):
    sections = defaultdict(lambda: [[] for _ in kinds])
    for column, keys in enumerate(kinds):
        for section, _, name in (key.rpartition(".") for key in sorted(keys)):
            sections[section][column].append(name)
    for section, cells in sorted(sections.items()):
        yield f"| {listed([section]) if section else 'Top level'} | {' | '.join(map(listed, cells))} |"


def tables():
    """By their heads."""
    own = {key for key, is_section in HONOURED.items() if not is_section and not key.startswith("zoo.")}
    instead = defaultdict(list)
    for name, advice in refusals.ADVICE.items():
        instead[advice].append(name)
    return {
        "| Refused | Instead |": [f"| {listed(names)} | {advice.rstrip('.')} |" for advice, names in instead.items()],
        "| Training | Supported | Without effect | Refused |": by_section(
            (own - HINTS - REFUSED.keys()) | ADAPTERS_OWN, HINTS - ADAPTERS_OWN, REFUSED
        ),
        "| Inference | Supported | Without effect | Refused |": by_section(
            serving.HONOURED, {*serving.ALWAYS_ON, *serving.HINTS}, serving.REFUSED
        ),
    }


def updated(text):
    for head, rows in tables().items():
        start = re.search(rf"{re.escape(head)}\n\|[-|]+\n", text).end()
        text = text[:start] + "".join(f"{row}\n" for row in rows) + re.sub(r"\A(\|.*\n)*", "", text[start:])
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
