"""From the search's answer to sharded graphs, and on to one rank's code."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from autopar.cost.dry_run import Usage, dry_run
from autopar.ir.graph import TensorType, outputs_of, symbolic_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape
from autopar.ir.sharded_graph import ShardedGraph
from autopar.ir.sizes import PerShape, Sizes, formulas_in
from autopar.passes.lower.binder import Binder, Rank
from autopar.passes.lower.lowering import lower
from autopar.passes.manager import OPTIMIZE, run_passes
from autopar.passes.partition.partitioner import Outputs, Partitioner, leaving
from autopar.passes.partition.symbolic_layouts import SymbolicLayouts, follow_producers
from autopar.planner.elision import Shortened, Treatments, shorten
from autopar.plans.plan import Plan
from autopar.runtime.call.executor import Result
from autopar.runtime.nodes.region import CodeCache
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.pipeline.run import Pipeline
from autopar.search.captured import Captured
from autopar.search.exits import Exit
from autopar.search.fusions import Fusions
from autopar.search.solve import Solution
from autopar.search.target import Constraints, Target

# A plan made for a small trial batch may split nothing. A call whose values take this many times the planned bytes,
# and enough of them to matter, gets a plan of its own.
_OUTGROWN_FACTOR, _OUTGROWN_BYTES = 4, 64 << 20


@dataclass(frozen=True)
class Lowered:
    """One rank's code. For a pipeline, `module` is its first chunk, and `graphs` has every stage's."""

    module: GraphModule
    results: list[Result | PerShape[Result]]
    graphs: Sequence[ShardedGraph]
    pipeline: Pipeline | None = None


class Graphs:
    """Builds the graph of a solution that has no pipeline."""

    def __init__(self, target: Target, captured: Captured, solution: Solution, constraints: Constraints) -> None:
        if captured.program.symbols or captured.arrangement:
            solution = follow_producers(captured.analysis, solution, constraints)
        self.target, self.captured, self.solution, self.constraints = target, captured, solution, constraints
        self.outputs = leaving(captured.program, solution, constraints)
        self.symbolic = SymbolicLayouts(captured.program)
        self.fusions = Fusions(captured.analysis, constraints.exits, target.hardware, constraints.num_stages > 1)

    @functools.cached_property
    def treatments(self) -> Treatments:
        return Treatments(self.solution)

    def partition(
        self, outputs: Outputs, operators: Sequence[Node], received: Sequence[Node] = (), dry: bool = False
    ) -> ShardedGraph:
        """For a `dry` run, long runs of equal blocks are shortened."""
        shortened = Shortened({}, [])
        if dry:
            exits = self.constraints.exits
            resharded = [
                x for at, (x, layout) in enumerate(self.outputs) if layout and not (exits[at:] and exits[at].lazy)
            ]
            bucket_bytes = self.target.hardware.bucket_bytes(self.target.mesh)
            shortened = shorten(self.captured.analysis, self.treatments, operators, resharded, bucket_bytes)
        partitioner = Partitioner(self.captured, self.solution, self.constraints, self.symbolic, shortened.stand_ins)
        graph = partitioner.partition(outputs, operators, received)
        graph.elisions = shortened.elisions
        if self.captured.rounds_differently:  # a script may branch on the loss, and a buffer's error would add up
            lazy = {number for number, exit in enumerate(self.captured.exits) if exit.lazy}
            eager = {output for number, output in enumerate(self.outputs) if number not in lazy}
            made = (output for output in outputs if output[1])
            graph.agreed_outputs = [number for number, output in enumerate(made) if output in eager]
        return graph

    def optimize(self, graph: ShardedGraph) -> ShardedGraph:
        graph.unfused = self.fusions.unfused
        graph.outcomes = run_passes(OPTIMIZE, graph, self.target)
        return graph

    def binder(self, coordinate: Shape | None = None) -> Binder:
        """Without a coordinate, for a dry run of the first rank."""
        mesh = self.constraints.mesh
        return Binder(Rank(mesh, coordinate or (0,) * len(mesh), self.target.device, dry=coordinate is None))

    def _graph(self, dry: bool) -> ShardedGraph:
        return self.optimize(self.partition(self.outputs, self.captured.analysis.operators, dry=dry))

    def lower(self, coordinate: Shape, cache: CodeCache, name: str) -> Lowered:
        module = lower(graph := self._graph(dry=False), binder := self.binder(coordinate), cache, name)
        layouts = [layout for _, layout in self.outputs if layout]
        return Lowered(module, self.results(layouts, self.captured.exits, binder), [graph])

    def results(self, layouts: Sequence[Layout], exits: Sequence[Exit], binder: Binder) -> list[Any]:
        """How each output gets from its layout to the user. `exits` gives the layout that it is gathered to."""
        program, mesh = self.captured.program, self.target.mesh

        def result(number: int, shape: Shape, layout: Layout, final: Layout) -> Result:
            name, exit = program.names[number], self.captured.exits[number]
            gather = LocalReshard([Move.between(layout, final, shape, mesh)], name)
            may_differ = self.captured.rounds_differently and exit.lazy
            replicas = tuple(
                axis for axis, size in enumerate(mesh) if may_differ and size > 1 and layout[axis] == REPLICATED
            )
            return Result(name, shape, layout, gather, exit.form, exit.lazy, program.orders[number], replicas)

        found, values = [], outputs_of(program.graph)
        for number, (value, layout, exit) in enumerate(zip(values, layouts, exits, strict=False)):
            kind = symbolic_type(value)
            ends = [self.symbolic(kind, each) for each in (layout, exit.final_layout(layout, mesh))]
            found.append(binder.with_layouts(kind, ends, functools.partial(result, number)))
        return found

    def measure(self) -> Usage:
        program = self.captured.program
        return self.dry_run(
            self._graph(dry=True),
            num_results=program.num_results,
            loss=program.loss,
            in_flight=self.target.calls_in_flight,
            arrangement=self.captured.arrangement,
        )

    def dry_run(self, graph: ShardedGraph, **step: Any) -> Usage:
        module, target = lower(graph, self.binder(), CodeCache()), self.target
        setting = target.device, target.hardware, target.offload, target.resting_is_elsewhere, target.optimizer
        return dry_run(module, graph.mesh, *setting, graph.elisions, **step)

    def serves(self, plan: Plan, planned: Sizes) -> PerShape[bool]:
        """Whether the plan suits a call of other sizes. One that it does not suit is planned for itself."""
        kinds = [symbolic_type(node) for node in self.captured.program.graph.nodes if "symbolic" in node.meta]
        counts = collections.Counter(kind for kind in kinds if isinstance(kind, TensorType))
        heads = self.fusions.growth_that_pays(self.solution.shardings, self.constraints.mesh)

        def total(sizes: Sizes) -> int:
            return sum(count * sizes.fill(kind).nbytes for kind, count in counts.items())

        before, resting = total(planned), 32 * sum(map(math.prod, plan.shapes.values()))
        # On one rank, a packed graph has no layout to choose, and no other way to run its attention.
        has_choices = math.prod(self.solution.mesh) > 1 or not self.solution.packed

        def suits(sizes: Sizes) -> bool:
            if any(sizes.fill(symbolic_type(x)).numel >= growth * type_of(x).numel for x, growth in heads.items()):
                return False
            if (now := total(sizes)) > max(_OUTGROWN_FACTOR * before, _OUTGROWN_BYTES) and has_choices:
                return False
            if now <= before or resting + 2 * now < plan.memory_limit:
                return True
            # What a step keeps is taken to grow as the graph's values do.
            kept = plan.usage.with_outputs - sum(plan.memory.get(what, 0) for what in ("weights", "optimizer state"))
            return plan.usage.with_outputs + kept * (now / before - 1) <= plan.memory_limit

        return PerShape(formulas_in([*counts]), suits)
