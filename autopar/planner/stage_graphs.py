"""Builds the graphs of a pipeline's chunks, and what its stages need to know of one another."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import Node

from autopar.cost.dry_run import Collective, Usage
from autopar.ir import nodes as ir
from autopar.ir.graph import TensorType, ancestors, is_parameter, name_of, needs_gradient, symbolic_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape, local_shape, without_owner
from autopar.ir.repeats import numbered_module
from autopar.ir.route import communicates
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import Formula, PerShape, Sizes
from autopar.passes.lower.lowering import lower, lower_reshard
from autopar.passes.lower.microbatches import MicrobatchBinder, keeps_apart
from autopar.passes.optimize.buckets import fill_buckets, joined
from autopar.planner.graphs import Graphs, Lowered
from autopar.plans.plan import Plan
from autopar.rules.tables import has_sparse_gradient
from autopar.runtime.nodes.region import CodeCache
from autopar.runtime.pipeline.run import Chunk, Pipeline, StageInput
from autopar.search.captured import Captured
from autopar.search.solve import Solution, home, stored_bytes
from autopar.search.stages import chunk_of, chunks_of, crossing_values, on_axis, reading_stages
from autopar.search.target import Constraints, Target


def _once_a_step(graph: ShardedGraph) -> dict[ir.Value, ir.Reshard]:
    """The reshards of parameters that need not run for each microbatch, by the stored parameter."""
    reshards = (node for node in graph.nodes if isinstance(node, ir.Reshard) and node.handling.of_parameters)
    return {
        node.inputs[0]: node
        for node in reshards
        if not node.handling.regathered and not any(0 in hop.axes for hop in itertools.chain(*node.routes))
    }


def _on_ranks(collectives: Iterable[Collective]) -> list[Collective]:
    """With the axes of the real mesh, which has none for the microbatches."""
    return [dataclasses.replace(each, axes=tuple(axis - 1 for axis in each.axes)) for each in collectives]


class StageGraphs(Graphs):
    """The chunk None is the prelude: the checks and outputs that follow from the inputs alone, for every stage."""

    def __init__(self, target: Target, captured: Captured, solution: Solution, constraints: Constraints) -> None:
        super().__init__(target, captured, solution, constraints)
        self._stages = self.solution.own_stages
        self._operators = self.captured.analysis.operators
        self._placeholders = self.captured.analysis.placeholders
        self._chunks = chunks_of(self._operators, self._stages.edges)
        self._crossing = [crossing_values(self._operators, edge) for edge in self._stages.edges]
        self._makers = [chunk_of(value, self._operators, self._stages.edges) for value, _ in self.outputs]

    def _part(self, value: Node, coordinate: Shape | None = None) -> TensorType:
        kind, layout = type_of(value), home(value, self.solution, self.constraints)
        return kind._replace(shape=local_shape(layout, kind.shape, self.constraints.mesh, coordinate))

    def _sides(self, chunk: int | None) -> list[list[Node]]:
        """What a chunk receives, and what it sends."""
        return [[], []] if chunk is None else self._crossing[chunk : chunk + 2]

    def _partition(self, chunk: int | None, dry: bool = False) -> tuple[ShardedGraph, list[int]]:
        """A chunk's graph, which returns what it sends and then its results, and the placeholders that it takes."""
        received, sent = self._sides(chunk)
        outputs: list[Any] = [(value, home(value, self.solution, self.constraints)) for value in sent]
        outputs += [each for each, maker in zip(self.outputs, self._makers, strict=True) if maker == chunk]
        graph = self.partition(outputs, [] if chunk is None else self._chunks[chunk], received, dry)
        read, count = {*ir.users(graph.nodes), *graph.outputs}, len(graph.inputs) - len(received)
        taken = [number for number in range(count) if graph.inputs[number].value in read]
        graph.inputs[:count] = [graph.inputs[number] for number in taken]
        return graph, taken

    def _chunk_graph(
        self, chunk: int | None, dry: bool = False
    ) -> tuple[ShardedGraph, list[int], dict[int, ir.Reshard]]:
        """Optimized, and without the reshards that run once a step. Those come last, by their input's position."""
        graph, taken = self._partition(chunk, dry)
        hoisted = _once_a_step(graph)
        own = {at: hoisted[x.value] for at, x in enumerate(graph.inputs) if x.value in hoisted}
        graph.nodes = [node for node in graph.nodes if not (node.inputs and hoisted.get(node.inputs[0]) is node)]
        for at, reshard in own.items():
            graph.inputs[at] = graph.inputs[at]._replace(value=reshard.outputs[0])
        graph.zero_bubble = self._stages.zero_bubble
        return self.optimize(graph), taken, own

    def _buckets(self, reshards: Iterable[ir.Reshard]) -> list[list[ir.Reshard]]:
        limit = self.target.hardware.bucket_bytes(self.target.mesh)
        return fill_buckets([*reshards], limit, limit)

    def lower(self, coordinate: Shape, cache: CodeCache, name: str) -> Lowered:
        stages, graphs, chunks = self._stages, [], {}
        once: dict[int, ir.Reshard] = {}
        place, stage = on_axis(coordinate, stages.axis, 0), 0 if stages.axis is None else coordinate[stages.axis]
        binder = MicrobatchBinder(self.binder((0, *place)).rank)

        def parts(pairs: Iterable[tuple[Node, Layout]]) -> PerShape[list[TensorType]]:
            return binder.parts([(symbolic_type(x), self.symbolic(symbolic_type(x), layout)) for x, layout in pairs])

        for chunk in (None, *range(stages.num_chunks)):
            graph, taken, hoisted = self._chunk_graph(chunk)
            graphs.append(graph)
            if chunk is None or chunk % stages.count == stage:
                once |= {taken[at]: reshard for at, reshard in hoisted.items()}
                sides = ([(x, home(x, self.solution, self.constraints)) for x in side] for side in self._sides(chunk))
                sources = [(number, at in hoisted) for at, number in enumerate(taken)]
                chunks[chunk] = Chunk(sources, lower(graph, binder, cache, name), *map(parts, sides))
        numbers = {reshard: number for number, reshard in once.items()}
        outputs = [(value, layout) for value, layout in self.outputs if layout]
        pipeline = Pipeline(
            stages.axis,
            stages.num_chunks,
            stages.microbatches,
            stages.schedule,
            {chunk: each for chunk, each in chunks.items() if chunk is not None},
            chunks[None],
            self._sources(place),
            [([numbers[x] for x in each], lower_reshard(joined(each), binder)) for each in self._buckets(numbers)],
            makers=self._makers[: len(outputs)],
            types=parts((value, (REPLICATED, *layout[1:])) for value, layout in outputs),
            reaches=[self._reach(value) for value, _ in outputs[: self.captured.program.num_results]],
        )
        whole = [exit._replace(form="whole") for exit in self.captured.exits]
        results = self.results([without_owner(layout[1:]) for _, layout in outputs], whole, binder)
        return Lowered(next(iter(pipeline.chunks.values())).graph, results, graphs[1:], pipeline)

    def serves(self, plan: Plan, planned: Sizes) -> PerShape[bool]:
        suits = super().serves(plan, planned)
        if self._stages.microbatches == 1:
            return suits
        nodes = [node for chunk in (None, *range(self._stages.num_chunks)) for node in self._partition(chunk)[0].nodes]
        apart = keeps_apart(nodes, self.constraints.mesh)
        symbols = [Formula(name, None, planned) for name in planned.symbols]
        return PerShape(symbols, lambda sizes: sizes[suits] and sizes[apart])

    def _sources(self, place: Shape) -> list[StageInput]:
        count, sources = self._stages.count, []
        readers = reading_stages(self._chunks, count) | {value: [*range(count)] for value, _ in self.outputs}
        for node in self._placeholders:
            staged = is_parameter(node) and type_of(node).ndim and count > 1
            owner = self._stages.owners[name_of(node)] if staged else None
            users, shape = tuple(sorted({*readers.get(node, ())})), self._part(node, (0, *place)).shape
            sources.append(StageInput(owner, users, shape, is_parameter(node) and has_sparse_gradient(node)))
        return sources

    def _reach(self, value: Node) -> frozenset[int]:
        """The placeholders that a gradient of `value` reaches."""
        reached = ancestors([value], needs_gradient)
        return frozenset(number for number, node in enumerate(self._placeholders) if node in reached)

    def _dry_run_chunk(self, chunk: int, graph: ShardedGraph, hoisted: Mapping[int, ir.Reshard]) -> Usage:
        stages, mesh, loss = self._stages, self.constraints.mesh, self.captured.program.loss
        shards = {at: reshard.inputs[0].planned for at, reshard in hoisted.items()}
        stored = {
            at: kind._replace(shape=local_shape(layout, kind.shape, mesh)) for at, (kind, layout) in shards.items()
        }
        is_last = stages.stepping and loss is not None and self._makers[loss] == chunk
        return self.dry_run(
            graph,
            loss=len(self._sides(chunk)[1]) + self._makers[:loss].count(chunk) if is_last else None,
            in_flight=stages.in_flight(chunk) * self.target.calls_in_flight,
            accumulating=stages.microbatches > stages.in_flight(chunk),
            arrangement=self.captured.arrangement,
            stored=stored,
        )

    def _hoisted_collectives(self, graph: ShardedGraph, reshards: Collection[ir.Reshard]) -> list[Collective]:
        found, rest = [], dict.fromkeys(reshards)
        for elision in graph.elisions:
            counted = [x for x in reshards if numbered_module(x.module) in elision.counted]
            collectives, rest = self._collectives_of(counted), dict.fromkeys(x for x in rest if x not in counted)
            for paths in (elision.counted, *elision.left_out):
                found += [dataclasses.replace(x, module=elision.moved(x.module, paths)) for x in collectives]
        return [*self._collectives_of(rest), *found]

    def _collectives_of(self, reshards: Iterable[ir.Reshard]) -> Sequence[Collective]:
        buckets = [joined(each) for each in self._buckets(x for x in reshards if any(map(communicates, x.routes)))]
        inputs = [ir.Input(x, "parameter", x.name) for each in buckets for x in each.inputs]
        graph = ShardedGraph(self.constraints.mesh, inputs, [*buckets], [x for each in buckets for x in each.outputs])
        return self.dry_run(graph).collectives if buckets else ()

    def _distinct_stages(self) -> set[int]:
        """Without those that do what an earlier one does. They have no more in flight, so they hold no more."""
        stages, fold, seen = self._stages, self.captured.analysis.fold, dict[int, Any]()

        def outline(chunk: int) -> Any:
            nodes = self._chunks[chunk]
            weights = [x for node in nodes for x in node.all_input_nodes if is_parameter(x)]
            if any(stages.owners[name_of(x)] != chunk % stages.count for x in weights):
                return chunk
            accumulates = stages.microbatches > stages.in_flight(chunk)
            return [*map(fold, nodes)], self.treatments.of([*nodes, *weights]), accumulates, chunk in self._makers

        for stage in range(stages.count):
            if (own := [*map(outline, range(stage, stages.num_chunks, stages.count))]) not in seen.values():
                seen[stage] = own
        return set(seen)

    def measure(self) -> Usage:
        """The fullest stage's memory, and the traffic of the stage that sends the most."""
        stages, usages = self._stages, []
        memories: list[Any] = [collections.Counter() for _ in range(stages.count)]
        traffic: list[list[Collective]] = [[] for _ in range(stages.count)]

        def send(stage: int, label: str, phase: str, size: int, repeats: int = 1) -> None:
            traffic[stage] += [Collective(label, phase, "send", (stages.axis or 0,), size)] * repeats if size else []

        distinct = self._distinct_stages()
        for chunk, nodes in enumerate(self._chunks):
            if chunk % stages.count not in distinct:
                continue
            (graph, _, hoisted), stage = self._chunk_graph(chunk, dry=True), chunk % stages.count
            usages.append(self._dry_run_chunk(chunk, graph, hoisted))
            memories[stage].update(usages[-1].memory)
            traffic[stage] += _on_ranks(usages[-1].collectives) * stages.microbatches
            traffic[stage] += _on_ranks(self._hoisted_collectives(graph, hoisted.values()))
            received, sent = self._sides(chunk)
            for phase, values in (("backward", filter(needs_gradient, received)), ("forward", sent)):
                send(stage, f"chunk {chunk}", phase, sum(self._part(x).nbytes for x in values), stages.microbatches)
            for x in dict.fromkeys(x for node in nodes for x in node.all_input_nodes):
                if is_parameter(x) and (owner := stages.owners[name_of(x)]) != stage:
                    size = stored_bytes(x, self.solution, self.constraints)
                    send(owner, name_of(x), "forward", size)
                    send(stage, name_of(x), "backward", size)
        memory = max(memories, key=collections.Counter.total)
        busiest = max(traffic, key=lambda each: sum(collective.sent_bytes for collective in each))
        timeline = next((usage.timeline for usage in usages if usage.timeline), ())
        return Usage(tuple(busiest), dict(memory), memory.total(), timeline)
