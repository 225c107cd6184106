"""A profile as one HTML file, with all ranks on one time line."""

from __future__ import annotations

from autopar.plans.report.html import escaped, page, table_of
from autopar.runtime.timeline import Doing
from autopar.tools.profile.findings import Findings
from autopar.tools.profile.measurements import MOST_DRAWN_RANKS, Bar
from autopar.util.units import format_seconds

_COLOURS = {
    Doing.FORWARD: "#2f6fd0",
    Doing.BACKWARD: "#7ea8e6",
    Doing.OPTIMIZER: "#4aa382",
    Doing.HOST: "#8d6bb8",
    Doing.PLANNING: "#4d3a66",
    Doing.WAITING: "#d6453d",
    Doing.DATA: "#e3c441",
    Doing.SCRIPT: "#c3c9d4",
    None: "#e08a1e",
}
_IN_FLIGHT = "a collective, until it is waited for"
_LEFT, _WIDTH, _ROW, _NUM_TICKS = 70, 900, 38, 5


def _rect(bar: Bar, top: int, scale: float) -> str:
    what = ": ".join(filter(None, [bar.doing.value if bar.doing else "", bar.title]))
    y, height = (top, 22) if bar.doing else (top + 24, 7)
    place = (
        f'x="{_LEFT + scale * bar.start:.2f}" y="{y}" width="{scale * (bar.stop - bar.start):.2f}" height="{height}"'
    )
    title = escaped(f"{what}, {format_seconds(bar.stop - bar.start)}")
    return f'<rect {place} fill="{_COLOURS[bar.doing]}"><title>{title}</title></rect>'


def _timeline(findings: Findings) -> str:
    drawn = findings.everyone[:MOST_DRAWN_RANKS]
    total, bottom, parts = max(bar.stop for each in drawn for bar in each.bars), _ROW * len(drawn), []
    for at, each in enumerate(drawn):
        parts.append(f'<text x="0" y="{_ROW * at + 15}">rank {findings.ranks[at]}</text>')
        parts += [_rect(bar, _ROW * at, _WIDTH / total) for bar in each.bars]
    for tick in range(_NUM_TICKS + 1):
        place = f'x="{_LEFT + _WIDTH * tick / _NUM_TICKS}" y="{bottom + 10}" text-anchor="middle"'
        parts.append(f"<text {place}>{format_seconds(total * tick / _NUM_TICKS)}</text>")
    keys = (
        f'<span class="key"><span style="color: {colour}">■</span> {escaped(x.value if x else _IN_FLIGHT)}</span>'
        for x, colour in _COLOURS.items()
    )
    rest = f" Only the first {len(drawn)} ranks are drawn." if len(drawn) < len(findings.everyone) else ""
    chart = f'<svg viewBox="0 0 1000 {bottom + 16}" shape-rendering="crispEdges">{"".join(parts)}</svg>'
    return f'<h2>All ranks</h2><p class="note">{"".join(keys)}{rest}</p>{chart}'


def render(findings: Findings) -> str:
    title, *facts = findings.summary
    head = [f"<h1>{escaped(title)}</h1>", *(f"<p>{escaped(fact)}</p>" for fact in facts)]
    return page(title, [*head, _timeline(findings), *map(table_of, findings.tables)])
