"""The table and the chart of docs/performance.md, from the results of `peers.py`."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from results import Comparison

START, END = "<!-- peers.py writes from here -->", "<!-- to here -->"
COLORS = {"met": "#2a78b5", "MISSED": "#d9822b"}
Row = tuple[str, Comparison]  # with its model


def rebuild(results: Path) -> None:
    entries = json.loads(results.read_text())
    rows = [(entry["model"], Comparison(**row)) for entry in entries for row in entry["rows"]]
    page, picture = results.with_suffix(".md"), results.with_suffix(".svg")
    parts = [setting(entries), table(rows)]
    if speeds := [row for row in rows if row[1].unit == "tokens/s"]:
        chart(speeds, picture)
        parts.insert(1, f"![zoo's speed over its peers', as in the table]({picture.name})")
    before, _, after = re.split(f"({START}.*{END})", page.read_text() if page.exists() else START + END, flags=re.S)
    page.write_text(before + "\n\n".join([START, *parts, END]) + after)


def setting(entries: list[dict[str, Any]]) -> str:
    """Parts may come from different machines; then each is named with its own."""
    parts: dict[str, list[str]] = {}
    for entry in entries:
        machine = entry["machine"]
        versions = ", ".join(" ".join(pair) for pair in machine["versions"].items())
        text = (
            f"{machine['processor']}, {machine['threads']} threads; zoo's `{machine['kernels']}` kernels; {versions}."
        )
        parts.setdefault(text, []).append(f"{entry['model']} {entry['part']}")
    lines = [text if len(parts) == 1 else f"{', '.join(names)}: {text}" for text, names in parts.items()]
    rounds = sorted({len(row["ours"]) for entry in entries for row in entry["rows"] if row["unit"] == "tokens/s"})
    if rounds:
        lines.append(f"Medians of {' or '.join(map(str, rounds))} rounds, with the range over the rounds in brackets.")
    return textwrap.fill(" ".join(lines), 120, break_on_hyphens=False)


def table(rows: list[Row]) -> str:
    lines = [["", "Model", "zoo", "Against", "Its figure", "Ratio", "Target", ""], ["---"] * 8]
    for model, row in rows:
        ratio, unit = row.ratio, "" if row.unit == "tokens/s" else f" {row.unit}"
        spread = f" ({min(ratio.values):.2f} to {max(ratio.values):.2f})" if len(ratio.values) > 1 else ""
        ours, theirs = (median + unit for median in row.medians)
        target = f"{'≤' if row.at_most else '≥'} {row.target:g}"
        verdict = ratio.verdict.replace("MISSED", "**MISSED**")
        lines.append([row.case, model, ours, row.peer, theirs, f"{ratio.median:.2f}{spread}", target, verdict])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(rows: list[Row], path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "zoo", "font.size": 9}):
        figure = Figure(figsize=(8.5, 0.9 + 0.24 * len(rows)), layout="constrained")
        axes, places, ratios = figure.subplots(), range(len(rows)), [row.ratio for _, row in rows]
        for verdict, color in COLORS.items():
            if bars := {place: x.median for place, x in enumerate(ratios) if x.verdict == verdict}:
                axes.barh(list(bars), list(bars.values()), 0.7, color=color, label=verdict.lower())
        axes.scatter([x.target for x in ratios], places, 150, "black", marker="|", label="target", zorder=3)
        for place, ((_, row), x) in enumerate(zip(rows, ratios, strict=True)):
            axes.text(
                max(x.median, x.target), place, f"  {x.median:.2f} \N{MULTIPLICATION SIGN} {row.peer}", va="center"
            )
        axes.set_yticks(places, [f"{model}: {row.case}" for model, row in rows])
        axes.set(xlim=(0, 1.5 * max(max(x.median, x.target) for x in ratios)), ylim=(len(rows) - 0.4, -0.6))
        axes.set_xlabel("zoo's tokens/s over the peer's")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper right", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None})
