"""Finds the fastest plan within a limit in bytes.

Layouts are searched at rising prices for memory. Each result is then trimmed block by block, by gathering or computing
again, and the fastest that a dry run confirms wins.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from autopar.cost.dry_run import Usage
from autopar.cost.time import Cover
from autopar.errors import PlanError
from autopar.ir.graph import operands, result_types, stored_type
from autopar.ir.operators import OpSharding
from autopar.search.eliminate import Table
from autopar.search.memory.footprint import Footprint
from autopar.search.prices import local_bytes
from autopar.search.problem import TICKS_PER_SECOND, LayoutSource, Problem
from autopar.search.propagate import Analysis
from autopar.search.solve import Solution, search
from autopar.util.units import format_bytes

# Room for what kernels allocate inside themselves, which a dry run does not see.
HEADROOM = 1.03
# The price of all of the fastest plan's memory, in units of its step time.
_PRICES = (0.02, 0.1, 0.5, 2.5, 12, 1000)
_MAX_DRY_RUNS = 4
_DOUBT, _HOPELESS = 1.15, 1.5  # the factors by which an estimate of memory may well be off, and hardly ever is
COPIES = 4  # of a trained parameter, at most: itself, its gradient and AdamW's two moments


class Holding(NamedTuple):
    """The bytes that a choice keeps for backward, and the ticks that it would take to make them again instead."""

    size: np.ndarray
    redo: Any


class Candidate(NamedTuple):
    """A way to plan, with a time that it cannot beat."""

    bound: float
    finish: Callable[[], Solution | Candidate]  # it may first give a tighter bound


def best_of(candidates: Iterable[Candidate]) -> Solution:
    """Work on a candidate goes on only while its bound leaves hope. Among equals the earlier one wins."""
    best, failures = None, []
    heapq.heapify(waiting := [(each.bound, number, each) for number, each in enumerate(candidates)])
    while waiting and (best is None or waiting[0][0] < best.seconds):
        _, number, candidate = heapq.heappop(waiting)
        try:
            found = candidate.finish()
        except DoesNotFit as error:
            failures.append(error)
        else:
            if isinstance(found, Candidate):
                heapq.heappush(waiting, (found.bound, number, found))
            elif best is None or found.seconds < best.seconds:
                best = found
    if best is None:
        # The figure has to serve a script that calls the model itself, where a pipeline has no microbatches.
        shown = min(failures, key=lambda each: (each.pipelined, each.least_bytes))
        remarks = {str(each) for each in failures if each.least_bytes == math.inf}
        if (least := min(failures, key=lambda each: each.least_bytes)).least_bytes < shown.least_bytes:
            remarks.add(f"{least.way} under train_step, it needs only {format_bytes(least.least_bytes)}.")
        shown.least_bytes_in_any_way = min(min(each.least_bytes, each.least_bytes_in_any_way) for each in failures)
        shown.args = (" ".join([str(shown), *sorted(each for each in remarks if each not in str(shown))]),)
        raise shown
    return best


class DoesNotFit(PlanError):
    """No plan of one candidate is within the memory limit."""

    least_bytes: float = 0
    least_bytes_in_any_way = math.inf  # also in those that need `train_step`
    pipelined, way = False, "As a pipeline"

    @staticmethod
    def beside_others(remark: str) -> DoesNotFit:
        """For a candidate that does not apply. The remark is added to another's message."""
        error = DoesNotFit(remark)
        error.least_bytes, error.pipelined = math.inf, True
        return error


def is_roomy(analysis: Analysis, limit: int) -> bool:
    """Whether any plan fits, by a wide margin."""
    return 2 * COPIES * analysis.total_bytes < limit


def needed_bytes(usage: Usage) -> int:
    return max(math.ceil(usage.peak_bytes * HEADROOM), usage.with_outputs)


def fitting(problem: Problem, fastest: Solution, limit: int, measure: Callable[[Solution], Usage]) -> Candidate:
    """`fastest` is the search's answer without a limit. A plan whose estimate leaves no hope gets no dry run."""
    return Candidate(fastest.seconds, functools.partial(_estimate, problem, fastest, limit, measure))


def _estimate(
    problem: Problem, fastest: Solution, limit: int, measure: Callable[[Solution], Usage]
) -> Solution | Candidate:
    nodes = problem.analysis.graph.nodes
    roomy = is_roomy(problem.analysis, limit)
    if roomy and not problem.constraints.asks_for_savings and not any("region" in node.meta for node in nodes):
        return fastest
    fitter = _Fitter(problem, measure)
    footprint = fitter.footprint(fastest)
    fastest, estimate = footprint.fastest()
    if roomy or (estimate < _HOPELESS * limit and fitter.needs(fastest) <= limit):
        return fitter.measured(fastest)
    footprints = fitter.at_rising_prices(footprint, limit / _DOUBT)
    offers = [each.fastest(limit * _DOUBT) for each in footprints]
    hope = min((solution.seconds for solution, peak in offers if peak <= limit * _DOUBT), default=fastest.seconds)
    if min(peak for _, peak in offers) > _HOPELESS * limit:  # dry runs are left to the message, if nothing else fits
        hope = math.inf
    return Candidate(hope, functools.partial(_confirm, problem, fitter, footprints, limit))


