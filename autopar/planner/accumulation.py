"""Chooses in how many microbatches `train_step` runs a batch. It runs them as a pipeline of a single stage.

More of them never make the arithmetic faster, so they are tried only where memory has cost the whole batch something.
The search starts where a microbatch's activations should fit, and halves or doubles the count while that helps.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from autopar.ir.graph import is_lazy
from autopar.ir.layout import Layout
from autopar.ir.nodes import Outcome
from autopar.planner.pipelines import Pipeliner, even_count
from autopar.search.blocks import saved_bytes
from autopar.search.captured import Captured
from autopar.search.memory.fit import Candidate, DoesNotFit, best_of, is_roomy
from autopar.search.solve import Accumulated, Solution
from autopar.search.stages import MAX_MICROBATCHES
from autopar.search.target import Target

TITLE = "accumulate gradients"
_HOPELESS = 4  # activations of so many times the memory limit
_LAST_RESORT = 1e30  # seconds: after every plan that may fit, and before those that hardly can
_WORTHWHILE = 0.995  # the most that another count's time may be, as a share of the best so far


def activation_bytes(captured: Captured, target: Target) -> float:
    """What a rank would keep for backward of the whole batch, if that were split evenly."""
    analysis = captured.analysis
    kept = analysis.per_operator(lambda x: 0 if is_lazy(x) else saved_bytes(x, analysis, captured.saved_tensors))
    return float(kept.sum()) / math.prod(target.mesh)


class Accumulator:
    """Searches one mesh."""

    def __init__(self, target: Target, captured: Captured) -> None:
        self._target, self._captured = target, captured
        self._pipeliner = Pipeliner.packing(target, captured, None, True)
        self.weighed: list[Accumulated] = []

    def asked_for(self, stored: Mapping[str, Layout]) -> Iterator[Candidate]:
        assert isinstance(self._target.accumulation, int)
        count = even_count(self._pipeliner.num_rows, self._target.accumulation)
        yield self._pipeliner.candidate(count, stored)

    def _counts(self) -> list[int]:
        """Rising. A microbatch has as many rows for every rank, or at last fewer rows than there are ranks."""
        rows, ranks = self._pipeliner.num_rows, math.prod(self._target.mesh)
        sizes = [math.ceil(ranks * 2.0**power) for power in range(-ranks.bit_length(), rows.bit_length())]
        return sorted({math.ceil(rows / size) for size in sizes if 1 < math.ceil(rows / size) <= MAX_MICROBATCHES})

    def best(self, stored: Mapping[str, Layout]) -> Solution:
        """Raises DoesNotFit if no count fits, as where the model mixes the rows of its batch."""
        if not (counts := self._counts()):
            raise DoesNotFit.beside_others("")
        if why := self._pipeliner.why_whole(counts[0]):
            raise DoesNotFit.beside_others(f"It cannot run in microbatches, since {why}.")
        estimates = self._climb(counts, stored)
        # A dry run has the last word. If it refutes the best estimate, more microbatches take less memory.
        first = min(estimates, key=lambda count: estimates[count].seconds, default=counts[-1])
        tries = dict.fromkeys([*counts[counts.index(first) :][:2], counts[-1]])
        best = best_of(Candidate(math.inf, functools.partial(self._fitted, count, stored)) for count in tries)
        estimates[best.own_stages.microbatches] = best
        self.weighed = [Accumulated(count, x.seconds, len(x.recomputed)) for count, x in sorted(estimates.items())]
        return dataclasses.replace(best, accumulations=tuple(self.weighed))

    def _fitted(self, count: int, stored: Mapping[str, Layout]) -> Solution:
        return best_of([self._pipeliner.candidate(count, stored)])

    def _climb(self, counts: list[int], stored: Mapping[str, Layout]) -> dict[int, Solution]:
        """Estimates for the counts around the fastest, as far as they fit."""
        found: dict[int, Solution | None] = {}

        def seconds(at: int) -> float:
            if at not in found and 0 <= at < len(counts):
                found[at] = self._pipeliner.estimate(counts[at], stored)
            return solution.seconds if (solution := found.get(at)) else math.inf

        needed = 3 * activation_bytes(self._captured, self._target) / self._target.memory_limit
        by_rank = math.ceil(self._pipeliner.num_rows / math.prod(self._target.mesh))
        at = next((at for at, count in enumerate(counts) if count >= min(needed, by_rank)), len(counts) - 1)
        while seconds(at) == math.inf and at + 1 < len(counts):
            at += 1
        for step in (1, -1) if getattr(found[at], "tight", False) else (-1,):
            while seconds(at + step) < _WORTHWHILE * seconds(at):
                at += step
        return {counts[at]: solution for at, solution in found.items() if solution}


def solve_in_microbatches(
    targets: Sequence[Target],
    captured: Captured,
    stored: Mapping[str, Layout],
    whole_batch: Iterable[Candidate],
    is_last_resort: bool,
) -> Solution:
    """The fastest of the whole batch's plan and those in microbatches. There is a target for each mesh.

    As a last resort, they only take the place of a plan that does not exist, or that needs `train_step` anyway.
    """
    if is_roomy(captured.analysis, targets[0].memory_limit):
        return best_of(whole_batch)
    accumulators = [Accumulator(target, captured) for target in targets]

    @functools.cache
    def in_microbatches() -> Solution:
        """With accumulation the mesh's shape matters little. The first that fits is taken: the hosts' own leads."""
        return best_of(Candidate(math.inf, functools.partial(each.best, stored)) for each in accumulators)

    overflows = activation_bytes(captured, targets[0]) > _HOPELESS * targets[0].memory_limit
    if overflows and not is_last_resort:  # the whole batch would have to recompute nearly everything
        with contextlib.suppress(DoesNotFit):
            if not in_microbatches().recomputed:
                return in_microbatches()
    whole = best_of([*whole_batch, Candidate(_LAST_RESORT, in_microbatches)])
    if not whole.stages and (is_last_resort or not whole.tight):
        return whole
    best = best_of([Candidate(0, lambda: whole), Candidate(0, in_microbatches)])
    weighed = [each for x in accumulators for each in x.weighed]
    first = [] if whole.stages else [Accumulated(1, whole.seconds, len(whole.recomputed))]
    return dataclasses.replace(best, accumulations=(*first, *sorted(weighed)) if weighed else ())


def describe_accumulation(solution: Solution, asked: int | str | None) -> list[Outcome]:
    stages = solution.stages
    if stages and stages.axis is not None:
        return []
    if stages and stages.microbatches > 1:
        return [Outcome(TITLE, True, f"train_step runs the batch in {stages.microbatches} microbatches")]
    if stages:
        return [Outcome(TITLE, False, stages.whole_batch_because or "the batch has one row")]
    why = "the whole batch is predicted to be faster" if solution.accumulations else "the whole batch fits"
    if asked == 1 or (solution.tight and not solution.accumulations):
        why = 'it is for train_step, on a model that keeps its rows apart; make_plan weighs it with accumulation="auto"'
    return [Outcome(TITLE, False, why)] if asked or solution.tight else []
