"""Plans a pipeline on one axis of the mesh, and writes its stages' graphs.

The search sees one stage's mesh, with the microbatches as a further axis in front. That axis splits the batch like any
other, but it runs in time and so cannot communicate. The loss leaves as a pending sum over it, which keeps a mean over
unequal counts exact. A model that would have to communicate across it mixes rows, and runs as one microbatch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.fx import Graph, Node

from autopar.cost.dry_run import Collective, Usage, dry_run
from autopar.cost.time import TimeModel
from autopar.ir.graph import ancestors, operands, result_types, stored_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Owner, Shape, Split, local_shape, owner_of, without_owner
from autopar.passes.lower.local_call import Rank
from autopar.passes.partition.partitioner import Partitioner, leaving
from autopar.runtime.nodes.reshard import LocalReshard
from autopar.runtime.pipeline.executor import Chunk, Pipeline, Source
from autopar.search import stages as cutting
from autopar.search.captured import Captured
from autopar.search.eliminate import minimize
from autopar.search.exits import Exit
from autopar.search.memory.fit import Candidate, fit
from autopar.search.problem import TICKS_PER_SECOND, Constraints, Problem, local_bytes
from autopar.search.propagate import HEAVY, results
from autopar.search.shardings import Choice, gradient_flows
from autopar.search.solve import Solution, home, search, total
from autopar.search.stages import Loads, Stages
from autopar.search.strategies import MICROBATCHES, STAGES

if TYPE_CHECKING:
    from autopar.planner.planner import Planner

_MICROBATCHES_PER_STAGE = (1, 2, 4, 8)


class Pipeliner:
    def __init__(self, planner: Planner, captured: Captured, axis: int, stepping: bool) -> None:
        """With `stepping` the plan is for `train_step`, and else for a plain call, which is one microbatch."""
        self._planner, self._captured, self._axis, self._stepping = planner, captured, axis, stepping
        self._analysis, self._program, self._count = captured.analysis, captured.program, planner.mesh[axis]
        self._operators = captured.analysis.operators
        self._placeholders = self._program.graph.find_nodes(op="placeholder")
        self._parameters = [node for node in self._placeholders if node.meta["role"] == "parameter"]

    def _constraints(self, microbatches: int, stored: Mapping[str, Layout], **changes: Any) -> Constraints:
        planner, axis = self._planner, self._axis
        mesh = microbatches, *(1 if at == axis else size for at, size in enumerate(planner.mesh))
        roles = MICROBATCHES, *(STAGES if at == axis else role for at, role in enumerate(planner.roles))
        exits = [Exit("whole", exit.lazy or self._stepping) for exit in self._captured.exits]
        if self._stepping and self._program.loss is not None:
            exits[self._program.loss] = Exit("part")
        pins, given = (
            {
                name: (REPLICATED, *(REPLICATED if at == axis else p for at, p in enumerate(x)))
                for name, x in side.items()
            }
            for side in (planner.pins, stored)
        )
        options = planner.options
        constraints = Constraints(mesh, roles, exits, pins, given, options.recompute, options.offload, self._count)
        return dataclasses.replace(constraints, **changes)

    def _problem(self, constraints: Constraints) -> Problem:
        return Problem(
            self._analysis, constraints, TimeModel(self._planner.hardware, constraints.mesh, self._planner.mesh)
        )

    def _counts(self) -> list[int]:
        """The numbers of microbatches worth trying. Rows are dealt out as by `torch.chunk`, and none stays empty."""
        sizes = [
            type_of(node).shape[dim]
            for node in self._placeholders
            for dim in range(min(type_of(node).ndim, 2))
            if node.meta["role"] == "input" and self._analysis.meaning(node, Split(dim)) == "batch"
        ]
        leading = [type_of(x).shape[0] for x in self._placeholders if x.meta["role"] == "input" and type_of(x).ndim]
        rows, asked = max(min(sizes or leading[:1], default=1), 1), self._planner.options.microbatches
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
        return {
            node: Choice(
                tuple(x[0] for x in sharding.operands), tuple(x[0] for x in sharding.results), sharding.splits[0]
            )
            for node, sharding in chosen.items()
        }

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
            return self.measure(self._cut(problem, solution, stored, reason, 1))

        solution = fit(problem, fastest, self._captured.saved_tensors, self._planner.memory_limit, measure)
        plain = self._cut(problem, solution, stored, reason, 1)
        # Interleaving keeps more in flight, so it is left to plans with room.
        roomy = not solution.tight and (
            solution.usage is None or 2 * solution.usage.peak_bytes < self._planner.memory_limit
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
        link = self._planner.hardware.link(self._planner.mesh, (self._axis,))
        position = {node: at for at, node in enumerate(self._operators)}
        unseen, rows, steps = set(self._parameters), [], np.zeros(len(position) + 1)
        for at, node in enumerate(self._operators):
            sharding, saved = solution.shardings[node.name], self._captured.saved_tensors[node]
            passes = 1 + min(sum(gradient_flows(node)), 2) + (node.name in rerun)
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
            edges[1:-1] = [min(edge, last_cut) for edge in edges[1:-1]]
        else:
            edges = cutting.balance(loads, count * turns, count, microbatches, self._planner.memory_limit, last_cut)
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
        link = self._planner.hardware.link(self._planner.mesh, (self._axis,))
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

    def _write(self, solution: Solution, chunk: int | None, rank: Rank) -> Graph:
        """A chunk's graph, which returns what it sends and then its results. None gives the prelude."""
        constraints, edges = self._constraints(solution.stages.microbatches, {}), solution.stages.edges
        outputs = leaving(self._program, solution, constraints)
        outputs = [(x, layout) for x, layout in outputs if cutting.chunk_of(x, self._operators, edges) == chunk]
        writer = Partitioner(self._analysis, solution, rank, constraints)
        if chunk is None:
            writer.write(outputs, [])
        else:
            received, sent = (cutting.crossing_values(self._operators, edge) for edge in edges[chunk : chunk + 2])
            outputs = [(value, home(value, solution, constraints)) for value in sent] + outputs
            writer.write(outputs, self._operators[edges[chunk] : edges[chunk + 1]], received)
        for node in writer.graph.find_nodes(op="placeholder")[1:]:
            if not node.users and node.meta["value"].op == "placeholder":
                writer.graph.erase_node(node)
        return writer.graph

    def _chunk(self, solution: Solution, chunk: int | None, coordinate: Shape) -> Chunk:
        constraints, edges = self._constraints(solution.stages.microbatches, {}), solution.stages.edges
        number = {node: at for at, node in enumerate(self._placeholders)}
        modules, shapes = [], []
        regions: dict[Any, Any] = {}
        for microbatch in range(1 if chunk is None else solution.stages.microbatches):
            at = microbatch, *(0 if axis == self._axis else index for axis, index in enumerate(coordinate))
            graph = self._write(solution, chunk, rank := Rank(constraints.mesh, at, self._planner.device))
            hoisted = _hoist(graph)
            sources = [node.meta["value"] for node in graph.find_nodes(op="placeholder")[1:]]
            modules.append(
                (
                    self._planner.optimize(graph, self._captured, solution, rank, regions),
                    [(number[x], hoisted.get(x)) for x in sources if x in number],
                )
            )
            sides = (
                []
                if chunk is None
                else [cutting.crossing_values(self._operators, edge) for edge in edges[chunk : chunk + 2]]
            )
            shapes.append(
                [
                    [
                        type_of(x)._replace(
                            shape=local_shape(home(x, solution, constraints), type_of(x).shape, constraints.mesh, at)
                        )
                        for x in side
                    ]
                    for side in sides or ([], [])
                ]
            )
        received, sent = zip(*shapes, strict=True)
        return Chunk([module for module, _ in modules], [sources for _, sources in modules], received, sent)

    def rewrite(self, solution: Solution, coordinate: Shape) -> Pipeline:
        stages, constraints = solution.stages, self._constraints(solution.stages.microbatches, {})
        own = range(coordinate[self._axis], stages.num_chunks, self._count)
        users = collections.defaultdict(set)
        for chunk, nodes in enumerate(self._chunks(stages.edges)):
            for source in ancestors(
                (x for node in nodes for x in node.all_input_nodes), lambda x: x.op == "placeholder"
            ):
                users[source].add(chunk % self._count)
        outputs = [(value, layout) for value, layout in leaving(self._program, solution, constraints) if layout]
        sources = []
        for node in self._placeholders:
            staged = node.meta["role"] == "parameter" and type_of(node).ndim and self._count > 1
            shape = local_shape(
                home(node, solution, constraints)[1:], type_of(node).shape, constraints.mesh[1:], coordinate
            )
            everywhere = any(node is value for value, _ in outputs)
            using = range(self._count) if everywhere else sorted(users[node])
            sources.append(Source(stages.owners[node.meta["name"]] if staged else None, tuple(using), shape))
        return Pipeline(
            self._axis,
            stages.num_chunks,
            stages.microbatches,
            stages.schedule,
            {chunk: self._chunk(solution, chunk, coordinate) for chunk in own},
            self._chunk(solution, None, coordinate),
            sources,
            makers=[cutting.chunk_of(value, self._operators, stages.edges) for value, _ in outputs],
            types=[
                type_of(x)._replace(shape=local_shape(layout[1:], type_of(x).shape, constraints.mesh[1:], coordinate))
                for x, layout in outputs
            ],
            layouts=[without_owner(layout[1:]) for _, layout in outputs],
            reaches=[self._reach(value) for value, _ in outputs[: self._program.num_results]],
        )

    def _reach(self, value: Node) -> frozenset[int]:
        """The placeholders that a gradient of `value` reaches."""
        reached = ancestors([value], _needs)
        return frozenset(number for number, node in enumerate(self._placeholders) if node in reached)

    def measure(self, solution: Solution) -> Usage:
        """The fullest stage's memory, and the traffic of the stage that sends the most."""
        stages, planner = solution.stages, self._planner
        constraints = self._constraints(stages.microbatches, {})
        timeline: tuple[Any, ...] = ()
        memories: list[Any] = [collections.Counter() for _ in range(self._count)]
        traffic: list[list[Collective]] = [[] for _ in range(self._count)]
        rank = Rank(constraints.mesh, (0,) * len(constraints.mesh), planner.device, dry=True)
        for chunk in range(stages.num_chunks):
            graph = self._write(solution, chunk, rank)
            once = {node.meta["name"] for node in _hoist(graph, only_list=True)}
            usage = dry_run(
                planner.optimize(graph, self._captured, solution, rank),
                constraints.mesh,
                planner.device,
                None,
                None,
                planner.hardware,
                constraints.offload,
                stages.in_flight(chunk),
                stages.microbatches > stages.in_flight(chunk),
            )
            memories[chunk % self._count].update(usage.memory)
            timeline = timeline or usage.timeline
            for each in usage.collectives:
                repeats = 1 if each.module.partition(" and ")[0] in once else stages.microbatches
                traffic[chunk % self._count] += [
                    dataclasses.replace(each, axes=tuple(a - 1 for a in each.axes))
                ] * repeats
            for phase, edge in (("backward", stages.edges[chunk]), ("forward", stages.edges[chunk + 1])):
                values = [
                    x
                    for x in cutting.crossing_values(self._operators, edge)
                    if phase == "forward" or type_of(x).requires_grad
                ]
                size = sum(local_bytes(type_of(x), home(x, solution, constraints), constraints.mesh) for x in values)
                traffic[chunk % self._count] += (
                    [Collective(f"chunk {chunk}", phase, "send", (self._axis,), size)]
                    * stages.microbatches
                    * bool(size)
                )
        for chunk, nodes in enumerate(self._chunks(stages.edges)):
            for x in dict.fromkeys(
                x for node in nodes for x in node.all_input_nodes if x.meta.get("role") == "parameter"
            ):
                if (owner := stages.owners[x.meta["name"]]) != chunk % self._count:
                    size = local_bytes(stored_type(x), home(x, solution, constraints), constraints.mesh)
                    traffic[owner].append(Collective(x.meta["name"], "forward", "send", (self._axis,), size))
                    traffic[chunk % self._count].append(
                        Collective(x.meta["name"], "backward", "send", (self._axis,), size)
                    )
        memory = max(memories, key=lambda each: each.total())
        return Usage(
            tuple(max(traffic, key=lambda each: sum(c.sent_bytes for c in each))),
            dict(memory),
            memory.total(),
            timeline,
        )


def _needs(node: Node) -> bool:
    return any(kind.requires_grad for kind in result_types(node))


def _hoist(graph: Graph, only_list: bool = False) -> dict[Node, LocalReshard]:
    """Take the parameters' changes out of the graph, so that they run once a step and not for each microbatch."""
    found = {}
    for node in [*graph.nodes]:
        change = node.target
        if isinstance(change, LocalReshard) and change.handling.of_parameters and not change.handling.regathered:
            (move,), placeholder = change.moves, node.args[1]
            if not any(0 in hop.axes for hop in (*move.forward.hops, *move.backward.hops)):
                found[placeholder.meta["value"]] = change
                for result in [] if only_list else [*node.users]:
                    result.replace_all_uses_with(placeholder)
                    for reader in placeholder.users:
                        reader.meta["operands"] = [
                            placeholder if x is result else x for x in reader.meta.get("operands", ())
                        ]
                    graph.erase_node(result)
                    graph.erase_node(node)
    return found
