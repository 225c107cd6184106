"""The ways to plan a whole batch on one mesh, each with a lower bound on its time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

from autopar.cost.dry_run import Usage
from autopar.ir.layout import Layout, owner_of
from autopar.planner.accumulation import activation_bytes
from autopar.planner.pipelines import Pipeliner
from autopar.planner.solutions import measure
from autopar.planner.targets import CallKind
from autopar.search.captured import Captured
from autopar.search.memory.fit import COPIES, Candidate, fitting, is_roomy
from autopar.search.prices import time_model_for
from autopar.search.problem import Problem
from autopar.search.solve import Solution, search, simpler_if_as_fast
from autopar.search.strategies import STAGES
from autopar.search.target import Target

_SLOW_FLOPS_PER_BYTE = 300
_MAX_STAGES = 32  # for `auto`


def problem_for(target: Target, captured: Captured, stored: Mapping[str, Layout]) -> Problem:
    time_model = time_model_for(captured, target.hardware, target.mesh)
    return Problem(captured, target.constraints(captured.exits, stored), time_model)


def pipeline_axis(target: Target, stored: Mapping[str, Layout]) -> int | None:
    """The axis that has to be a pipeline's: by the strategy, or as parameters are stored already."""
    named = [axis for axis, role in enumerate(target.roles) if role is STAGES and target.mesh[axis] > 1]
    owners = filter(None, map(owner_of, stored.values()))
    return named[0] if named else next((owner[0] for owner in owners), None)


def unpipelined(
    target: Target,
    captured: Captured,
    stored: Mapping[str, Layout],
    usage_of: Callable[[Solution], Usage] | None = None,
) -> Iterator[Candidate]:
    if pipeline_axis(target, stored) is None:
        problem = problem_for(target, captured, stored)
        usage_of = usage_of or functools.partial(measure, target, captured)
        fastest, is_open = search(problem), all(role.is_open for role in target.roles) and not target.pins
        if is_open and COPIES * problem.parameter_bytes < target.memory_limit:
            fastest = simpler_if_as_fast(problem, fastest)
        yield fitting(problem, fastest, target.memory_limit, usage_of)


def pipelines(target: Target, captured: Captured, stored: Mapping[str, Layout], kind: CallKind) -> Iterator[Candidate]:
    axis = pipeline_axis(target, stored)
    if axis is None and not stored:
        axis = _axis_worth_trying(target, captured, kind)
    if axis is not None:
        kept = 0 if is_roomy(captured.analysis, target.memory_limit) else activation_bytes(captured, target)
        yield from Pipeliner.packing(target, captured, axis, kind.may_use_microbatches).candidates(stored, kept)


def _axis_worth_trying(target: Target, captured: Captured, kind: CallKind) -> int | None:
    """For `auto`. The first axis crosses hosts. Without microbatches, only a slow link speaks for stages."""
    axis = next((axis for axis, size in enumerate(target.mesh) if size > 1), None)
    if axis is None or not target.roles[axis].is_open or target.pins:
        return None
    if target.mesh[axis] > min(captured.analysis.num_products, _MAX_STAGES):
        return None
    if kind.may_use_microbatches:
        return None if captured.program.kept else axis  # microbatches could not give the model these tensors
    is_slow = target.hardware.link(target.mesh, (axis,)).bandwidth < target.hardware.flops / _SLOW_FLOPS_PER_BYTE
    return axis if kind is CallKind.CALL and is_slow else None
