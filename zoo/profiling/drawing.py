"""A profile as HTML, for Jupyter. It needs no plotting library and no script."""

from html import escape

from zoo.profiling.summary import Summary
from zoo.profiling.tables import Section, amount, duration
from zoo.profiling.tensors import KINDS

COLOURS = dict(zip(KINDS, ("#4477aa", "#66ccee", "#228833", "#ee6677", "#ccbb44"), strict=True))
WIDTH, HEIGHT, MARGIN, BAR_WIDTH = 480, 140, 20, 120


def as_html(parts: list[Section], found: Summary) -> str:
    blocks = [_table(part) if part.header else f"<div>{escape(part.title)}</div>" for part in parts]
    return f"<div>{''.join(blocks)}{_memory_over_time(found)}</div>"


def _table(part: Section) -> str:
    def line(tag: str, cells: tuple[str, ...], bar: str = "") -> str:
        sides = ("left" if index < part.names else "right" for index in range(len(cells)))
        pairs = zip(sides, map(escape, cells), strict=True)
        inner = "".join(f'<{tag} style="text-align:{side};white-space:pre">{text}</{tag}>' for side, text in pairs)
        return f"<tr>{inner}{bar}</tr>"

    bars = [_bar(share) for share in part.bars] or [""] * len(part.rows)
    rows = "".join(line("td", row, bar) for row, bar in zip(part.rows, bars, strict=True))
    return f'<table><caption style="text-align:left">{part.title}</caption>{line("th", part.header)}{rows}</table>'


def _bar(share: float) -> str:
    return f'<td><div style="background:{COLOURS["weights"]};height:0.7em;width:{share * BAR_WIDTH:.0f}px"></div></td>'


def _memory_over_time(found: Summary) -> str:
    """The kinds are stacked. Each area covers those that were drawn before it."""
    length, peak = found.curve[-1][0] or 1.0, sum(found.peak.values()) or 1
    shapes, base = [], MARGIN + HEIGHT
    for count in range(len(KINDS), 0, -1):
        kind, steps = KINDS[count - 1], []
        for when, sizes in found.curve:
            height = sum(sizes.get(each, 0) for each in KINDS[:count]) / peak * HEIGHT
            steps.append(f"H{when / length * WIDTH:.0f}V{base - height:.0f}")
        shapes.append(f'<path d="M0 {base}{"".join(steps)}H{WIDTH}V{base}Z" fill="{COLOURS[kind]}"/>')
        shapes.append(f'<text x="{WIDTH + 10}" y="{base - 18 * (count - 1)}" fill="{COLOURS[kind]}">{kind}</text>')
    title = f"Memory over {duration(found.curve[-1][0])}, up to {amount(sum(found.peak.values()), 'B')}"
    size = f'width="{WIDTH + 100}" height="{base + 5}" font-size="12" role="img"'
    return f'<svg {size}><text y="12" fill="currentColor">{title}</text>{"".join(shapes)}</svg>'
