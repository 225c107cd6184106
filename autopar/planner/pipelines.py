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
from torch.fx import Node

from autopar.cost.time import TimeModel
from autopar.ir.graph import type_of
from autopar.ir.layout import REPLICATED, Layout, Owner, Split, owner_of
from autopar.planner.stage_graphs import StageGraphs
from autopar.rules.algorithm import num_passes
from autopar.search.captured import Captured
from autopar.search.eliminate import minimize
from autopar.search.exits import Exit
from autopar.search.memory.fit import COPIES, Candidate, fit
from autopar.search.problem import TICKS_PER_SECOND, Problem, local_bytes
from autopar.search.propagate import HEAVY
from autopar.search.shardings import Choice, choice_on
from autopar.search.solve import Solution, home, search, stored_bytes, total
from autopar.search.stages import Loads, Stages, balance, chunks_of, crossing_costs, follow, on_axis, reading_stages
from autopar.search.strategies import MICROBATCHES, STAGES
from autopar.search.target import Constraints, Target

_MICROBATCHES_PER_STAGE = (1, 2, 4, 8)


class Pipeliner:
    """Searches for the pipelines on one axis."""

    def __init__(self, target: Target, captured: Captured, axis: int, stepping: bool) -> None:
        """With `stepping` the plan is for `train_step`, and else for a plain call, which is one microbatch."""
        self._target, self._captured, self._axis, self._stepping = target, captured, axis, stepping
        self._analysis, self._program, self._count = captured.analysis, captured.program, target.mesh[axis]
        self._operators, self._link = captured.analysis.operators, target.hardware.link(target.mesh, (axis,))
        self._loss = captured.program.loss if stepping else None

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
        return Constraints(mesh, roles, exits, pins, given, target.recompute, target.offload, self._count)

    def _problem(self, constraints: Constraints, **changes: Any) -> Problem:
        changed = dataclasses.replace(constraints, **changes)
        return Problem(self._captured, changed, TimeModel(self._target.hardware, changed.mesh, self._target.mesh))

    def _counts(self) -> list[int]:
        """The numbers of microbatches worth trying. Rows are sharded as by `torch.chunk`, and none stays empty."""
        shapes = {x: type_of(x).shape for x in self._analysis.placeholders if x.meta["role"] == "input"}
        dims = [(x, dim) for x, shape in shapes.items() for dim in range(min(len(shape), 2))]
        sizes = [shapes[x][dim] for x, dim in dims if self._analysis.meaning(x, Split(dim)) == "batch"]
        leading = [shape[0] for shape in shapes.values() if shape]
        rows, asked = max(min(sizes or leading[:1], default=1), 1), self._target.microbatches
        wanted = [asked] if asked else [self._count * each for each in _MICROBATCHES_PER_STAGE]
        return sorted({math.ceil(rows / math.ceil(rows / count)) for count in wanted}) if self._stepping else [1]

    def _by_microbatch(self, count: int) -> dict[Node, Choice] | str:
        """What each operator does along the microbatches, or why the batch cannot be split."""
        if self._program.written:
            name = self._analysis.placeholders[self._program.written[0]].meta["name"]
            return f"a call updates {name}, as BatchNorm does from all rows together"
        problem = self._problem(self._constraints(count, {}), mesh=(count,), roles=(MICROBATCHES,), pins={})
        values = minimize(problem.sizes, problem.times + problem.penalties)
        for value, table in problem.mixings:
            if total([table], values):
                return f"{value.meta['module'] or 'the model'} mixes the rows of a batch (at {value.meta['source']})"
        chosen = {node: found[values[variable]] for node, (variable, found) in problem.operators.items()}
        if not any(sharding.factors for sharding in chosen.values()):
            return "the model mixes the rows of a batch"
        return {node: choice_on(sharding, 0) for node, sharding in chosen.items()}

    def candidates(self, stored: Mapping[str, Layout]) -> Iterator[Candidate]:
        for count in self._counts():
            choices = self._by_microbatch(count) if count > 1 else {}
            if isinstance(choices, str):
                yield self._candidate(self._problem(self._constraints(1, stored)), stored, whole_batch_because=choices)
                return
            yield self._candidate(self._problem(self._constraints(count, stored), by_microbatch=choices), stored)

    def _candidate(self, problem: Problem, stored: Mapping[str, Layout], whole_batch_because: str = "") -> Candidate:
        fastest, limit = search(problem), self._target.memory_limit
        cut = functools.partial(self._cut, problem, stored, whole_batch_because)

        def finish() -> Solution:
            solution = fit(problem, fastest, limit, lambda each: self.graphs(cut(each, turns=1)).measure())
            found = [cut(solution, turns=1)]
            # Interleaving keeps more in flight, so it is left to plans with room.
            roomy = not solution.tight and (solution.usage is None or 2 * solution.usage.peak_bytes < limit)
            if roomy and problem.constraints.repeats % self._count == 0 and self._count > 1:
                found.append(cut(dataclasses.replace(solution, usage=None), turns=2))
            return min(found, key=lambda each: each.seconds)

        return Candidate(min(cut(fastest, turns).seconds for turns in (1, 2)), finish)

    def _loads(self, problem: Problem, solution: Solution) -> Loads:
        def sending(value: Node) -> float:
            size = local_bytes(type_of(value), home(value, solution, problem.constraints), problem.mesh)
            return self._link.latency + size / self._link.bandwidth

        rerun = {name for block in solution.recomputed for name in block.operators}
        unplaced = {
            x: stored_bytes(x, solution, problem.constraints) * (COPIES if type_of(x).requires_grad else 1)
            for x in self._analysis.parameters.values()
        }
        seconds, resting, saved, heavy = np.zeros((4, len(self._operators)))
        for at, node in enumerate(self._operators):
            sharding, again = solution.shardings[node.name], node.name in rerun
            passes = num_passes(self._analysis.signatures[node]) + again
            seconds[at] = problem.forward_seconds(node, sharding) * passes
            resting[at] = sum(unplaced.pop(x, 0) for x in node.all_input_nodes)
            saved[at] = 0 if again else problem.saved_input_bytes(node, sharding)
            heavy[at] = self._analysis.kind(node) == "matmul"
        return Loads(seconds, resting, saved, crossing_costs(self._operators, sending).round(12), heavy)

    def _cut(
        self, problem: Problem, stored: Mapping[str, Layout], why: str, solution: Solution, turns: int
    ) -> Solution:
        """`turns` is the number of chunks for each stage. `why` is the reason for keeping the batch whole, if any."""
        count, operators, microbatches = self._count, self._operators, problem.constraints.repeats
        loads, parameters = self._loads(problem, solution), self._analysis.parameters
        placed = {name: owner[1] for name, layout in stored.items() if (owner := owner_of(layout))}
        outputs: Any = self._program.graph.output_node().args[0]
        loss = None if self._loss is None else outputs[self._loss]
        last_cut = max(len(operators) - 1, 0) if loss not in operators else operators.index(loss)
        if placed:
            edges = follow(operators, placed, count, loads.crossing_seconds)
        else:
            edges = balance(loads, count * turns, count, microbatches, self._target.memory_limit, last_cut)
        edges[1:-1] = [min(edge, last_cut) for edge in edges[1:-1]]
        chunks = chunks_of(operators, edges)
        readers = reading_stages(chunks, count)
        owners = {name: placed.get(name, readers[x][0] if readers[x] else 0) for name, x in parameters.items()}
        labels = tuple(map(self._label, chunks))
        stages = Stages(self._axis, count, tuple(edges), owners, microbatches, self._stepping, why, labels)

        # The search's time is that of all stages one after another, and each stage takes its share of it.
        work, sends, time_model = np.zeros(count), np.zeros(count), problem.time_model
        for chunk, (start, stop) in enumerate(itertools.pairwise(edges)):
            work[chunk % count] += loads.seconds[start:stop].sum()
            sends[chunk % count] += time_model.turn(loads.crossing_seconds[start] + loads.crossing_seconds[stop])
        trained = [x for x in parameters.values() if type_of(x).requires_grad]
        sizes = (local_bytes(type_of(x), home(x, solution, problem.constraints), problem.mesh) for x in trained)
        seconds = solution.seconds - time_model.step() + (microbatches - 1) * sum(map(time_model.accumulation, sizes))
        busy = seconds * work / max(work.sum(), 1 / TICKS_PER_SECOND) + microbatches * sends
        bubble = (busy.sum() - busy.max()) / microbatches / (stages.num_chunks // count if microbatches >= count else 1)
        borrowers = {x: {*readers[x]} - {owners[name]} for name, x in parameters.items()}
        lent = sum(2 * len(each) * stored_bytes(x, solution, problem.constraints) for x, each in borrowers.items())
        once = 2 * time_model.step() + lent / self._link.bandwidth  # the loss has to reach every stage, too
        seconds = float(busy.max() + bubble + once)
        return dataclasses.replace(solution, stages=stages, seconds=seconds, mesh=self._target.mesh)

    def _label(self, nodes: Sequence[Node]) -> str:
        paths = [node.meta["module"] for node in nodes if self._analysis.kind(node) in HEAVY and node.meta["module"]]
        return " to ".join(dict.fromkeys([*paths[:1], *paths[-1:]])) or "no layers"

    def storage(self, solution: Solution) -> dict[str, Layout]:
        """On the real mesh. A scalar has no rows to leave out, so every stage holds it."""
        layouts = {}
        for name, node in self._analysis.parameters.items():
            layouts[name] = solution.storage[name][1:]
            if type_of(node).ndim and self._count > 1:
                layouts[name] = on_axis(layouts[name], self._axis, Owner.of(solution.stages.owners[name]))
        return layouts

    def graphs(self, solution: Solution) -> StageGraphs:
        return StageGraphs(self._target, self._captured, solution, self._constraints(solution.stages.microbatches, {}))
