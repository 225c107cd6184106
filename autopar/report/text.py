"""A plan as text. Repeated blocks stand once."""

from __future__ import annotations

import collections
import io
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from autopar.layout import Layout
from autopar.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from autopar.plan import Plan

_INDEX = re.compile(r"(?<![^.])\d+(?![^. ])")


def fold(rows: Iterable[tuple[str, Any]]) -> list[tuple[str, Any, int]]:
    """Merge rows that differ only in the indices within their names: `blocks.0-31.norm`, its facts, and 32."""
    groups: dict[tuple[str, Any], list[str]] = collections.defaultdict(list)
    for name, facts in rows:
        groups[_INDEX.sub("\0", name), facts].append(name)
    folded = []
    for (pattern, facts), names in groups.items():
        for indices in zip(*map(_INDEX.findall, names), strict=True):
            pattern = pattern.replace("\0", _ranges(sorted(set(map(int, indices)))), 1)
        folded.append((pattern, facts, len(names)))
    return folded


def _ranges(numbers: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    words = [str(a) if a == b else f"{a}-{b}" for a, b in runs]
    return ",".join(words if len(words) <= 4 else [*words[:2], "..", words[-1]])


def _layout(layout: Layout) -> str:
    return " ".join(map(str, layout))


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    table = Table(
        *(Column(name, overflow="fold") for name in columns),
        title=title,
        title_justify="left",
        box=None,
        pad_edge=False,
    )
    for row in rows:
        # Names come from the model, so they are neither markup nor control codes.
        table.add_row(*(Text("".join(c if c.isprintable() else "?" for c in str(cell))) for cell in row))
    return table


def _parameters(plan: Plan) -> Table:
    again = set(plan.regathered)

    def facts(name: str) -> tuple[str, str, str]:
        shape, stored = plan.shapes[name], plan.stored[name]
        computed = plan.computed.get(name)
        used = "unused" if computed is None else _layout(computed) + ", gathered again for backward" * (name in again)
        return " x ".join(map(str, shape)), _layout(stored), used

    rows = [(name, *found) for name, found, _ in fold((name, facts(name)) for name in plan.stored)]
    return _table("Parameters", ["name", "shape", "stored", "computed with"], rows)


def _collectives(plan: Plan) -> Table:
    folded = fold((c.module or "(model)", (c.phase, c.kind, c.axes, c.sent_bytes)) for c in plan.collectives)
    rows = [
        (name, phase, kind, ",".join(map(str, axes)), count, format_bytes(sent))
        for name, (phase, kind, axes, sent), count in folded
    ]
    return _table("Collectives", ["for", "pass", "kind", "axis", "count", "bytes sent by each"], rows)


def _recomputed(plan: Plan) -> Table:
    rows = [(name, "all" if whole else "cheap operators", count) for name, whole, count in fold(plan.recomputed)]
    return _table("Recomputed in backward", ["block", "what", "count"], rows)


def _unsplit(plan: Plan) -> Table:
    folded = fold((u.module or "(model)", (u.operator, u.reason, u.flops, u.input_bytes)) for u in plan.unsplit)
    rows = [
        (name, op, count, format_bytes(size), f"{flops:.2g}" if flops else "", reason)
        for name, (op, reason, flops, size), count in folded
    ]
    return _table("Runs unsplit", ["module", "operator", "count", "whole inputs", "FLOPs", "because"], rows)


def _breaks(plan: Plan) -> Table:
    rows = [
        (name, why) for name, why, _ in fold((name or "(model)", _INDEX.sub("*", why)) for name, why in plan.breaks)
    ]
    return _table("Runs in Python on whole tensors, around split children", ["module", "because"], rows)


def render(plan: Plan) -> str:
    memory = ", ".join(f"{purpose} {format_bytes(size)}" for purpose, size in plan.memory.items())
    console = Console(file=(buffer := io.StringIO()), width=240, color_system=None, markup=False, emoji=False)
    mesh = " x ".join(map(str, plan.mesh))
    console.print(f"Plan for {plan.model} on a mesh of {mesh} ({plan.hardware.name}), strategy {plan.strategy!r}")
    console.print(
        f"Predicted per rank and step: {format_seconds(plan.step_seconds)}, {format_bytes(plan.wire_bytes)} sent, "
        f"{format_bytes(plan.peak_bytes)} of {format_bytes(plan.memory_limit)} at the peak"
    )
    console.print(f"At the peak: {memory}")
    if stages := plan.stages:
        why = f", because {stages.whole_batch_because}" if stages.whole_batch_because else ""
        how = f"{stages.schedule} over {stages.microbatches} microbatch{'es' * (stages.microbatches > 1)}{why}"
        how = how if stages.stepping else "one stage after another; autopar.train_step would overlap them"
        console.print(f"Pipeline of {stages.count} stages on axis {stages.axis}: {how}\n")
        console.print(
            _table("Stages", ["stage", "runs"], [(at % stages.count, x) for at, x in enumerate(stages.labels)])
        )
    for table in (_parameters(plan), _collectives(plan), _recomputed(plan), _unsplit(plan), _breaks(plan)):
        if table.row_count:
            console.print()
            console.print(table)
    console.print(
        "\nOne placement per axis. S(d): split along dimension d. R: whole. V: whole, and its gradient is summed over "
        "the axis. P: added once."
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
