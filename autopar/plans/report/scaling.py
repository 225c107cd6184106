"""A job on several numbers of devices, as a table and as a plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from autopar.plans.contents import PlanContents
from autopar.plans.report.tables import ReportTable, rate, sizes
from autopar.util.units import format_bytes, format_seconds

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 470, 30, 210  # of a plot, in a picture of 490 by 250
_LINE, _GRID = "#2f6fd0", "#e3e7ee"


class Point(NamedTuple):
    """A number of devices with its plan, or else with the least that a device would have to hold."""

    devices: int
    plan: PlanContents | None
    least_bytes: float = 0


def _savings(plan: PlanContents) -> str:
    found = [f"{plan.stages.count} stages, {plan.stages.microbatches} microbatches"] if plan.stages else []
    found += [f"{plan.accumulation} microbatches"] if plan.accumulation > 1 else []
    found += [f"recomputes in {len(plan.recomputed)} blocks"] if plan.recomputed else []
    return "; ".join(found)


def scaling_table(points: Sequence[Point]) -> ReportTable:
    plans = [point.plan for point in points if point.plan]
    unit, rows = plans[0].work.unit if plans else "samples", []
    for count, plan, least_bytes in points:
        if plan is None:
            rows.append([count, "", "", "", "", "", format_bytes(least_bytes), "does not fit"])
            continue
        speeds = format_seconds(plan.step_seconds), rate(count * plan.throughput), rate(plan.throughput)
        rows.append(
            [count, sizes(plan.mesh), *speeds, f"{plan.mfu:.1%}", format_bytes(plan.peak_bytes), _savings(plan)]
        )
    title = f"{plans[0].model} on {plans[0].hardware.name}, as predicted" if plans else "Predicted"
    return ReportTable(
        title, ["devices", "mesh", "step", f"{unit}/s", f"{unit}/s a device", "MFU", "peak", "notes"], rows
    )


def _plot(title: str, counts: Sequence[int], values: dict[int, float]) -> str:
    """The counts lie on a logarithmic axis. Those without a value do not fit."""
    span, top = math.log(counts[-1] / counts[0]), 1.1 * max(values.values()) or 1
    xs = {n: _LEFT + 15 + (_RIGHT - _LEFT - 30) * (math.log(n / counts[0]) / span if span else 0.5) for n in counts}

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / top

    parts = [f'<text x="{_LEFT}" y="16">{title}</text><text x="{_RIGHT}" y="245" text-anchor="end">devices</text>']
    for tick in (top * quarter / 4 for quarter in range(5)):
        parts.append(f'<path d="M{_LEFT} {y(tick):.1f}H{_RIGHT}" stroke="{_GRID}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{rate(float(f"{tick:.3g}"))}</text>'
        )
    line = " ".join(f"{xs[n]:.1f},{y(value):.1f}" for n, value in values.items())
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_LINE}" stroke-width="2"/>')
    for n, x in xs.items():
        parts.append(f'<text x="{x:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{n}</text>')
        fill, label = (_LINE, rate(values[n])) if n in values else ("white", "does not fit")
        place = f'cx="{x:.1f}" cy="{y(values.get(n, 0)):.1f}" r="4"'
        parts.append(f'<circle {place} fill="{fill}" stroke="{_LINE}"><title>{n}: {label}</title></circle>')
    return f'<svg viewBox="0 0 490 250" width="49%">{"".join(parts)}</svg>'


def scaling_plots(points: Sequence[Point]) -> str:
    """As SVG: the throughput of all devices together, and that of one."""
    counts, plans = [point.devices for point in points], {n: plan for n, plan, _ in points if plan}
    if not plans:
        return ""
    unit, each = next(iter(plans.values())).work.unit, {n: plan.throughput for n, plan in plans.items()}
    together = _plot(f"{unit}/s", counts, {n: n * value for n, value in each.items()})
    return together + _plot(f"{unit}/s a device", counts, each)
