"""Chooses a mesh and all layouts for a captured graph: from a saved plan, or by searching."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from autopar.ir.layout import Layout
from autopar.planner.accumulation import Accumulator, solve_in_microbatches
from autopar.planner.candidates import pipeline_axis, pipelines, unpipelined
from autopar.planner.packed_plans import solve_packed
from autopar.planner.targets import CallKind, on_mesh
from autopar.plans.decisions import recall
from autopar.plans.plan import Plan
from autopar.search.captured import Captured
from autopar.search.memory.fit import Candidate, best_of
from autopar.search.solve import Solution
from autopar.search.target import Target
from autopar.util.garbage import collecting_rarely


@collecting_rarely()
def solve(
    target: Target, captured: Captured, stored: Mapping[str, Layout], kind: CallKind, saved: Plan | None = None
) -> Solution:
    """`stored` holds the layouts that parameters already have, and must keep."""
    if saved:
        stored = {name: x for name, x in saved.stored.items() if name in captured.analysis.parameters} | dict(stored)
        if solution := recall(saved, captured, stored, kind.may_use_microbatches, target.hardware):
            return solution
    keeps_mesh = stored or kind is CallKind.SUBGRAPH or captured.needs_this_mesh
    targets = [on_mesh(target, mesh) for mesh in ([target.mesh] if keeps_mesh else target.meshes)]
    may_accumulate = kind.may_use_microbatches and pipeline_axis(target, stored) is None
    if may_accumulate and isinstance(target.accumulation, int) and target.accumulation > 1:
        return best_of(x for each in targets for x in Accumulator(each, captured).asked_for(stored))
    whole = _whole_batch(targets, captured, stored, kind)
    if not may_accumulate or target.accumulation == 1 or captured.program.kept:
        return best_of(whole)
    # Ahead of the first call, a plan has to suit plain calls too, unless the user has asked for accumulation.
    is_last_resort = kind is CallKind.EXAMPLE and target.accumulation is None
    return solve_in_microbatches(targets, captured, stored, whole, is_last_resort)


def _whole_batch(
    targets: Sequence[Target], captured: Captured, stored: Mapping[str, Layout], kind: CallKind
) -> Iterator[Candidate]:
    """The ways to plan that do not accumulate. There is a target for each mesh."""
    if captured.packer and captured.packer.pays:
        yield Candidate(0, functools.partial(solve_packed, targets, captured, captured.packer, stored, kind))
        return
    for target in targets:
        yield from unpipelined(target, captured, stored)
        yield from pipelines(target, captured, stored, kind)
