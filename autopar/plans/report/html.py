"""A plan as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

import collections
import html
import itertools
import math
from collections.abc import Sequence
from typing import Any

from autopar.ir.layout import Layout, Shape, cuts, format_layout, held, is_elsewhere, runs
from autopar.plans.contents import PlanContents
from autopar.plans.report import tables
from autopar.plans.report.scaling import Point, scaling_plots, scaling_table
from autopar.util.units import format_bytes, format_seconds

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1000px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 20px; margin: 0 0 6px } h2 { font-size: 15px; margin: 22px 0 6px } p { margin: 2px 0 }
table { border-collapse: collapse } th, td { text-align: left; padding: 2px 16px 2px 0 }
tr { border-bottom: 1px solid #e3e7ee }
td { overflow-wrap: anywhere } th, .note { color: #566274 } text { font-size: 12px; fill: #566274 }
.key { display: inline-block; margin: 0 14px 6px 0 }
details { margin-left: 16px } summary { cursor: pointer; margin-left: -16px }
.tensor { display: grid; grid-template-columns: 1fr 120px 230px 230px; align-items: center }
.tensor svg { vertical-align: middle; margin-right: 6px; background: #e3e7ee }
"""
_COLOURS = {"forward": "#2f6fd0", "backward": "#7ea8e6"}
_TRAFFIC, _LATER, _WIDTH, _MOST_BARS = "#e08a1e", "#4aa382", 900, 4096


def escaped(value: object) -> str:
    return html.escape(str(value))


def table_of(table: tables.ReportTable) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = row(table.columns, "th") + "".join(row(cells, "td") for cells in table.rows)
    return f"<h2>{escaped(table.title)}</h2><table>{body}</table>" if table.rows else ""


def _picture(layout: Layout, shape: Shape, mesh: Shape) -> str:
    """The first two dimensions, with the part that the first rank holds in colour."""
    at, boxes = (0,) * len(mesh), []
    if math.prod(shape) and not is_elsewhere(layout, at):
        indices = [range(1), *held(cuts(layout, shape, mesh), shape, mesh, at), range(1)]
        sides = [1, *shape, 1]
        first = 1 if len(shape) > 1 else 0
        for (y, _, height), (x, _, width) in itertools.product(*(runs(indices[first + d])[:8] for d in (0, 1))):
            scale_y, scale_x = 16 / sides[first], 40 / sides[first + 1]
            place = f'x="{x * scale_x:.1f}" y="{y * scale_y:.1f}" width="{max(width * scale_x, 1):.1f}"'
            boxes.append(f'<rect {place} height="{max(height * scale_y, 1):.1f}" fill="{_COLOURS["forward"]}"/>')
    return f'<svg width="40" height="16">{"".join(boxes)}</svg>{escaped(format_layout(layout))}'


def _tree(plan: PlanContents) -> str:
    def nest() -> Any:
        return collections.defaultdict(nest)

    def draw(children: dict[Any, Any], prefix: str = "") -> str:
        parts = []
        for name, child in children.items():
            if isinstance(name, tuple):
                own, shape, stored, computed = name
                used = _picture(computed, shape, plan.mesh) if computed else "unused"
                cells = escaped(prefix + own), tables.sizes(shape), _picture(stored, shape, plan.mesh), used
                parts.append(f'<div class="tensor">{"".join(f"<span>{cell}</span>" for cell in cells)}</div>')
            elif len(child) == 1:
                parts.append(draw(child, f"{prefix}{name}."))
            else:
                parts.append(f"<details open><summary>{escaped(prefix + name)}</summary>{draw(child)}</details>")
        return "".join(parts)

    root = nest()
    for name, facts, _ in tables.fold((n, (plan.shapes[n], plan.stored[n], plan.computed.get(n))) for n in plan.shapes):
        node, path = root, name.split(".")
        for step in path[:-1]:
            node = node[step]
        node[path[-1], *facts] = None
    head = "".join(f"<span>{title}</span>" for title in ("", "shape", "stored", "computed with"))
    note = f'<p class="note">The first rank holds the coloured part. {escaped(tables.LEGEND)}</p>'
    return f'<h2>Modules</h2>{note}<div class="tensor note">{head}</div>{draw(root)}'


