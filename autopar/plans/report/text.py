"""A plan as text of a screen or two, and the difference between two."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable

from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from autopar.ir.layout import format_layout
from autopar.plans.contents import PlanContents
from autopar.plans.report import tables
from autopar.plans.report.tables import ReportTable
from autopar.util.units import format_bytes, format_seconds, printable

_MAX_ROWS = 20


def show(parts: Iterable[str | ReportTable], most_rows: int = _MAX_ROWS) -> str:
    console = Console(file=(buffer := io.StringIO()), width=400, color_system=None, markup=False, emoji=False)
    for part in parts:
        if isinstance(part, str):
            console.print(Text(printable(part)), soft_wrap=True)
        elif part.rows:
            columns = (rich_table.Column(title, overflow="fold") for title in part.columns)
            table = rich_table.Table(*columns, box=None, pad_edge=False)
            for row in part.rows[:most_rows]:
                table.add_row(*(Text(printable(str(cell))) for cell in row))
            console.print(Text(f"\n{printable(part.title)}"))
            console.print(table)
            if len(part.rows) > most_rows:
                console.print(f"and {len(part.rows) - most_rows} more, which the HTML report lists")
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def render(plan: PlanContents) -> str:
    main = tables.comparison(plan), *tables.timing(plan), tables.parameters(plan), tables.collectives(plan)
    return show([*tables.summary(plan), *main, *tables.details(plan), "", tables.LEGEND])


def least_devices(plan: PlanContents, why_not_fewer: str) -> str:
    answer = f"The least number of devices on which this fits is {math.prod(plan.mesh):,}. {why_not_fewer}"
    return show([answer, "", *tables.summary(plan)])


def timing(plan: PlanContents) -> str:
    shown = show(tables.timing(plan))
    return shown and f"\n{shown}"


def difference(a: PlanContents, b: PlanContents) -> str:
    def facts(plan: PlanContents) -> dict[str, str]:
        found = {
            "model": plan.model,
            "mesh": tables.sizes(plan.mesh),
            "strategy": repr(plan.strategy),
            "hardware": plan.hardware.name,
            "step": format_seconds(plan.step_seconds),
            "peak": format_bytes(plan.peak_bytes),
            "sent": format_bytes(plan.wire_bytes),
            "recomputed blocks": str(len(plan.recomputed)),
            "microbatches": str(plan.stages.microbatches if plan.stages else plan.accumulation),
            "schedule": plan.stages.schedule if plan.stages else "none",
        }
        for name, shape in plan.shapes.items():
            computed = format_layout(plan.computed[name]) if name in plan.computed else "unused"
            found[name] = f"{tables.sizes(shape)}: {format_layout(plan.stored[name])} -> {computed}"
        return found

    first, second = facts(a), facts(b)
    pairs = [(name, (first.get(name, "absent"), second.get(name, "absent"))) for name in first | second]
    rows = [(name, *pair) for name, pair, _ in tables.fold(pairs) if pair[0] != pair[1]]
    if rows:
        return show([ReportTable("Differences", ["", "first", "second"], rows)]).lstrip()
    same = a.decisions() == b.decisions()
    return "The plans are the same." if same else "The plans differ only in activations' layouts."
