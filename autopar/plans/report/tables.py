"""A plan's facts as tables of text, for the terminal and the HTML report alike. Repeated blocks stand once."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from autopar.ir.layout import format_layout
from autopar.plans.contents import Alternative, PlanContents
from autopar.util.units import format_bytes, format_seconds

LEGEND = (
    "One placement per axis. S(d): split along dimension d. R: whole. V: whole, and its gradient is summed over the "
    "axis. P: added once."
)
_INDEX = re.compile(r"(?<![^.])\d+(?![^. ])")


def fold(rows: Iterable[tuple[str, object]]) -> list[tuple[str, Any, int]]:
    """Merge rows that differ only in the indices within their names: `blocks.0-31.norm`, its facts, and 32."""
    groups: dict[tuple[str, object], list[str]] = collections.defaultdict(list)
    for name, facts in rows:
        groups[_INDEX.sub("\0", name), facts].append(name)
    folded = []
    for (pattern, facts), names in groups.items():
        for indices in zip(*map(_INDEX.findall, names), strict=True):
            pattern = pattern.replace("\0", _ranges(sorted(set(map(int, indices)))), 1)
        folded.append((pattern, facts, len(names)))
    return folded


def without_indices(name: str) -> str:
    return _INDEX.sub("*", name)


def _ranges(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(a) if a == b else f"{a}-{b}" for a, b in runs]
    return ",".join(words if len(words) <= 4 else [*words[:2], "..", words[-1]])


class ReportTable(NamedTuple):
    """A table without rows is not shown."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


