"""Plans a pipeline on one axis of the mesh: its layouts, its microbatches and its cuts.

The search sees one stage's mesh, with the microbatches as a further axis in front. That axis splits the batch like any
other, but it runs in time and so cannot communicate. The loss leaves as a partial sum over it, which keeps a mean over
unequal counts exact. A model that would have to communicate across it mixes rows, and runs as one microbatch.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from autopar.cost.dry_run import Usage
from autopar.cost.time import TimeModel
from autopar.ir.graph import is_parameter, module_of, name_of, operands, outputs_of, role_of, stored_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Owner, Split, owner_of
from autopar.ir.operators import OpSharding
from autopar.ir.schedules import ChunkCost, allows_zero_bubble, span_and_idle
from autopar.planner.stage_graphs import StageGraphs
from autopar.search.captured import Captured
from autopar.search.eliminate import minimize
from autopar.search.exits import Exit
from autopar.search.fusions import linear_operands
from autopar.search.memory.fit import Candidate, estimate_fit, fitting, is_roomy, needed_bytes
from autopar.search.prices import least_step_seconds, local_bytes, time_model_for
from autopar.search.problem import TICKS_PER_SECOND, Problem
from autopar.search.propagate import HEAVY
from autopar.search.solve import Solution, home, search, stored_bytes, total
from autopar.search.stages import (
    MAX_MICROBATCHES,
    Loads,
    Scheduled,
    Stages,
    balance,
    chunks_of,
    follow,
    on_axis,
    reading_stages,
)
from autopar.search.strategies import MICROBATCHES, STAGES
from autopar.search.target import Constraints, Target

_MICROBATCHES_PER_STAGE = (1, 2, 4, 8)
_FORWARD_SHARE = 0.25  # of a step's work, at least
_PUTTING_OFF = 0.25  # what one more action of a schedule costs, as a share of a microbatch's turn on a chunk


def even_count(rows: int, count: int) -> int:
    """Rows are sharded as by `torch.chunk`, and no microbatch stays empty."""
    return math.ceil(rows / math.ceil(rows / count))


class Pipeliner:
    """Searches for the pipelines on one axis. With no axis there is one stage, which accumulates gradients."""

    def __init__(self, target: Target, captured: Captured, axis: int | None, stepping: bool) -> None:
        """With `stepping` the plan is for `train_step`, and else for a plain call, which is one microbatch."""
        self._target, self._captured, self._axis, self._stepping = target, captured, axis, stepping
        self._analysis, self._program = captured.analysis, captured.program
        self._count = 1 if axis is None else target.mesh[axis]
        self._operators, self._link = captured.analysis.operators, target.hardware.link(target.mesh, (axis or 0,))
        self._choices: dict[int, dict[Node, OpSharding] | str] = {1: {}}
        self._loss = captured.program.loss if stepping else None

    @staticmethod
    def packing(target: Target, dense: Captured, axis: int | None, stepping: bool) -> Pipeliner:
        """For the packed graph, if that pays and keeps the microbatches apart as the dense one does."""
        plain, packer = Pipeliner(target, dense, axis, stepping), dense.packer
        if not (packer and packer.pays) or packer.why_not_in_stages:
            return plain
        is_tight = not is_roomy(dense.analysis, target.memory_limit)
        packed = Pipeliner(target, packer.captured(fullest=is_tight or not packer.is_typical), axis, stepping)
        packed.num_rows = plain.num_rows
        return plain if stepping and packed.why_whole(2) and not plain.why_whole(2) else packed

    def _constraints(self, microbatches: int, stored: Mapping[str, Layout]) -> Constraints:
        target, axis = self._target, self._axis

        def within_stage(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
            return {name: (REPLICATED, *on_axis(layout, axis, REPLICATED)) for name, layout in layouts.items()}

        mesh = microbatches, *on_axis(target.mesh, axis, 1)
        roles = MICROBATCHES, *on_axis(target.roles, axis, STAGES)
        exits = [Exit("whole", exit.lazy or self._stepping) for exit in self._captured.exits]
        if self._loss is not None:
            exits[self._loss] = Exit("part")
        pins, given = within_stage(target.pins), within_stage(stored)
        whole = target.constraints(exits, given)
        return dataclasses.replace(whole, mesh=mesh, roles=roles, pins=pins, num_stages=self._count)

    def _problem(self, constraints: Constraints, **changes: Any) -> Problem:
        changed = dataclasses.replace(constraints, **changes)
        time_model = time_model_for(self._captured, self._target.hardware, changed.mesh, self._target.mesh)
        return Problem(self._captured, changed, time_model)

    @functools.cached_property
    def num_rows(self) -> int:
        shapes = {x: type_of(x).shape for x in self._analysis.placeholders if role_of(x) == "input"}
        dims = [(x, dim) for x, shape in shapes.items() for dim in range(min(len(shape), 2))]
        sizes = [shapes[x][dim] for x, dim in dims if self._analysis.meaning(x, Split(dim)) == "batch"]
        leading = [shape[0] for shape in shapes.values() if shape]
        return max(min(sizes or leading[:1], default=1), 1)

    def _counts(self, needed: float) -> list[int]:
        """The numbers of microbatches worth trying. A large batch may have `needed` more than the usual ones."""
        asked, steps = self._target.microbatches, self._target.accumulation
        wanted = [asked] if asked else [self._count * each for each in _MICROBATCHES_PER_STAGE]
        if isinstance(steps, int):
            wanted = [steps * each for each in ([asked] if asked else [1, *wanted])]
        if not asked and needed > wanted[-1]:
            wanted = [wanted[-1] << (math.ceil(math.log2(needed / wanted[-1])) - less) for less in (1, 0)]
            # More than this leaves some of a stage's ranks without a row, and recomputing may be cheaper.
            wanted.append(min(math.ceil(self.num_rows * self._count / math.prod(self._target.mesh)), wanted[0]))
        counts = {even_count(self.num_rows, min(count, MAX_MICROBATCHES)) for count in wanted}
        return sorted(counts) if self._stepping else [1]

    def why_whole(self, count: int) -> str:
        """What keeps the batch from running as so many microbatches, if anything does."""
        if count not in self._choices:
            self._choices[count] = self._by_microbatch(count)
        return why if isinstance(why := self._choices[count], str) else ""

    def _by_microbatch(self, count: int) -> dict[Node, OpSharding] | str:
        """What each operator does along the microbatches, or why the batch cannot be split."""
        written = [self._analysis.placeholders[number] for number in self._program.written]
        updates = written and f"a call updates {name_of(written[0])}, as BatchNorm does from all rows together"
        # A buffer's new value may be a sum over the microbatches, as a count of each expert's tokens is.
        if updates and any(role_of(x) != "state" or type_of(x).dtype == torch.bool for x in written):
            return updates
        problem = self._problem(self._constraints(count, {}), mesh=(count,), roles=(MICROBATCHES,), pins={})
        values = minimize(problem.sizes, problem.times + problem.penalties)
        for value, table in problem.mixings:
            if total([table], values):
                where = f"{module_of(value) or 'the model'} mixes the rows of a batch (at {value.meta['source']})"
                return f"{where}, and {updates}" if updates else where
        chosen = {node: found[values[variable]] for node, (variable, found) in problem.operators.items()}
        if not any(sharding.factors for sharding in chosen.values()):
            return updates or "the model mixes the rows of a batch"
        return {node: chosen[problem.fold(node)] for node in self._operators}

    def candidates(self, stored: Mapping[str, Layout], activation_bytes: float) -> Iterator[Candidate]:
        """`activation_bytes` is a rank's share of the whole batch's. It holds that of one microbatch for each stage."""
        for count in self._counts(3 * activation_bytes * self._count / self._target.memory_limit):
            microbatches = 1 if self.why_whole(count) else count
            yield Candidate(self._least_seconds(microbatches), functools.partial(self.candidate, count, stored))
            if self.why_whole(count):
                return

    def _least_seconds(self, microbatches: int) -> float:
        """A bound before any search: work is shared evenly, and the last stage only waits for its first microbatch."""
        target, chunks_per_stage = self._target, 2
        work = least_step_seconds(self._captured, TimeModel(target.hardware, target.mesh), target.compile)
        return work * (1 + _FORWARD_SHARE * (self._count - 1) / microbatches / chunks_per_stage)

    def _searched(self, count: int, stored: Mapping[str, Layout]) -> tuple[Problem, Solution, Any]:
        """The problem, its fastest solution, and the function that cuts a solution."""
        why = self.why_whole(count)
        constraints = self._constraints(1 if why else count, stored)
        problem = self._problem(constraints, by_microbatch=None if why else self._choices[count])
        return problem, search(problem), functools.partial(self._cut, problem, stored, why)

    def estimate(self, count: int, stored: Mapping[str, Layout]) -> Solution | None:
        """The likely plan within the memory limit, if there is one. No dry run has confirmed it."""
        problem, fastest, cut = self._searched(count, stored)
        solution = estimate_fit(problem, fastest, self._target.memory_limit)
        return solution and cut(solution, [1])[0]

    def candidate(self, count: int, stored: Mapping[str, Layout]) -> Candidate:
        (problem, fastest, cut), limit = self._searched(count, stored), self._target.memory_limit
        constraints = problem.constraints

        def fits(solution: Solution) -> Solution | None:
            if is_roomy(self._analysis, limit):
                return solution
            usage = self._measure(solution)
            return dataclasses.replace(solution, usage=usage) if needed_bytes(usage) <= limit else None

        def advance(bound: float, step: Candidate) -> Solution | Candidate:
            """The fitter's own bounds are for all stages one after another. They only tell where there is no hope."""
            if not isinstance(found := step.finish(), Candidate):
                return finish(found)
            return Candidate(math.inf if found.bound == math.inf else bound, functools.partial(advance, bound, found))

        def finish(solution: Solution) -> Solution:
            # The first schedule is the one that was fitted. The others keep more in flight.
            found = cut(solution, self._turns(constraints.repeats, stored))
            faster = sorted((each for each in found if each.seconds < found[0].seconds), key=lambda each: each.seconds)
            best = next(filter(None, (fits(dataclasses.replace(each, usage=None)) for each in faster)), found[0])
            stages = [(each.own_stages, each.seconds) for each in found if self._count > 1 and self._stepping]
            compared = [Scheduled(x.schedule, seconds, span_and_idle(x.timeline())[1]) for x, seconds in stages]
            return dataclasses.replace(best, stages=dataclasses.replace(best.own_stages, compared=tuple(compared)))

        def schedule() -> Candidate:
            bound = min(each.seconds for each in cut(fastest, self._turns(constraints.repeats, stored)))
            fitted = fitting(problem, fastest, limit, lambda each: self._measure(cut(each, [1])[0]))
            return Candidate(bound, functools.partial(advance, bound, fitted))

        # The search's time is that of all stages one after another.
        return Candidate((fastest.seconds - problem.time_model.step()) / self._count, schedule)

    def _turns(self, microbatches: int, stored: Mapping[str, Layout]) -> list[int]:
        """The numbers of chunks for each stage that are worth trying. Placed parameters decide it by themselves."""
        is_free = self._count > 1 and not any(map(owner_of, stored.values()))
        return [1, 2] if is_free and microbatches % self._count == 0 else [1]

    def _defers_weight_grad(self, node: Node, solution: Solution) -> bool:
        """Whether the operator's weight gradient can wait for a bubble."""
        numbers, sharding = linear_operands(self._analysis.signatures[node]), solution.shardings[node.name]
        if not numbers or sharding.method or self._target.compile:
            return False
        weight = operands(node)[numbers[1]]
        return is_parameter(weight) and type_of(weight).requires_grad and weight.name not in solution.regathered

    def _loads(self, problem: Problem, solution: Solution) -> Loads:
        def sending(value: Node) -> float:
            size = local_bytes(type_of(value), home(value, solution, problem.constraints), problem.mesh)
            return self._link.latency + size / self._link.bandwidth

        def costs(node: Node) -> tuple[float, ...]:
            sharding = solution.shardings[node.name]
            forward, saved = problem.forward_seconds(node, sharding), problem.saved_input_bytes(node, sharding)
            whole, is_heavy = forward * problem.prices.passes(node), analysis.kind(node) == "matmul"
            return forward, whole, saved, is_heavy

        analysis, rerun = self._analysis, frozenset().union(*(block.operators for block in solution.recomputed))
        forward, whole, saved, heavy = analysis.per_operator(costs).reshape(-1, 4).T
        again = np.array([node.name in rerun for node in self._operators], dtype=bool)
        resting, weights = np.zeros((2, len(self._operators)))
        for x, at in self._first_readers.items():
            resting[at] += self._target.optimizer.resting_bytes(
                stored_bytes(x, solution, problem.constraints), stored_type(x)
            )
        for at in np.flatnonzero(heavy).tolist():
            weights[at] = forward[at] * self._defers_weight_grad(self._operators[at], solution)
        crossing = self._captured.crossings.costs(sending).round(12)
        tiled = np.zeros(len(self._operators), dtype=bool)
        positions = {node.name: at for at, node in enumerate(self._operators)} if solution.tiled else {}
        for names in solution.tiled:  # a cut within a stretch would make its wide values whole
            first, last = min(map(positions.__getitem__, names)), max(map(positions.__getitem__, names))
            tiled[first : last + 1] = True
            crossing[first + 1 : last + 1] += whole.sum()
        seconds = whole + forward * again + forward * tiled
        return Loads(seconds, resting, saved * ~(again | tiled), crossing, heavy, forward, weights * ~tiled)

    @functools.cached_property
    def _first_readers(self) -> dict[Node, int]:
        """For each parameter, the position of the first operator that reads it."""
        numbered = reversed([*enumerate(self._operators)])
        return {x: at for at, node in numbered for x in node.all_input_nodes if is_parameter(x)}

    def _edges(self, loads: Loads, placed: Mapping[str, int], turns: int, microbatches: int) -> list[int]:
        count, operators = self._count, self._operators
        outputs = outputs_of(self._program.graph)
        loss = None if self._loss is None else outputs[self._loss]
        last_cut = max(len(operators) - 1, 0) if loss not in operators else operators.index(loss)
        if count == 1:
            return [0, len(operators)]
        if placed:
            edges = follow(operators, placed, count, loads.crossing_seconds)
        else:
            edges = balance(loads, count * turns, count, microbatches, self._target.memory_limit, last_cut)
        return [0, *(min(edge, last_cut) for edge in edges[1:-1]), edges[-1]]

    def _cut(
        self, problem: Problem, stored: Mapping[str, Layout], why: str, solution: Solution, turns: Sequence[int]
    ) -> list[Solution]:
        """One for each number of `turns` and each schedule. `why` is the reason for keeping the batch whole, if any."""
        count, microbatches, parameters = self._count, problem.constraints.repeats, self._analysis.parameters
        placed = {name: owner[1] for name, layout in stored.items() if (owner := owner_of(layout))}
        loads, found = self._loads(problem, solution), []
        for edges in (self._edges(loads, placed, each, microbatches) for each in turns):
            chunks = chunks_of(self._operators, edges)
            readers = reading_stages(chunks, count)
            owners = {name: placed.get(name, readers[x][0] if readers[x] else 0) for name, x in parameters.items()}
            labels = tuple(map(self._label, chunks))
            stages = Stages(self._axis, count, tuple(edges), owners, microbatches, self._stepping, why, labels)
            borrowers = {x: {*readers[x]} - {owners[name]} for name, x in parameters.items()}
            lent = sum(2 * len(each) * stored_bytes(x, solution, problem.constraints) for x, each in borrowers.items())
            # The loss has to reach every stage, too.
            once = min(count, 2) * problem.time_model.step() + lent / self._link.bandwidth
            can_fill = allows_zero_bubble(count, len(chunks), microbatches) and loads.weight_seconds.any()
            for zero_bubble in (False, True) if can_fill else (False,):
                costs = self._costs(problem, solution, loads, edges, zero_bubble)
                timed = dataclasses.replace(stages, zero_bubble=zero_bubble, costs=costs)
                seconds = span_and_idle(timed.timeline())[0] + once
                whole = dataclasses.replace(solution, mesh=self._target.mesh, packed=bool(self._captured.fullest))
                found.append(dataclasses.replace(whole, stages=timed, seconds=seconds))
        return found

    def _costs(
        self, problem: Problem, solution: Solution, loads: Loads, edges: Sequence[int], zero_bubble: bool
    ) -> tuple[ChunkCost, ...]:
        """The search's time is that of all stages one after another, and each chunk takes its share of it."""
        time_model, microbatches, constraints = problem.time_model, problem.constraints.repeats, problem.constraints
        summed = [
            local_bytes(type_of(x), solution.hubs[x.name], problem.mesh)
            if x.name in solution.hubs and x.name not in solution.regathered
            else stored_bytes(x, solution, constraints)
            for x in self._analysis.parameters.values()
            if type_of(x).requires_grad
        ]
        seconds = solution.seconds - time_model.step() + (microbatches - 1) * sum(map(time_model.accumulation, summed))
        scale, costs = seconds / microbatches / max(loads.seconds.sum(), 1 / TICKS_PER_SECOND), []
        for start, stop in itertools.pairwise(edges):
            whole, forward, weights = (
                float(scale * each[start:stop].sum())
                for each in (loads.seconds, loads.forward_seconds, loads.weight_seconds)
            )
            sending = float(loads.crossing_seconds[stop])
            turn = time_model.turn(float(loads.crossing_seconds[start]) + sending)
            extra = zero_bubble * _PUTTING_OFF * time_model.turn(0)
            backward, delay = whole - forward + turn / 2 + extra, time_model.hardware.overlap * sending
            costs.append(ChunkCost(forward + turn / 2, backward, weights + extra, delay))
        return tuple(costs)

    def _label(self, nodes: Sequence[Node]) -> str:
        paths = [module_of(node) for node in nodes if self._analysis.kind(node) in HEAVY and module_of(node)]
        return " to ".join(dict.fromkeys([*paths[:1], *paths[-1:]])) or "no layers"

    def storage(self, solution: Solution) -> dict[str, Layout]:
        """On the real mesh. A scalar has no rows to leave out, so every stage holds it."""
        layouts = {}
        for name, node in self._analysis.parameters.items():
            layouts[name] = solution.storage[name][1:]
            if type_of(node).ndim and self._count > 1:
                layouts[name] = on_axis(layouts[name], self._axis, Owner.of(solution.own_stages.owners[name]))
        return layouts

    def graphs(self, solution: Solution, captured: Captured | None = None) -> StageGraphs:
        constraints = self._constraints(solution.own_stages.microbatches, {})
        return StageGraphs(self._target, captured or self._captured, solution, constraints)

    def _measure(self, solution: Solution) -> Usage:
        """A packed graph has to fit a batch with no dead token."""
        return self.graphs(solution, self._captured.fullest(solution) if self._captured.fullest else None).measure()