def _confirm(problem: Problem, fitter: _Fitter, footprints: list[Footprint], limit: int) -> Solution:
    if not (found := [*fitter.within(footprints, limit)]):
        hopeful, footprints = footprints, fitter.at_rising_prices(footprints[0])
        found = [*fitter.within(footprints, limit)] if len(footprints) > len(hopeful) else []
    found = found or [fitter.smallest(footprints)]
    best = fitter.measured(min(found, key=lambda solution: solution.seconds))
    if fitter.needs(best) > limit:
        error = DoesNotFit(_explain(problem, limit, fitter.needs(best), best))
        error.least_bytes, error.pipelined = fitter.needs(best), bool(problem.constraints.num_stages)
        error.way = "In microbatches" if problem.constraints.num_stages == 1 else error.way
        raise error
    return dataclasses.replace(best, tight=True)


def estimate_fit(problem: Problem, fastest: Solution, limit: int) -> Solution | None:
    """What `fitting` is likely to give, without its dry runs."""
    fitter, room = _Fitter(problem, lambda solution: Usage((), {}, 0)), limit / HEADROOM
    solution, peak = (footprint := fitter.footprint(fastest)).fastest()
    if peak <= room:
        return solution
    offers = (each.fastest(room) for each in fitter.at_rising_prices(footprint, room))
    within = [dataclasses.replace(solution, tight=True) for solution, peak in offers if peak <= room]
    return min(within, key=lambda each: each.seconds, default=None)