def sizes(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def summary(plan: PlanContents) -> list[str]:
    uses = sorted(plan.memory.items(), key=lambda use: (-use[1], use[0]))
    memory = ", ".join(f"{what} {format_bytes(size)}" for what, size in uses)
    likely = " to ".join(map(format_seconds, plan.step_seconds_range))
    lines = [
        f"Plan for {plan.model} on a mesh of {sizes(plan.mesh)} ({plan.hardware.name}), strategy {plan.strategy!r}",
        f"Predicted per rank and step: {format_seconds(plan.step_seconds)} (likely {likely}), "
        f"{format_bytes(plan.wire_bytes)} sent, {format_bytes(plan.peak_bytes)} of {format_bytes(plan.memory_limit)} "
        "at the peak",
        f"At the peak: {memory}",
    ]
    if (work := plan.work).size and work.flops:
        device = "a rank" if plan.hardware.device == "cpu" else "a GPU"
        setting = f"products in {work.precision}, optimizer {plan.optimizer}"
        lines.insert(2, f"Throughput: {rate(plan.throughput)} {work.unit}/s {device}, {plan.mfu:.1%} MFU ({setting})")
    if stages := plan.stages:
        why = f", because {stages.whole_batch_because}" if stages.whole_batch_because else ""
        how = f"{stages.schedule} over {stages.microbatches} microbatch{'es' if stages.microbatches > 1 else ''}{why}"
        how = how if stages.stepping else "one stage after another; autopar.train_step would overlap them"
        lines.append(f"Pipeline of {stages.count} stages on axis {stages.axis}: {how}")
    if plan.accumulation > 1:
        lines.append(f"autopar.train_step runs the batch in {plan.accumulation} microbatches, and sums their gradients")
    return lines


def timing(plan: PlanContents) -> list[ReportTable]:
    """The schedules and the counts of microbatches that were weighed."""

    def marked(name: object, is_chosen: bool) -> str:
        return f"{name} (chosen)" if is_chosen else str(name)

    schedules = [
        (marked(name, name == stages.schedule), format_seconds(step), format_seconds(idle))
        for stages in filter(None, [plan.stages])
        for name, step, idle in stages.compared
    ]
    counts = [
        (marked(microbatches, microbatches == plan.accumulation and not plan.stages), format_seconds(step), blocks)
        for microbatches, step, blocks in plan.accumulations
    ]
    return [
        ReportTable("Schedules", ["schedule", "step", "a stage idles, on average"], schedules),
        ReportTable("Accumulation, within the memory limit", ["microbatches", "step", "recomputed blocks"], counts),
    ]


def methods(plan: PlanContents) -> ReportTable:
    rows = [(x.operators, x.name + " (chosen)" * x.chosen, format_seconds(x.step_seconds)) for x in plan.methods]
    title = "Algorithms, each with all else free, and without a memory limit or microbatches"
    return ReportTable(title, ["operators", "run by", "step"], rows)


def comparison(plan: PlanContents) -> ReportTable:
    def row(x: Alternative) -> Sequence[str]:
        if not x.mesh:
            return x.strategy, "none fits", "", "", ""
        memory = format_bytes(x.peak_bytes) + (" (over the limit)" if x.peak_bytes > plan.memory_limit else "")
        return x.strategy, sizes(x.mesh), format_seconds(x.step_seconds), memory, format_bytes(x.wire_bytes)

    own = Alternative("this plan", plan.mesh, plan.step_seconds, plan.peak_bytes, plan.wire_bytes)
    rows = [*map(row, (own, *plan.alternatives))] if plan.alternatives else []
    title = "Beside the named strategies, which get no memory limit"
    return ReportTable(title, ["strategy", "mesh", "step", "peak", "sent"], rows)


def parameters(plan: PlanContents) -> ReportTable:
    again = set(plan.regathered)

    def facts(name: str) -> tuple[str, str, str]:
        computed = plan.computed.get(name)
        used = "unused" if computed is None else format_layout(computed) + (", gathered again" if name in again else "")
        return sizes(plan.shapes[name]), re.sub(r"stage \d+", "stage", format_layout(plan.stored[name])), used

    rows = [(name, *found) for name, found, _ in fold((name, facts(name)) for name in plan.stored)]
    return ReportTable("Parameters", ["name", "shape", "stored", "computed with"], rows)


def collectives(plan: PlanContents) -> ReportTable:
    folded = fold((c.module or "(model)", (c.phase, c.kind, c.axes, c.sent_bytes)) for c in plan.collectives)
    rows = [
        (name, phase, kind, ",".join(map(str, axes)), count, format_bytes(sent))
        for name, (phase, kind, axes, sent), count in sorted(folded, key=lambda row: -row[1][3] * row[2])
    ]
    columns = ["for", "pass", "kind", "axis", "count", "bytes sent by each"]
    return ReportTable("Collectives, the most bytes first", columns, rows)


def details(plan: PlanContents) -> list[ReportTable]:
    stages = [(at % plan.stages.count, x) for at, x in enumerate(plan.stages.labels)] if plan.stages else []
    recomputed = [(name, "all" if whole else "cheap operators", count) for name, whole, count in fold(plan.recomputed)]
    folded = fold((u.module or "(model)", (u.operator, u.reason, u.flops, u.input_bytes)) for u in plan.unsplit)
    unsplit = [
        (name, op, count, format_bytes(size), f"{flops:.2g}" if flops else "", reason)
        for name, (op, reason, flops, size), count in folded
    ]
    breaks = [row[:2] for row in fold((name or "(model)", _INDEX.sub("*", why)) for name, why in plan.breaks)]
    done = [(x.name, "applied" if x.applied else "not applied", x.detail) for x in plan.optimizations]
    return [
        ReportTable("Optimizations", ["optimization", "status", "where, or why not"], done),
        ReportTable("Stages", ["stage", "runs"], stages),
        ReportTable("Recomputed in backward", ["block", "what", "count"], recomputed),
        ReportTable("Runs unsplit", ["module", "operator", "count", "whole inputs", "FLOPs", "because"], unsplit),
        ReportTable("Runs in Python on whole tensors, around split children", ["module", "because"], breaks),
    ]