def _charts(plan: PlanContents) -> str:
    spans = plan.usage.timeline
    total, top = sum(span.seconds for span in spans), max((span.live_bytes for span in spans), default=0)
    if not total or not top:
        return ""
    edges = [100 + _WIDTH * start / total for start in itertools.accumulate((s.seconds for s in spans), initial=0)]
    bars, points = [], ["100,150"]
    for span, (left, right) in zip(spans, itertools.pairwise(edges), strict=True):
        title = escaped(f"{span.label or 'the model'}: {span.kind}, {format_seconds(span.seconds)}")
        place = f'x="{left:.2f}" y="{0 if span.kind in _COLOURS else 26}" width="{right - left:.2f}" height="22"'
        bars.append(f'<rect {place} fill="{_COLOURS.get(span.kind, _TRAFFIC)}"><title>{title}</title></rect>')
        points += [f"{x:.1f},{150 - 85 * span.live_bytes / top:.1f}" for x in (left, right)]
    labels = [(15, "compute"), (41, "communication"), (75, format_bytes(top)), (115, "memory"), (150, "0")]
    texts = "".join(f'<text x="0" y="{y}">{label}</text>' for y, label in labels)
    area = f'<polygon points="{" ".join(points)} {edges[-1]:.1f},150" fill="#4aa382"/>'
    what = "one microbatch on the first stage" if plan.stages else "the first rank"
    what = "one microbatch on the first rank" if plan.accumulation > 1 else what
    note = f"Forward (dark) and backward (light) for {what}, drawn with no overlap: {format_seconds(total)} in all."
    chart = f'<svg viewBox="0 0 1000 155" shape-rendering="crispEdges">{"".join(bars)}{area}{texts}</svg>'
    return f'<h2>A step</h2><p class="note">{note}</p>{chart}'


def _schedule(plan: PlanContents) -> str:
    """A row for each stage. The gaps are its bubbles."""
    if not plan.stages or not plan.stages.stepping or plan.stages.microbatches * plan.stages.num_chunks > _MOST_BARS:
        return ""
    timelines = plan.stages.timeline()
    total, rows = max((timeline[-1].stop for timeline in timelines), default=0), []
    for stage, timeline in enumerate(timelines if total else ()):
        rows.append(f'<text x="0" y="{18 * stage + 12}">stage {stage}</text>')
        for (kind, chunk, microbatch), start, stop in timeline:
            left, width = 100 + _WIDTH * start / total, _WIDTH * (stop - start) / total
            place = f'x="{left:.2f}" y="{18 * stage}" width="{width:.2f}" height="16" stroke="white" stroke-width="0.3"'
            title = f"<title>{kind}: microbatch {microbatch}, chunk {chunk}</title>"
            rows.append(f'<rect {place} fill="{_COLOURS.get(kind, _LATER)}">{title}</rect>')
    note = f"{plan.stages.schedule}: forward (dark), backward (light) and weight gradients that are put off (green)."
    chart = f'<svg viewBox="0 0 1000 {18 * len(timelines)}">{"".join(rows)}</svg>'
    return f'<h2>The pipeline</h2><p class="note">{note}</p>{chart}' if rows else ""


def page(title: str, parts: Sequence[str]) -> str:
    policy = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    head = f'<meta charset="utf-8">{policy}<title>{escaped(title)}</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(parts) + "\n</body></html>\n"


def render(plan: PlanContents) -> str:
    title, *facts = tables.summary(plan)
    parts = [
        f"<h1>{escaped(title)}</h1>",
        *(f"<p>{escaped(fact)}</p>" for fact in facts),
        table_of(tables.comparison(plan)),
    ]
    parts += [*map(table_of, (tables.methods(plan), *tables.timing(plan))), _schedule(plan), _charts(plan)]
    parts += [_tree(plan), *map(table_of, [*tables.details(plan), tables.collectives(plan)])]
    return page(title, parts)


def render_scaling(points: Sequence[Point]) -> str:
    """The sweep, and below it each count's plan, folded."""
    table = scaling_table(points)
    parts = ["<h1>Scaling over devices</h1>", table_of(table), f"<p>{scaling_plots(points)}</p>"]
    for plan in filter(None, (point.plan for point in points)):
        title, *facts = map(escaped, tables.summary(plan))
        inside = "".join(f"<p>{fact}</p>" for fact in facts) + _tree(plan)
        parts.append(f"<details><summary>{title}</summary>{inside}</details>")
    return page(table.title, parts)
