"""Chooses the layouts that make a whole step fastest, for all mesh axes together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autopar.cost.dry_run import Usage
from autopar.errors import PlanError
from autopar.layout import Layout
from autopar.passes.eliminate import Table, minimize
from autopar.passes.options import Option
from autopar.passes.problem import TICKS_PER_SECOND, Problem


class Recomputed(NamedTuple):
    """Operators that run again in the backward pass: a `whole` block, or its cheap ones."""

    label: str
    whole: bool
    operators: frozenset[str]
    others: frozenset[str]  # the rest of the block


@dataclass(frozen=True)
class Solution:
    """Storage is keyed by parameter name, and all else by node name."""

    options: dict[str, Option]
    hubs: dict[str, Layout]
    storage: dict[str, Layout]
    seconds: float
    recomputed: tuple[Recomputed, ...] = ()
    regathered: frozenset[str] = frozenset()
    tight: bool = False  # the memory limit has shaped it
    usage: Usage | None = None
    mesh: tuple[int, ...] = ()  # where the planner chose it
    stages: Any = None  # how a pipeline is cut


def total(tables: Sequence[Table], values: Sequence[int]) -> float:
    return float(sum(costs[tuple(values[variable] for variable in variables)] for variables, costs in tables))


def search(problem: Problem, more: Sequence[Table] = (), scale: float = 1) -> Solution:
    """`more` holds further costs, which make a step up to `scale` times as dear."""
    scaled = {id(costs): costs * math.ceil(scale) for _, costs in problem.penalties}
    penalties = [Table(variables, scaled[id(costs)]) for variables, costs in problem.penalties]
    values = minimize(problem.sizes, [*problem.times, *penalties, *more])
    if total(problem.penalties, values) == float("inf"):
        raise PlanError(_broken_pins(problem))
    return solution(problem, values)


def _ticks(problem: Problem, values: Sequence[int]) -> float:
    """No more traffic can hide than there is other work to hide behind."""
    ticks, exposed, share = (
        total(problem.times, values),
        total(problem.overlapped, values),
        problem.clock.hardware.overlap,
    )
    return max(ticks, exposed / (1 - share)) if share < 1 else ticks


def solution(problem: Problem, values: Sequence[int]) -> Solution:
    return Solution(
        options={node.name: found[values[variable]] for node, (variable, found) in problem.operators.items()},
        hubs={node.name: hub.layouts[values[hub.variable]] for node, hub in problem.hubs.items()},
        storage={
            node.meta["name"]: source.layouts[values[source.variable]]
            for node, source in problem.sources.items()
            if node.meta.get("role") == "parameter"
        },
        seconds=_ticks(problem, values) / TICKS_PER_SECOND + problem.clock.step(),
    )


def _broken_pins(problem: Problem) -> str:
    """Solve again for the fewest broken pins, to see which operators break them."""
    soft = [Table(variables, (costs == float("inf")) * 1.0) for variables, costs in problem.penalties]
    values = minimize(problem.sizes, soft)
    broken = {variable for table in soft if total([table], values) for variable in table.variables}
    owners = {variable: node for node, (variable, _) in problem.operators.items()}
    owners |= {hub.variable: node for node, hub in problem.hubs.items()}
    nodes = [owners[variable] for variable in sorted(broken) if variable in owners]
    names = sorted({name for node in nodes for name in problem.pins_behind(node)})
    return (
        f"The pins on {', '.join(names)} cannot hold: the operators that use them have no way to run on those "
        "layouts together. Pin fewer parameters, and the search fills in the rest."
    )
