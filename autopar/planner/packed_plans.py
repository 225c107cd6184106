"""Searches a packed graph, and decides between that and the dense graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from autopar.cost.dry_run import Usage
from autopar.errors import OptionError
from autopar.ir.layout import Layout
from autopar.planner.candidates import pipelines, unpipelined
from autopar.planner.solutions import graphs_for
from autopar.planner.targets import CallKind
from autopar.search.captured import Captured, PackedGraphs
from autopar.search.memory.fit import Candidate, DoesNotFit, best_of, is_roomy, needed_bytes
from autopar.search.solve import Solution
from autopar.search.target import Target


def solve_packed(
    targets: Sequence[Target], dense: Captured, packer: PackedGraphs, stored: Mapping[str, Layout], kind: CallKind
) -> Solution:
    """There is a target for each mesh. Time is priced at the example's counts, and memory at the fullest batch's."""
    priced = packer.captured(fullest=not packer.is_typical)
    packed = [
        Candidate(candidate.bound, functools.partial(_for_any_batch, target, dense, packer, stored, candidate))
        for target in targets
        for candidate in unpipelined(target, priced, stored, functools.partial(_measure, target, packer))
    ]
    if packer.is_required:
        if not packed:
            raise OptionError(
                'outputs="unpadded" cannot apply to a pipeline, whose stages return all of their outputs. Use '
                'outputs="auto", or another strategy.'
            )
        return best_of(packed)
    staged = [candidate for target in targets for candidate in pipelines(target, dense, stored, kind)]
    try:
        best = best_of([*packed, *staged])
        if best.stages or not packer.has_too_few_sequences(best):
            return best
        known = [Candidate(best.seconds, lambda: best)]
    except DoesNotFit:
        known = staged
    return best_of([*(candidate for target in targets for candidate in unpipelined(target, dense, stored)), *known])


def _measure(target: Target, packer: PackedGraphs, solution: Solution) -> Usage:
    return graphs_for(target, packer.captured(solution, fullest=True), solution).measure()


def _for_any_batch(
    target: Target, dense: Captured, packer: PackedGraphs, stored: Mapping[str, Layout], for_example: Candidate
) -> Solution:
    """The example's plan if it leaves room for a batch with no dead token, and else a plan for that batch."""
    limit, fullest = target.memory_limit, functools.partial(packer.captured, fullest=True)
    try:
        solution = best_of([for_example])
        fits = is_roomy(dense.analysis, limit // packer.shares(solution).num_bins)
        fits = fits or needed_bytes(solution.usage or _measure(target, packer, solution)) <= limit
    except DoesNotFit:
        fits = False
    if not fits:
        solution = best_of(unpipelined(target, fullest(), stored, functools.partial(_measure, target, packer)))
    return dataclasses.replace(solution, packed=True, usage=None)
