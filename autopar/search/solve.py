"""Chooses the layouts that make a whole step fastest, for all mesh axes together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch.fx import Node

from autopar.cost.dry_run import Usage
from autopar.errors import PlanError
from autopar.ir.graph import is_parameter, name_of, operands, producer, stored_type, type_of
from autopar.ir.layout import Layout, Shape, Split, replicated
from autopar.ir.operators import OpSharding
from autopar.search.blocks import Recomputed
from autopar.search.eliminate import Table, minimize
from autopar.search.prices import local_bytes
from autopar.search.problem import TICKS_PER_SECOND, LayoutSource, Problem
from autopar.search.stages import Stages
from autopar.search.target import Constraints

_COVER = 0.6  # the share of a step's work that comes after its first gradient and before its optimizer
_NEGLIGIBLE = 0.005  # a share of the step that is not worth searching again for
_USUAL_ERROR = 0.07  # of a predicted step


class Accumulated(NamedTuple):
    """The fastest plan within the memory limit that runs the batch in so many microbatches."""

    microbatches: int
    step_seconds: float
    recomputed_blocks: int


@dataclass(frozen=True)
class Solution:
    """The search's answer. Storage is keyed by parameter name, and all else by node name."""

    shardings: dict[str, OpSharding]
    hubs: dict[str, Layout]
    storage: dict[str, Layout]
    seconds: float
    recomputed: tuple[Recomputed, ...] = ()
    regathered: frozenset[str] = frozenset()
    tiled: tuple[frozenset[str], ...] = ()  # stretches of operators that run in tiles of tokens
    offloaded: frozenset[str] = frozenset()  # saved values that rest on the host
    tight: bool = False  # the memory limit has shaped it
    usage: Usage | None = None
    mesh: Shape = ()  # the real one, also for a pipeline
    stages: Stages | None = None  # how a pipeline is cut
    packed: bool = False  # it is for the packed graph
    accumulations: tuple[Accumulated, ...] = ()  # those that were weighed

    @property
    def own_stages(self) -> Stages:
        """For a solution that is known to have microbatches."""
        assert self.stages
        return self.stages


def total(tables: Sequence[Table], values: Sequence[int]) -> float:
    return float(sum(x.weight * x.costs[tuple(values[variable] for variable in x.variables)] for x in tables))


def _scaled(tables: Sequence[Table], factor: float) -> list[Table]:
    """Tables that share their costs still do."""
    distinct = {id(table.costs): table.costs for table in tables}
    scaled = {key: (costs * factor).round() for key, costs in distinct.items()}
    return [table._replace(costs=scaled[id(table.costs)]) for table in tables]


def search(problem: Problem, more: Sequence[Table] = (), scale: float = 1) -> Solution:
    """`more` holds further costs, which raise a step's cost by up to `scale` times."""
    tables = [*problem.times, *problem.regathers, *_scaled(problem.penalties, math.ceil(scale)), *more]
    values = minimize(problem.sizes, tables)
    if total(problem.penalties, values) == float("inf"):
        raise PlanError(_broken_pins(problem))
    if _uncovered(problem, values):
        # If gradient all-reduces cannot all hide behind backward, raise their cost and search again, twice.
        found = [values]
        for part in (0.5, 1):
            found.append(minimize(problem.sizes, tables + _scaled(problem.overlapped, part)))
        values = min(found, key=lambda each: total(tables, each) + _uncovered(problem, each))
    return solution(problem, values)


def simpler_if_as_fast(problem: Problem, fastest: Solution) -> Solution:
    """The best plan that computes with whole weights, if the predictions cannot tell it from the `fastest`.

    Split weights need blocking collectives between their products, which may well take twice their price.
    """
    weights, cost = problem.analysis.weights, fastest.seconds * TICKS_PER_SECOND

    def splits_a_weight(node: Node, sharding: OpSharding) -> bool:
        pairs = zip(operands(node), sharding.operands, strict=True)
        return node not in weights and any(x in weights and Split in map(type, layout) for x, layout in pairs)

    if not any(splits_a_weight(node, fastest.shardings[node.name]) for node in problem.operators):
        return fastest
    tables = [
        Table((variable,), np.array([round(cost) * splits_a_weight(node, each) for each in found], float))
        for node, (variable, found) in problem.operators.items()
    ]
    simple = search(problem, [table for table in tables if table.costs.any()], 2)
    doubt = min(
        _USUAL_ERROR * fastest.seconds, _blocking_seconds(problem, fastest) - _blocking_seconds(problem, simple)
    )
    return simple if simple.seconds <= fastest.seconds + doubt else fastest


def _blocking_seconds(problem: Problem, found: Solution) -> float:
    """Roughly: of the collectives on activations, in both passes."""
    analysis = problem.analysis
    wanted = {
        (x, layout)
        for node in analysis.operators
        for x, layout in zip(operands(node), found.shardings[node.name].operands, strict=True)
        if x in analysis.searched and x not in analysis.weights
    }
    return sum(
        (1 + type_of(x).requires_grad)
        * problem.time_model.reshard(home(x, found, problem.constraints), layout, type_of(x), False)
        for x, layout in wanted
    )


def _uncovered(problem: Problem, values: Sequence[int]) -> float:
    """The ticks of all-reduces that the tables count as hidden, though backward ends too soon to hide them."""
    share, hidden = problem.time_model.hardware.overlap, total(problem.overlapped, values)
    if not 0 < share < 1 or not hidden:
        return 0
    work = total(problem.times, values) - hidden * (1 - share) / share
    last = min(hidden, share * problem.time_model.last_bucket(problem.parameter_bytes) * TICKS_PER_SECOND)
    return max(hidden - _COVER * work, last if last > _NEGLIGIBLE * work else 0)


def solution(problem: Problem, values: Sequence[int]) -> Solution:
    def chosen(source: LayoutSource) -> Layout:
        return source.layouts[values[source.variable]]

    ticks = total(problem.times, values) + _uncovered(problem, values)
    shardings = {node.name: found[values[variable]] for node, (variable, found) in problem.operators.items()}
    hubs, fold = {node.name: chosen(hub) for node, hub in problem.hubs.items()}, problem.fold
    return Solution(
        shardings=shardings | {name: shardings[other] for name, other in fold.names if other in shardings},
        hubs=hubs | {name: hubs[other] for name, other in fold.names if other in hubs},
        storage={name: chosen(problem.sources[fold(node)]) for name, node in problem.analysis.parameters.items()},
        seconds=ticks / TICKS_PER_SECOND + problem.time_model.step(),
        mesh=problem.mesh,
    )


def _broken_pins(problem: Problem) -> str:
    """Solve again for the fewest broken pins, to see which operators break them."""
    soft = [table._replace(costs=(table.costs == float("inf")) * 1.0) for table in problem.penalties]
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


def home(value: Node, solution: Solution, constraints: Constraints) -> Layout:
    """The layout in which a value is made. A side value counts as whole."""
    node, number = producer(value)
    if node.op == "placeholder":
        return constraints.arrival(node, solution.storage[name_of(node)] if is_parameter(node) else None)
    sharding = solution.shardings.get(node.name)
    return sharding.results[number] if sharding else replicated(constraints.mesh)


def stored_bytes(parameter: Node, solution: Solution, constraints: Constraints) -> int:
    return local_bytes(stored_type(parameter), home(parameter, solution, constraints), constraints.mesh)