class _Fitter:
    """Prices memory for the search, and checks its answers by dry runs."""

    def __init__(self, problem: Problem, measure: Callable[[Solution], Usage]) -> None:
        self._problem, self._measure = problem, measure
        self._blocks = problem.captured.blocks
        self._usages: dict[object, Usage] = {}
        self._at_price: dict[float, Footprint] = {}

    def footprint(self, solution: Solution) -> Footprint:
        return Footprint(self._problem, solution, self._blocks)

    def at_rising_prices(self, first: Footprint, room: float = 0) -> list[Footprint]:
        """`first` is that of the fastest layouts. Prices stop rising once layouts are slower than a plan in `room`."""
        footprints, (fastest, peak) = [first], first.fastest()
        for price in _PRICES:
            if price not in self._at_price:
                tables = self.priced(price * fastest.seconds * TICKS_PER_SECOND / peak)
                solution = search(self._problem, tables, 1 + price)
                same = (x for x in footprints if _layouts(x.solution) == _layouts(solution))
                self._at_price[price] = next(same, None) or self.footprint(solution)
            if (last := self._at_price[price]) not in footprints:
                offers = (each.fastest(room) for each in footprints if room)
                if any(size <= room and offer.seconds <= last.solution.seconds for offer, size in offers):
                    return [*footprints, last]
                footprints.append(last)
        return footprints

    def measured(self, solution: Solution) -> Solution:
        return dataclasses.replace(solution, usage=self._usages.get(_key(solution)))

    def needs(self, solution: Solution) -> int:
        if (key := _key(solution)) not in self._usages:
            self._usages[key] = self._measure(solution)
        return needed_bytes(self._usages[key])

    def within(self, footprints: list[Footprint], limit: int) -> Iterator[Solution]:
        """Each dry run corrects the estimates of its own footprint, and of those that have had none yet."""
        errors: dict[Footprint, float] = {}
        error, tried = limit * (1 - 1 / HEADROOM), set()  # an exact estimate still lacks the headroom
        for _ in range(_MAX_DRY_RUNS):
            offers = {f: f.fastest(limit - errors.get(f, error)) for f in footprints}
            peaks = {f: estimate + errors.get(f, error) for f, (_, estimate) in offers.items()}
            likely = [f for f in footprints if peaks[f] <= limit] or [min(footprints, key=lambda f: peaks[f])]
            footprint = min(likely, key=lambda f: offers[f][0].seconds)
            solution, estimate = offers[footprint]
            if _key(solution) in tried:
                return
            tried.add(_key(solution))
            error = errors[footprint] = self.needs(solution) - estimate
            if self.needs(solution) <= limit:
                yield solution
                if self.needs(solution) > 0.95 * limit:
                    return

    def smallest(self, footprints: list[Footprint]) -> Solution:
        offers = sorted((footprint.fastest(0) for footprint in footprints), key=lambda offer: offer[1])
        return min((solution for solution, _ in offers[:3]), key=self.needs)

    def priced(self, price: float) -> list[Table]:
        """One block is alive at a time whatever is done. The rest costs its bytes, or its remaking if less."""
        alive, costs = 1 / max(len(self._blocks), 1), {}
        for _, holding, _ in self._holdings:
            if id(holding) not in costs:
                size = price * holding.size
                costs[id(holding)] = np.round(alive * size + np.minimum((1 - alive) * size, holding.redo))
        return [Table(variables, costs[id(holding)], count) for variables, holding, count in self._holdings]

    @functools.cached_property
    def _holdings(self) -> list[tuple[tuple[int, ...], Holding, int]]:
        """Each with its variables, and how often it counts."""
        problem = self._problem
        found: list[tuple[tuple[int, ...], Holding, int]] = []
        for node, (variable, shardings) in problem.operators.items():
            shares = tuple(len(x.users) * (x not in problem.analysis.weights) for x in operands(node))
            key: Any = "saved", id(shardings), problem.saved_tensors[node], shares
            holding = problem.memo(key, functools.partial(self._saved, node, shardings))
            found.append(((variable,), holding, problem.fold.count(node)))
        for node in dict.fromkeys(map(problem.fold, problem.analysis.parameters.values())):
            source = problem.sources[node]
            hub = problem.hubs.get(node, source)
            key = "resting", stored_type(node), source.layouts, hub.layouts
            stored, gathered = problem.memo(key, functools.partial(self._resting, node, source, hub))
            found.append(((source.variable,), stored, source.count))
            if hub is not source:
                found.append(((source.variable, hub.variable), gathered, source.count))
        return found

    def _saved(self, node: Node, shardings: list[OpSharding]) -> Holding:
        problem, kinds, sizes = self._problem, result_types(node), []
        for sharding in shardings:
            saved = problem.saved(node, sharding)
            made = sum(local_bytes(kinds[n], sharding.results[n], problem.mesh) for n in saved.results)
            sizes.append(problem.saved_input_bytes(node, sharding) + made + saved.other_bytes)
        ticks = np.array([problem.forward_seconds(node, sharding) * TICKS_PER_SECOND for sharding in shardings])
        return Holding(np.array(sizes), {"auto": ticks, True: 0, False: np.inf}[problem.constraints.recompute])

    def _resting(self, node: Node, source: LayoutSource, hub: LayoutSource) -> tuple[Holding, Holding]:
        problem, kind = self._problem, stored_type(node)
        stored, used = (np.array([local_bytes(kind, x, problem.mesh) for x in side.layouts]) for side in (source, hub))
        prefetched = Cover(math.inf, math.inf, bucketed=True)
        redo = problem.time_model.reshards(source.layouts, hub.layouts, kind, False, prefetched) * TICKS_PER_SECOND
        resting = np.array([problem.constraints.optimizer.resting_bytes(size, kind) for size in stored.tolist()])
        return Holding(resting * (not problem.constraints.offload), np.inf), Holding(
            used[None] * (used[None] != stored[:, None]), redo
        )


def _layouts(solution: Solution) -> object:
    return solution.shardings, solution.storage


def _key(solution: Solution) -> object:
    return id(solution.shardings), solution.recomputed, solution.regathered, solution.tiled, solution.offloaded


def _explain(problem: Problem, limit: int, least: int, smallest: Solution) -> str:
    assert smallest.usage
    memory, constraints = smallest.usage.memory, problem.constraints
    uses = ", ".join(f"{what} {format_bytes(size)}" for what, size in sorted(memory.items(), key=lambda item: -item[1]))
    resting = sum(memory.get(what, 0) for what in ("weights", "gradients", "optimizer state"))
    ideas = {
        "more ranks": True,
        "a smaller batch, or train_step, which runs one in microbatches": 2 * resting < least
        and not constraints.num_stages,
        'recompute="auto"': constraints.recompute is False,
        'strategy="auto"': not all(role.is_open for role in constraints.roles),
        "fewer pins": bool(constraints.pins),
        "offload=True": not constraints.offload and problem.time_model.hardware.device != "cpu",
        'offload="activations"': not constraints.offloads_activations and problem.time_model.hardware.device != "cpu",
        "example_inputs of this size, since an earlier call has placed the parameters": bool(constraints.stored),
    }
    return (
        f"No plan fits a memory limit of {format_bytes(limit)} per rank. The least that any plan with these "
        f"options needs is {format_bytes(least)} ({least} bytes): {uses}. What would help: "
        f"{'; '.join(idea for idea, helps in ideas.items() if helps)}."
    )
