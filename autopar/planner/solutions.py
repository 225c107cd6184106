"""What follows from the search's answer: where the parameters are stored, each rank's code, and a step's memory."""

from __future__ import annotations

import dataclasses

from autopar.cost.dry_run import Usage
from autopar.ir.layout import Layout, Shape
from autopar.ir.sizes import Formula, PerShape
from autopar.planner.graphs import Graphs, Lowered
from autopar.planner.pipelines import Pipeliner
from autopar.plans.plan import Plan
from autopar.runtime.nodes.region import CodeCache
from autopar.search.captured import Captured
from autopar.search.solve import Solution
from autopar.search.target import Target
from autopar.util.garbage import collecting_rarely


def _pipeliner(target: Target, captured: Captured, solution: Solution) -> Pipeliner:
    return Pipeliner(target, captured.solved_by(solution), solution.own_stages.axis, solution.own_stages.stepping)


def storage(target: Target, captured: Captured, solution: Solution) -> dict[str, Layout]:
    return _pipeliner(target, captured, solution).storage(solution) if solution.stages else solution.storage


def graphs_for(target: Target, captured: Captured, solution: Solution) -> Graphs:
    if solution.stages:
        return _pipeliner(target, captured, solution).graphs(solution)
    captured = captured.solved_by(solution)
    return Graphs(target, captured, solution, target.constraints(captured.exits, {}))


@collecting_rarely()
def lower(target: Target, captured: Captured, solution: Solution, coordinate: Shape, cache: CodeCache) -> Lowered:
    """The code of the rank at `coordinate`."""
    return graphs_for(target, captured, solution).lower(coordinate, cache, target.model_name)


def measure(target: Target, captured: Captured, solution: Solution) -> Usage:
    return solution.usage or graphs_for(target, captured, solution).measure()


def serves(target: Target, captured: Captured, solution: Solution, plan: Plan) -> PerShape[bool]:
    """Whether the plan of a graph with symbolic sizes suits a call. A packed one must suit its fullest batch."""
    assert captured.program.symbols
    planned, packer = captured.program.symbols.planned, captured.packer
    if not (solution.packed and packer):
        return graphs_for(target, captured, solution).serves(plan, planned)
    graphs, shares = graphs_for(target, packer.captured(solution, fullest=True), solution), packer.shares(solution)
    suits = graphs.serves(dataclasses.replace(plan, measure=graphs.measure), packer.fullest_sizes(planned, shares))
    symbols = [Formula(name, None, planned) for name in planned.symbols]
    return PerShape(symbols, lambda sizes: packer.fullest_sizes(sizes, shares)[suits])
