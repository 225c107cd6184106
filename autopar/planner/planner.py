"""The compiler's stages, from a call of the model to the graph that one rank runs. No process group is touched."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from autopar import _torch
from autopar.capture.program import Call, capture
from autopar.capture.tracer import Setting
from autopar.cost.dry_run import Usage, dry_run
from autopar.cost.hardware import Hardware
from autopar.cost.saved import SavedTensors
from autopar.cost.time import TimeModel
from autopar.ir.graph import operator_name, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape, Split, owner_of
from autopar.ir.sizes import PerShape
from autopar.passes.lower.local_call import Rank
from autopar.passes.lower.resize import Resizer, is_symbolic
from autopar.passes.optimize.bucket_parameters import bucket_parameters
from autopar.passes.optimize.compile_regions import compile_regions
from autopar.passes.optimize.cover_last_sums import cover_last_sums
from autopar.passes.optimize.fuse_head import fuse_head
from autopar.passes.optimize.overlap_products import overlap_products
from autopar.passes.optimize.rematerialize import rematerialize
from autopar.passes.optimize.tie_gradients import tie_gradients
from autopar.passes.partition.partitioner import Partitioner, leaving
from autopar.passes.simplify.normalize import normalize
from autopar.planner.alternatives import compare, explain
from autopar.planner.options import Options
from autopar.planner.pipelines import Pipeliner
from autopar.plans.decisions import recall, remember
from autopar.plans.plan import Plan, Unsplit
from autopar.rules import keeps_whole
from autopar.runtime.call.executor import Result
from autopar.runtime.nodes.reshard import LocalReshard, Move
from autopar.runtime.pipeline.executor import Pipeline
from autopar.search.captured import Captured
from autopar.search.exits import Exit, choose_exits
from autopar.search.memory.fit import Candidate, best_of, fit
from autopar.search.problem import Constraints, Problem
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.solve import Solution, search
from autopar.search.strategies import STAGES
from autopar.state.lazy import value_of

_SLOW_FLOPS_PER_BYTE = 300
_MAX_STAGES = 32  # for `auto`


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Planning makes many small objects and few cycles. The usual collections take a tenth of its time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 100_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@dataclass(frozen=True)
class Rewritten:
    module: GraphModule
    results: list[Result | PerShape[Result]]
    pipeline: Pipeline | None = None


class Planner:
    def __init__(
        self,
        model: torch.nn.Module,
        meshes: Sequence[Shape],
        options: Options,
        hardware: Hardware,
        device: torch.device,
    ) -> None:
        """Plans for one of `meshes`, and takes the first until then. `device` is where it traces."""
        self.meshes, self.mesh, self.options, self.device = meshes, meshes[0], options, device
        self.name, self.hardware = type(model).__name__, hardware
        self.roles = options.roles(self.mesh)
        self.pins = options.pinned(model, self.mesh)
        self.memory_limit = self.hardware.memory if options.memory_limit is None else options.memory_limit
        self.saved: Plan | None = options.plan
        if self.saved:
            self.saved.require_fit(self.name, {name: tuple(p.shape) for name, p in model.named_parameters()}, self.mesh)

    def on(self, mesh: Shape, **changes: Any) -> Planner:
        """A planner for just this mesh, with some options changed."""
        other = copy.copy(self)
        other.settle_on(mesh, dataclasses.replace(self.options, **changes))
        return other

    def settle_on(self, mesh: Shape, options: Options | None = None) -> None:
        self.meshes, self.mesh, self.options = [mesh], mesh, options or self.options
        self.roles = self.options.roles(mesh)

    def first_layout(self, name: str, shape: Shape) -> Layout:
        """How a parameter is stored until there is a plan: sharded, unless the strategy keeps it whole."""
        dims = [dim for dim, size in enumerate(shape) if size > 1]
        layout = [Split(dims[0]) if dims and role.storage != "whole" else REPLICATED for role in self.roles]
        return (self.saved and self.saved.stored[name]) or self.pins.get(name) or tuple(layout)

    def capture(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        call: Call,
        outputs: str | None = None,
        **setting: Any,
    ) -> Captured:
        """`model` may be a part of the `root` in `setting`. `outputs` takes the place of that option."""
        with _collecting_rarely(), warnings.catch_warnings(), _torch.no_dispatch_modes():
            warnings.filterwarnings("ignore", "Raw SymInt")  # they are gone again before any code is generated
            program = capture(
                model,
                forward,
                call,
                Setting(setting.pop("root", model), self.device, keeps_whole, value_of=value_of, **setting),
            )
            normalize(program.graph, self.device)
        if program.symbols:
            program.symbols.lower(program.graph)
            program.symbols.close()
        analysis, num_rows = Analysis(program.graph), call.rows.total if call.rows else None
        exits = choose_exits(analysis, program.num_results, program.loss, outputs or self.options.outputs, num_rows)
        return Captured(
            program,
            analysis,
            exits,
            SavedTensors(self.device),
            bool(call.rows) or any("layout" in x.meta for x in program.graph.nodes),
        )

    def _constraints(self, captured: Captured, stored: Mapping[str, Layout]) -> Constraints:
        options = self.options
        return Constraints(self.mesh, self.roles, captured.exits, self.pins, stored, options.recompute, options.offload)

    def problem(self, captured: Captured, stored: Mapping[str, Layout]) -> Problem:
        return Problem(captured.analysis, self._constraints(captured, stored), TimeModel(self.hardware, self.mesh))

    def pipeline_axis(self, stored: Mapping[str, Layout]) -> int | None:
        """The axis that has to be a pipeline's: by the strategy, or as parameters lie already."""
        named = [axis for axis, role in enumerate(self.roles) if role is STAGES and self.mesh[axis] > 1]
        return next(iter(named or [owner[0] for layout in stored.values() if (owner := owner_of(layout))]), None)

    @_collecting_rarely()
    def solve(self, captured: Captured, stored: Mapping[str, Layout], use: str = "step") -> Solution:
        """`stored` holds the layouts that parameters already have, and must keep.

        `use` is "step" for `train_step`, "call" for a plain call, or "piece" for a part of one.
        """
        if self.saved:
            stored = {name: x for name, x in self.saved.stored.items() if name in captured.parameters} | dict(stored)
            if solution := recall(self.saved, captured, stored, use):
                return solution
        meshes = [self.mesh] if stored or use == "piece" or captured.needs_this_mesh else self.meshes
        return best_of(each for mesh in meshes for each in self.on(mesh).candidates(captured, stored, use))

    def candidates(self, captured: Captured, stored: Mapping[str, Layout], use: str) -> Iterator[Candidate]:
        def here(candidate: Candidate) -> Candidate:
            return Candidate(candidate.bound, lambda: dataclasses.replace(candidate.finish(), mesh=self.mesh))

        if (axis := self.pipeline_axis(stored)) is None:
            fastest = search(problem := self.problem(captured, stored))
            measure = functools.partial(self.measure, captured)
            yield here(
                Candidate(
                    fastest.seconds, lambda: fit(problem, fastest, captured.saved_tensors, self.memory_limit, measure)
                )
            )
            # The first axis crosses hosts. Without microbatches, only a slow link speaks for stages.
            axis = next((axis for axis, size in enumerate(self.mesh) if size > 1), None)
            if axis is None or not self.roles[axis].is_open or stored or self.pins or captured.program.symbols:
                return
            slow = self.hardware.link(self.mesh, (axis,)).bandwidth < self.hardware.flops / _SLOW_FLOPS_PER_BYTE
            products = sum(captured.analysis.kind(node) == "matmul" for node in captured.analysis.operators)
            if not (use == "step" or (use == "call" and slow)) or self.mesh[axis] > min(products, _MAX_STAGES):
                return
        yield from map(here, Pipeliner(self, captured, axis, use == "step").candidates(stored))

    def storage(self, captured: Captured, solution: Solution) -> dict[str, Layout]:
        return self._pipeliner(captured, solution).storage(solution) if solution.stages else solution.storage

    def _pipeliner(self, captured: Captured, solution: Solution) -> Pipeliner:
        return Pipeliner(self, captured, solution.stages.axis, solution.stages.stepping)

    def rewrite(self, captured: Captured, solution: Solution, coordinate: Shape, dry: bool = False) -> Rewritten:
        if solution.stages:
            pipeline = self._pipeliner(captured, solution).rewrite(solution, coordinate)
            whole = dataclasses.replace(captured, exits=[exit._replace(form="whole") for exit in captured.exits])
            pairs = zip(self._results(whole, pipeline.layouts, None), captured.exits, strict=True)
            module = next(iter(pipeline.chunks.values())).graphs[0]
            return Rewritten(module, [dataclasses.replace(x, form=exit.form) for x, exit in pairs], pipeline)
        rank, constraints = Rank(self.mesh, coordinate, self.device, dry), self._constraints(captured, {})
        symbols = None if dry else captured.program.symbols
        resizer = Resizer(captured.program.graph, symbols, rank) if symbols else None
        writer = Partitioner(captured.analysis, solution, rank, constraints, resizer)
        writer.write(outputs := leaving(captured.program, solution, constraints), captured.analysis.operators)
        results = self._results(captured, [layout for _, layout in outputs if layout], resizer)
        return Rewritten(self.optimize(writer.graph, captured, solution, rank), [*results])

    def optimize(
        self, graph: Graph, captured: Captured, solution: Solution, rank: Rank, regions: dict[Any, Any] | None = None
    ) -> GraphModule:
        """Graphs that pass the same `regions` share compiled code."""
        # A dry run has fixed sizes even where the real graph has none, and must not count on what needs them.
        fixed = not captured.program.symbols
        compiles = fixed and self.options.compile
        if fixed and not compiles:
            lazy = [] if solution.stages else [at for at, exit in enumerate(captured.exits) if exit.lazy]
            fuse_head(graph, solution, self.hardware, rank.mesh, lazy)
        if fixed and not solution.recomputed:
            if not (compiles or solution.regathered or solution.stages):
                cover_last_sums(graph, self.hardware, self.mesh)
            if not compiles or rank.dry:  # or else each region does so by itself
                overlap_products(graph)
            tie_gradients(graph)
        bucket_parameters(graph, self.hardware.bucket_bytes(self.mesh), solution.tight)
        if compiles and not rank.dry:
            compile_regions(graph, captured.program, rank, solution.recomputed, {} if regions is None else regions)
        rematerialize(graph, solution.recomputed, captured.saved_tensors)
        return GraphModule(torch.nn.Module(), graph, self.name)

    def _results(self, captured: Captured, layouts: list[Layout], resizer: Resizer | None) -> Iterator[Any]:
        program = captured.program
        values: Any = program.graph.output_node().args[0]

        def result(name: str, exit: Exit, contiguous: bool, shape: Shape, layout: Layout, final: Layout) -> Result:
            gather = LocalReshard([Move.between(layout, final, shape, self.mesh)], name)
            return Result(name, shape, layout, gather, exit.form, exit.lazy, contiguous)

        for value, layout, name, exit, dense in zip(
            values, layouts, program.names, captured.exits, program.contiguous, strict=False
        ):
            make, final = functools.partial(result, name, exit, dense), exit.final_layout(layout, self.mesh)
            if resizer and is_symbolic(value):
                yield resizer.with_layouts(value, (layout, final), (name, exit, dense), make)
            else:
                yield make(type_of(value).shape, layout, final)

    def measure(self, captured: Captured, solution: Solution) -> Usage:
        if solution.usage:
            return solution.usage
        if solution.stages:
            return self._pipeliner(captured, solution).measure(solution)
        module, program = self.rewrite(captured, solution, (0,) * len(self.mesh), dry=True).module, captured.program
        return dry_run(
            module, self.mesh, self.device, program.num_results, program.loss, self.hardware, self.options.offload
        )

    def describe(self, captured: Captured, solution: Solution, rewritten: Rewritten) -> Plan:
        parameters = captured.parameters
        return Plan(
            model=self.name,
            mesh=self.mesh,
            strategy=self.options.strategy,
            hardware=self.hardware,
            step_seconds=solution.seconds,
            shapes={name: type_of(node).shape for name, node in parameters.items()},
            stored=self.storage(captured, solution),
            stages=solution.stages,
            computed={
                name: solution.hubs[node.name][-len(self.mesh) :]
                for name, node in parameters.items()
                if node.name in solution.hubs
            },
            regathered=tuple(name for name, node in parameters.items() if node.name in solution.regathered),
            recomputed=tuple((block.label, block.whole) for block in solution.recomputed),
            memory_limit=self.memory_limit,
            unsplit=self._unsplit(captured.analysis, solution),
            breaks=tuple(
                dict.fromkeys(
                    (at["module"], f"It reads a tensor's value in Python (at {at['source']}).")
                    for at in captured.program.breaks
                )
            ),
            module=rewritten.module,
            decisions=functools.partial(remember, captured, solution),
            compare=functools.partial(compare, self, captured),
            explainer=functools.partial(explain, self, captured, solution),
            measure=functools.partial(self.measure, captured, solution),
        )

    def _unsplit(self, analysis: Analysis, solution: Solution) -> tuple[Unsplit, ...]:
        found = []
        for node, readings in analysis.readings.items():
            sharding = solution.shardings.get(node.name)
            if (
                sharding is None
                or any(sharding.splits[-len(self.mesh) :])
                or not sharding.results
                or math.prod(self.mesh) == (solution.stages.count if solution.stages else 1)
            ):
                continue
            if not readings:
                reason = f"it has no rule ({node.meta['source']})"
            elif analysis.kind(node) not in HEAVY and analysis.kind(node) != "norm":
                continue
            elif not analysis.splits(node):
                reason = "none of its dimensions can be split"
            elif "auto" in self.options.names:
                reason = "splitting it is predicted to be slower"
            else:
                reason = "the strategy splits none of its dimensions"
            flops, size = readings[0].flops if readings else 0, sum(type_of(x).nbytes for x in node.all_input_nodes)
            found.append(Unsplit(node.meta["module"], operator_name(node), reason, flops, size))
        return tuple(found)
