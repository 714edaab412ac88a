"""A profile as tables of text."""

import dataclasses
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from zoo.profiling.ceiling import Rates
from zoo.profiling.summary import ModuleCost, Summary

INDENT, LARGEST_SHOWN = "  ", 5


class Section(NamedTuple):
    title: str
    header: tuple[str, ...] = ()
    rows: tuple[tuple[str, ...], ...] = ()
    bars: tuple[float, ...] = ()  # a share for each row, where it is drawn
    names: int = 1  # the columns before the figures


def sections(found: Summary, best: Rates | None, depth: int | None, top: int | None, detailed: bool) -> list[Section]:
    parts = [*_totals(found, best), _phases(found), *([_modules(found, depth, top)] if detailed else [])]
    return [*parts, *([_collectives(found)] if found.collectives else []), _memory(found), _largest(found)]


def as_text(parts: list[Section]) -> str:
    console = Console(file=(text := io.StringIO()), width=1000, force_jupyter=False, color_system=None)
    for part in parts:
        if not part.header:
            console.print(Text(part.title))
            continue
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index, name in enumerate(part.header):
            table.add_column(Text(name), justify="left" if index < part.names else "right")
        for row in part.rows:
            table.add_row(*map(Text, row))
        console.print()
        console.print(table)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def amount(value: float, unit: str = "") -> str:
    """With three digits and a decimal prefix."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if value < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip() if value else "-"


def duration(seconds: float) -> str:
    return "-" if not seconds else f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def percent(share: float) -> str:
    return "<1%" if 0 < share <= 0.005 else f"{share:.0%}"


def _shown(name: str) -> str:
    """A name is the user's. It must not move the cursor or start a line."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def _totals(found: Summary, best: Rates | None) -> Iterator[Section]:
    seconds, flops = (sum(getattr(x, name) for x in found.phases.values()) for name in ("seconds", "flops"))
    dtype, count = str(found.dtype).removeprefix("torch."), amount(found.modules[""].parameters)
    yield Section(f"zoo: {_shown(found.name)} on {found.device}, {count} parameters")
    if not flops:
        yield Section(f"No matrix product ran in {duration(seconds)}.")
    elif best is None:
        yield Section(f"{amount(flops, 'FLOP')} in {duration(seconds)}. No memory is free to measure the ceiling in.")
    else:
        yield Section(
            f"{amount(flops, 'FLOP')} in {duration(seconds)}: {amount(flops / seconds, 'FLOP/s')}, "
            f"{percent(flops / seconds / best.flops)} of the {amount(best.flops, 'FLOP/s')} measured in {dtype}"
        )
        yield Section(
            f"{amount(found.bytes_read, 'B')} of operands read: {amount(found.bytes_read / seconds, 'B/s')}, "
            f"{percent(found.bytes_read / seconds / best.bytes)} of the {amount(best.bytes, 'B/s')} measured"
        )
    for name, calls in found.uncounted.items():
        yield Section(f"The FLOPs of {_shown(name)} are not counted ({calls} calls).")


def _phases(found: Summary) -> Section:
    total = sum(cost.seconds for cost in found.phases.values()) or 1.0
    shares = {name: cost.seconds / total for name, cost in found.phases.items()}
    rows = ((name, duration(x.seconds), percent(shares[name]), amount(x.flops)) for name, x in found.phases.items())
    return Section("Phases", ("phase", "time", "share", "FLOPs"), tuple(rows), tuple(shares.values()))


def _modules(found: Summary, depth: int | None, top: int | None) -> Section:
    merged, children = defaultdict[str, list[ModuleCost]](list), defaultdict[str, list[str]](list)
    for path, cost in found.modules.items():
        key = path if top else re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
        if path and key not in merged:
            children[key.rpartition(".")[0]].append(key)
        merged[key].append(cost)
    costs = {
        key: ModuleCost(*map(sum, zip(*map(dataclasses.astuple, alike), strict=True))) for key, alike in merged.items()
    }

    def seconds(key: str) -> float:
        return costs[key].forward_seconds + costs[key].backward_seconds

    def walk(key: str, level: int) -> Iterator[tuple[str, int]]:
        yield key, level
        inner = [child for child in children[key] if costs[child] != ModuleCost()] if level != depth else []
        for child in sorted(inner, key=seconds, reverse=True)[:top] if top else inner:
            yield from walk(child, level + 1)

    def row(key: str, level: int) -> tuple[str, ...]:
        name, cost = key.rpartition(".")[2] if key else found.name, costs[key]
        name = f"* ({len(merged[key])} summed)" if name == "*" and not top else name
        times = duration(cost.forward_seconds), duration(cost.backward_seconds)
        sizes = amount(cost.allocated_bytes, "B"), amount(cost.kept_bytes, "B")
        return INDENT * level + _shown(name), amount(cost.parameters), amount(cost.flops), *times, *sizes

    shown, header = list(walk("", 0)), ("module", "parameters", "FLOPs", "forward", "backward", "allocated", "kept")
    bars = (seconds(key) / (seconds("") or 1.0) for key, _ in shown)
    return Section("Modules", header, tuple(row(*each) for each in shown), tuple(bars))


def _collectives(found: Summary) -> Section:
    ordered = sorted(found.collectives.items(), key=lambda entry: -entry[1].bytes)
    rows = ((*names, f"{x.calls:,}", amount(x.bytes, "B"), duration(x.seconds)) for names, x in ordered)
    return Section("Collectives", ("collective", "through", "calls", "bytes", "time"), tuple(rows), names=2)


def _memory(found: Summary) -> Section:
    total = sum(found.peak.values())
    rows = [(kind, amount(size, "B"), amount(found.most[kind], "B")) for kind, size in found.peak.items()]
    bars = [size / (total or 1) for size in found.peak.values()]
    header = "memory", "at the peak", "at its own peak"
    return Section("Memory", header, (*rows, ("all", amount(total, "B"), "")), (*bars, 1.0))


def _largest(found: Summary) -> Section:
    rows = (
        (_shown(x.where or found.name), x.kind, f"{str(x.dtype)[6:]} {list(x.shape)}", amount(x.bytes, "B"))
        for x in found.largest[:LARGEST_SHOWN]
    )
    return Section("Largest tensors", ("largest at the peak", "kind", "made as", "bytes"), tuple(rows), names=3)
