"""Builds the graphs of a pipeline's chunks, and what its stages need to know of one another."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from typing import Any

from torch.fx import Node

from autopar.cost.dry_run import Collective, Usage
from autopar.ir import nodes as ir
from autopar.ir.graph import TensorType, ancestors, needs_gradient, type_of
from autopar.ir.layout import Shape, local_shape, without_owner
from autopar.passes.lower.lowering import lower, lower_reshard
from autopar.passes.optimize.buckets import fill_buckets, joined
from autopar.planner.graphs import Graphs, Lowered
from autopar.rules.tables import has_sparse_gradient
from autopar.runtime.nodes.region import CodeCache
from autopar.runtime.pipeline.executor import Chunk, Pipeline, Source
from autopar.search.propagate import is_parameter
from autopar.search.solve import home, stored_bytes
from autopar.search.stages import chunk_of, chunks_of, crossing_values, on_axis, reading_stages


def _once_a_step(graph: ir.ShardedGraph) -> dict[ir.Value, ir.Reshard]:
    """The reshards of parameters that need not run for each microbatch, by the stored parameter."""
    reshards = (node for node in graph.nodes if isinstance(node, ir.Reshard) and node.handling.of_parameters)
    return {
        node.inputs[0]: node
        for node in reshards
        if not node.handling.regathered and not any(0 in hop.axes for hop in itertools.chain(*node.routes))
    }


class StageGraphs(Graphs):
    """The chunk None is the prelude: the checks and outputs that follow from the inputs alone, for every stage."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stages, self._operators = self.solution.stages, self.captured.analysis.operators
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

    def _partition(self, chunk: int | None) -> tuple[ir.ShardedGraph, list[int]]:
        """A chunk's graph, which returns what it sends and then its results, and the placeholders that it takes."""
        received, sent = self._sides(chunk)
        outputs: list[Any] = [(value, home(value, self.solution, self.constraints)) for value in sent]
        outputs += [each for each, maker in zip(self.outputs, self._makers, strict=True) if maker == chunk]
        graph = self.partition(outputs, [] if chunk is None else self._chunks[chunk], received)
        read, count = {*ir.users(graph.nodes), *graph.outputs}, len(self._placeholders)
        taken = [number for number in range(count) if graph.inputs[number].value in read]
        graph.inputs[:count] = [graph.inputs[number] for number in taken]
        return graph, taken

    def lower(self, coordinate: Shape, cache: CodeCache, name: str) -> Lowered:
        stages, graphs, chunks = self._stages, [], {}
        once: dict[int, ir.Reshard] = {}
        place = on_axis(coordinate, stages.axis, 0)
        binders = [self.binder((microbatch, *place)) for microbatch in range(stages.microbatches)]
        for chunk in (None, *range(stages.num_chunks)):
            graph, taken = self._partition(chunk)
            hoisted = _once_a_step(graph)
            own = {n: hoisted[x.value] for n, x in zip(taken, graph.inputs, strict=False) if x.value in hoisted}
            graph.nodes = [node for node in graph.nodes if not (node.inputs and hoisted.get(node.inputs[0]) is node)]
            resharded = {stored: reshard.outputs[0] for stored, reshard in hoisted.items()}
            graph.inputs = [x._replace(value=resharded.get(x.value, x.value)) for x in graph.inputs]
            graphs.append(self.optimize(graph))
            if chunk is None or chunk % stages.count == coordinate[stages.axis]:
                once |= own
                each = binders[:1] if chunk is None else binders
                ranks = [binder.rank.coordinate for binder in each]
                sides = ([[self._part(x, rank) for x in side] for rank in ranks] for side in self._sides(chunk))
                modules = [lower(graph, binder, cache, name) for binder in each]
                chunks[chunk] = Chunk([(number, number in own) for number in taken], modules, *sides)
        numbers = {reshard: number for number, reshard in once.items()}
        outputs = [(value, layout[1:]) for value, layout in self.outputs if layout]
        mesh, buckets = self.constraints.mesh[1:], fill_buckets([*numbers])
        pipeline = Pipeline(
            stages.axis,
            stages.num_chunks,
            stages.microbatches,
            stages.schedule,
            {chunk: each for chunk, each in chunks.items() if chunk is not None},
            chunks[None],
            self._sources(place),
            [([numbers[x] for x in each], lower_reshard(joined(each), binders[0])) for each in buckets],
            makers=self._makers[: len(outputs)],
            types=[type_of(x)._replace(shape=local_shape(at, type_of(x).shape, mesh, place)) for x, at in outputs],
            layouts=[without_owner(layout) for _, layout in outputs],
            reaches=[self._reach(value) for value, _ in outputs[: self.captured.program.num_results]],
        )
        whole = [exit._replace(form="whole") for exit in self.captured.exits]
        module = next(iter(pipeline.chunks.values())).graphs[0]
        return Lowered(module, self.results(pipeline.layouts, whole, binders[0]), graphs[1:], pipeline)

    def _sources(self, place: Shape) -> list[Source]:
        count, sources = self._stages.count, []
        readers = reading_stages(self._chunks, count) | {value: [*range(count)] for value, _ in self.outputs}
        for node in self._placeholders:
            staged = is_parameter(node) and type_of(node).ndim and count > 1
            owner = self._stages.owners[node.meta["name"]] if staged else None
            users, shape = tuple(sorted({*readers.get(node, ())})), self._part(node, (0, *place)).shape
            sources.append(Source(owner, users, shape, is_parameter(node) and has_sparse_gradient(node)))
        return sources

    def _reach(self, value: Node) -> frozenset[int]:
        """The placeholders that a gradient of `value` reaches."""
        reached = ancestors([value], needs_gradient)
        return frozenset(number for number, node in enumerate(self._placeholders) if node in reached)

    def measure(self) -> Usage:
        """The fullest stage's memory, and the traffic of the stage that sends the most."""
        stages, usages = self._stages, []
        memories: list[Any] = [collections.Counter() for _ in range(stages.count)]
        traffic: list[list[Collective]] = [[] for _ in range(stages.count)]

        def send(stage: int, label: str, phase: str, size: int, repeats: int = 1) -> None:
            traffic[stage] += [Collective(label, phase, "send", (stages.axis,), size)] * repeats if size else []

        for chunk, nodes in enumerate(self._chunks):
            graph, stage, in_flight = self._partition(chunk)[0], chunk % stages.count, stages.in_flight(chunk)
            once = {node.module for node in _once_a_step(graph).values()}
            accumulating = stages.microbatches > in_flight
            usages.append(self.dry_run(self.optimize(graph), in_flight=in_flight, accumulating=accumulating))
            memories[stage].update(usages[-1].memory)
            for each in usages[-1].collectives:
                repeats = 1 if each.module.partition(" and ")[0] in once else stages.microbatches
                traffic[stage] += [dataclasses.replace(each, axes=tuple(axis - 1 for axis in each.axes))] * repeats
            received, sent = self._sides(chunk)
            for phase, values in (("backward", filter(needs_gradient, received)), ("forward", sent)):
                send(stage, f"chunk {chunk}", phase, sum(self._part(x).nbytes for x in values), stages.microbatches)
            for x in dict.fromkeys(x for node in nodes for x in node.all_input_nodes):
                if is_parameter(x) and (owner := stages.owners[x.meta["name"]]) != stage:
                    size = stored_bytes(x, self.solution, self.constraints)
                    send(owner, x.meta["name"], "forward", size)
                    send(stage, x.meta["name"], "backward", size)
        memory = max(memories, key=collections.Counter.total)
        busiest = max(traffic, key=lambda each: sum(collective.sent_bytes for collective in each))
        timeline = next((usage.timeline for usage in usages if usage.timeline), ())
        return Usage(tuple(busiest), dict(memory), memory.total(), timeline)
