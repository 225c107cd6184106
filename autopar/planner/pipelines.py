"""Plans a pipeline on one axis of the mesh: its layouts, its microbatches and its cuts.

The search sees one stage's mesh, with the microbatches as a further axis in front. That axis splits the batch like any
other, but it runs in time and so cannot communicate. The loss leaves as a partial sum over it, which keeps a mean over
unequal counts exact. A model that would have to communicate across it mixes rows, and runs as one microbatch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from autopar.cost.dry_run import Usage
from autopar.cost.time import TimeModel
from autopar.ir.graph import operands, stored_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Owner, Split, owner_of
from autopar.planner.stage_graphs import StageGraphs
from autopar.search import stages as cutting
from autopar.search.captured import Captured
from autopar.search.eliminate import minimize
from autopar.search.exits import Exit
from autopar.search.memory.fit import Candidate, fit
from autopar.search.problem import TICKS_PER_SECOND, Problem, local_bytes
from autopar.search.propagate import HEAVY, results
from autopar.search.shardings import Choice, choice_on
from autopar.search.solve import Solution, home, search, total
from autopar.search.stages import Loads, Stages
from autopar.search.strategies import MICROBATCHES, STAGES
from autopar.search.target import Constraints, Target

_MICROBATCHES_PER_STAGE = (1, 2, 4, 8)


class Pipeliner:
    """Searches for the pipelines on one axis."""

    def __init__(self, target: Target, captured: Captured, axis: int, stepping: bool) -> None:
        """With `stepping` the plan is for `train_step`, and else for a plain call, which is one microbatch."""
        self._target, self._captured, self._axis, self._stepping = target, captured, axis, stepping
        self._analysis, self._program, self._count = captured.analysis, captured.program, target.mesh[axis]
        self._operators = captured.analysis.operators
        self._placeholders = self._program.graph.find_nodes(op="placeholder")
        self._parameters = [node for node in self._placeholders if node.meta["role"] == "parameter"]

    def _constraints(self, microbatches: int, stored: Mapping[str, Layout], **changes: Any) -> Constraints:
        target, axis = self._target, self._axis
        mesh = microbatches, *(1 if at == axis else size for at, size in enumerate(target.mesh))
        roles = MICROBATCHES, *(STAGES if at == axis else role for at, role in enumerate(target.roles))
        exits = [Exit("whole", exit.lazy or self._stepping) for exit in self._captured.exits]
        if self._stepping and self._program.loss is not None:
            exits[self._program.loss] = Exit("part")
        pins, given = (
            {
                name: (REPLICATED, *(REPLICATED if at == axis else p for at, p in enumerate(x)))
                for name, x in side.items()
            }
            for side in (target.pins, stored)
        )
        constraints = Constraints(mesh, roles, exits, pins, given, target.recompute, target.offload, self._count)
        return dataclasses.replace(constraints, **changes)

    def _problem(self, constraints: Constraints) -> Problem:
        return Problem(
            self._analysis, constraints, TimeModel(self._target.hardware, constraints.mesh, self._target.mesh)
        )

    def _counts(self) -> list[int]:
        """The numbers of microbatches worth trying. Rows are sharded as by `torch.chunk`, and none stays empty."""
        sizes = [
            type_of(node).shape[dim]
            for node in self._placeholders
            for dim in range(min(type_of(node).ndim, 2))
            if node.meta["role"] == "input" and self._analysis.meaning(node, Split(dim)) == "batch"
        ]
        leading = [type_of(x).shape[0] for x in self._placeholders if x.meta["role"] == "input" and type_of(x).ndim]
        rows, asked = max(min(sizes or leading[:1], default=1), 1), self._target.microbatches
        wanted = [asked] if asked else [self._count * each for each in _MICROBATCHES_PER_STAGE]
        return sorted({math.ceil(rows / math.ceil(rows / count)) for count in wanted}) if self._stepping else [1]

    def _by_microbatch(self, count: int) -> dict[Node, Choice] | str:
        """What each operator does along the microbatches, or why the batch cannot be split."""
        if self._program.written:
            name = self._placeholders[self._program.written[0]].meta["name"]
            return f"a call updates {name}, as BatchNorm does from all rows together"
        constraints = self._constraints(count, {})
        problem = self._problem(dataclasses.replace(constraints, mesh=(count,), roles=(MICROBATCHES,), pins={}))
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
            reason = choices if isinstance(choices, str) else ""
            problem = self._problem(
                self._constraints(1, stored) if reason else self._constraints(count, stored, by_microbatch=choices)
            )
            fastest = search(problem)
            bound = min(self._cut(problem, fastest, stored, reason, turns).seconds for turns in (1, 2))
            yield Candidate(bound, functools.partial(self._solve, problem, fastest, stored, reason))
            if reason:
                return

    def _solve(self, problem: Problem, fastest: Solution, stored: Mapping[str, Layout], reason: str) -> Solution:
        def measure(solution: Solution) -> Usage:
            return self.graphs(self._cut(problem, solution, stored, reason, 1)).measure()

        solution = fit(problem, fastest, self._captured.saved_tensors, self._target.memory_limit, measure)
        plain = self._cut(problem, solution, stored, reason, 1)
        # Interleaving keeps more in flight, so it is left to plans with room.
        roomy = not solution.tight and (
            solution.usage is None or 2 * solution.usage.peak_bytes < self._target.memory_limit
        )
        if roomy and problem.constraints.repeats % self._count == 0 and self._count > 1:
            return min(
                plain,
                self._cut(problem, dataclasses.replace(solution, usage=None), stored, reason, 2),
                key=lambda each: each.seconds,
            )
        return plain

    def _loads(self, problem: Problem, solution: Solution) -> Loads:
        constraints, mesh = problem.constraints, problem.mesh
        rerun = {name for block in solution.recomputed for name in block.operators}
        link = self._target.hardware.link(self._target.mesh, (self._axis,))
        position = {node: at for at, node in enumerate(self._operators)}
        unseen, rows, steps = set(self._parameters), [], np.zeros(len(position) + 1)
        for at, node in enumerate(self._operators):
            sharding = solution.shardings[node.name]
            saved = problem.algorithm(node, sharding).saved(self._captured.saved_tensors[node])
            passes = 1 + min(sum(self._analysis.signatures[node].flows), 2) + (node.name in rerun)
            new = [x for x in node.all_input_nodes if x in unseen]
            unseen -= {*new}
            kept = [(operands(node)[n], sharding.operands[n]) for n in saved.operands if node.name not in rerun]
            rows.append(
                (
                    problem.forward_seconds(node, sharding) * passes,
                    sum(
                        local_bytes(stored_type(x), home(x, solution, constraints), mesh)
                        * (1 + 3 * type_of(x).requires_grad)
                        for x in new
                    ),
                    sum(
                        local_bytes(type_of(x), layout, mesh) / len(x.users)
                        for x, layout in kept
                        if x not in self._analysis.weights
                    ),
                    self._analysis.kind(node) == "matmul",
                )
            )
            for value, layout in zip(results(node), sharding.results, strict=True):
                if value is not None:
                    sending = link.latency + local_bytes(type_of(value), layout, mesh) / link.bandwidth
                    steps[at + 1] += sending
                    steps[max([at, *(position.get(user, at) for user in value.users)]) + 1] -= sending
        seconds, resting, saved_bytes, heavy = np.array(rows, dtype=float).reshape(-1, 4).T
        return Loads(seconds, resting, saved_bytes, np.cumsum(steps).round(12), heavy)

    def _cut(
        self, problem: Problem, solution: Solution, stored: Mapping[str, Layout], reason: str, turns: int
    ) -> Solution:
        """`turns` is the number of chunks for each stage."""
        count, operators, microbatches = self._count, self._operators, problem.constraints.repeats
        loads = self._loads(problem, solution)
        owners = {name: owner[1] for name, layout in stored.items() if (owner := owner_of(layout))}
        outputs: Any = self._program.graph.output_node().args[0]
        loss = outputs[self._program.loss] if self._stepping and self._program.loss is not None else None
        last_cut = max(len(operators) - 1, 0) if loss not in operators else operators.index(loss)
        if owners:
            edges = cutting.follow(operators, owners, count, loads.crossing_seconds)
        else:
            edges = cutting.balance(loads, count * turns, count, microbatches, self._target.memory_limit, last_cut)
        edges[1:-1] = [min(edge, last_cut) for edge in edges[1:-1]]
        users = collections.defaultdict(set)
        for chunk, nodes in enumerate(self._chunks(edges)):
            for name in (
                x.meta["name"] for node in nodes for x in node.all_input_nodes if x.meta.get("role") == "parameter"
            ):
                owners.setdefault(name, chunk % count)
                users[name].add(chunk % count)
        owners = {node.meta["name"]: owners.get(node.meta["name"], 0) for node in self._parameters}
        labels = tuple(self._label(nodes) for nodes in self._chunks(edges))
        stages = Stages(self._axis, count, tuple(edges), owners, microbatches, self._stepping, reason, labels)

        # The search's time is that of all stages one after another, and each stage takes its share of it.
        work, sends, time_model = np.zeros(count), np.zeros(count), problem.time_model
        for chunk, (start, stop) in enumerate(itertools.pairwise(edges)):
            work[chunk % count] += loads.seconds[start:stop].sum()
            sends[chunk % count] += time_model.turn(loads.crossing_seconds[start] + loads.crossing_seconds[stop])
        trained = [x for x in self._parameters if type_of(x).requires_grad]
        sizes = (local_bytes(type_of(x), home(x, solution, problem.constraints), problem.mesh) for x in trained)
        seconds = solution.seconds - time_model.step() + (microbatches - 1) * sum(map(time_model.accumulation, sizes))
        busy = seconds * work / max(work.sum(), 1 / TICKS_PER_SECOND) + microbatches * sends
        bubble = (busy.sum() - busy.max()) / microbatches / (stages.num_chunks // count if microbatches >= count else 1)
        link = self._target.hardware.link(self._target.mesh, (self._axis,))
        lent = sum(
            2
            * len(users[x.meta["name"]] - {owners[x.meta["name"]]})
            * local_bytes(stored_type(x), home(x, solution, problem.constraints), problem.mesh)
            for x in self._parameters
        )
        once = 2 * time_model.step() + lent / link.bandwidth  # the loss has to reach every stage, too
        return dataclasses.replace(solution, stages=stages, seconds=float(busy.max() + bubble + once))

    def _chunks(self, edges: Sequence[int]) -> Iterator[list[Node]]:
        return (self._operators[start:stop] for start, stop in itertools.pairwise(edges))

    def _label(self, nodes: Sequence[Node]) -> str:
        paths = [node.meta["module"] for node in nodes if self._analysis.kind(node) in HEAVY and node.meta["module"]]
        return " to ".join(dict.fromkeys([*paths[:1], *paths[-1:]])) or "no layers"

    def storage(self, solution: Solution) -> dict[str, Layout]:
        """On the real mesh. A scalar has no rows to leave out, so every stage holds it."""
        layouts = {}
        for node in self._parameters:
            layout = list(solution.storage[name := node.meta["name"]][1:])
            if type_of(node).ndim and self._count > 1:
                layout[self._axis] = Owner.of(solution.stages.owners[name])
            layouts[name] = tuple(layout)
        return layouts

    def graphs(self, solution: Solution) -> StageGraphs:
        return StageGraphs(self._target, self._captured, solution, self._constraints(solution.stages.microbatches, {}))
