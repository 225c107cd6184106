"""The compiler's stages, from a call of the model to the graph that one rank runs. No process group is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from autopar import _torch
from autopar.capture.program import Call, Program, capture
from autopar.capture.tracer import Setting
from autopar.cost.dry_run import Usage, dry_run
from autopar.cost.hardware import find_hardware
from autopar.cost.saved import Savings
from autopar.cost.time import Clock
from autopar.errors import PlanError
from autopar.graph import operator_name, type_of
from autopar.layout import REPLICATED, Layout, Shape, Split, owner_of
from autopar.options import Options
from autopar.passes.bucket_parameters import bucket_parameters
from autopar.passes.fit import fit
from autopar.passes.insert_collectives import Writer, leaving
from autopar.passes.local_call import Rank
from autopar.passes.normalize import normalize
from autopar.passes.outputs import Exit, choose_exits
from autopar.passes.problem import Problem, Request
from autopar.passes.propagate import HEAVY, Analysis
from autopar.passes.rematerialize import rematerialize
from autopar.passes.resize import Resizer, is_symbolic
from autopar.passes.search import Solution
from autopar.passes.strategies import STAGES
from autopar.pipelining import Pipeliner
from autopar.plan import Plan, Unsplit
from autopar.rules import keeps_whole
from autopar.runtime.change import Change, Move
from autopar.runtime.executor import Result
from autopar.runtime.pipeline import Pipeline
from autopar.runtime.sizes import Late


@dataclass(frozen=True)
class Captured:
    program: Program
    analysis: Analysis
    exits: list[Exit]
    savings: Savings


@dataclass(frozen=True)
class Rewritten:
    module: GraphModule
    results: list[Result | Late[Result]]
    pipeline: Pipeline | None = None


class Planner:
    def __init__(
        self, model: torch.nn.Module, mesh: Shape, options: Options, device_type: str, device: torch.device
    ) -> None:
        """Plans for `device_type`, and traces on `device`, which differs when planning for GPUs without one."""
        self.mesh, self.options, self.device = mesh, options, device
        self.name = type(model).__name__
        self.roles = options.roles(mesh)
        self.pins = options.pinned(model, mesh)
        self.hardware = find_hardware(options.hardware, device_type)
        self.memory_limit = self.hardware.memory if options.memory_limit is None else options.memory_limit

    def first_layout(self, name: str, shape: Shape) -> Layout:
        """How a parameter is stored until there is a plan: sharded, unless the strategy keeps it whole."""
        dims = [dim for dim, size in enumerate(shape) if size > 1]
        layout = [Split(dims[0]) if dims and role.storage != "whole" else REPLICATED for role in self.roles]
        return self.pins.get(name) or tuple(layout)

    def capture(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        call: Call,
        outputs: str | None = None,
        **setting: Any,
    ) -> Captured:
        """`model` may be a part of the `root` in `setting`. `outputs` takes the place of that option."""
        with warnings.catch_warnings(), _torch.no_dispatch_modes():
            warnings.filterwarnings("ignore", "Raw SymInt")  # they are gone again before any code is generated
            program = capture(
                model, forward, call, Setting(setting.pop("root", model), self.device, keeps_whole, **setting)
            )
            normalize(program.graph, self.device)
        if program.symbols:
            program.symbols.lower(program.graph)
            program.symbols.close()
        analysis, num_rows = Analysis(program.graph), call.rows.total if call.rows else None
        exits = choose_exits(analysis, program.num_results, program.loss, outputs or self.options.outputs, num_rows)
        return Captured(program, analysis, exits, Savings(self.device))

    def _request(self, captured: Captured, stored: Mapping[str, Layout]) -> Request:
        options = self.options
        return Request(self.mesh, self.roles, captured.exits, self.pins, stored, options.recompute, options.offload)

    def problem(self, captured: Captured, stored: Mapping[str, Layout]) -> Problem:
        return Problem(captured.analysis, self._request(captured, stored), Clock(self.hardware, self.mesh))

    def pipeline_axis(self, stored: Mapping[str, Layout]) -> int | None:
        """The axis that has to be a pipeline's: by the strategy, or as parameters lie already."""
        named = [axis for axis, role in enumerate(self.roles) if role is STAGES and self.mesh[axis] > 1]
        return next(iter(named or [owner[0] for layout in stored.values() if (owner := owner_of(layout))]), None)

    def solve(self, captured: Captured, stored: Mapping[str, Layout], use: str = "step") -> Solution:
        """`stored` holds the layouts that parameters already have, and must keep.

        `use` is "step" for `train_step`, "call" for a plain call, or "piece" for a part of one.
        """
        if (axis := self.pipeline_axis(stored)) is not None:
            return Pipeliner(self, captured, axis, use == "step").solve(stored)
        found, failure = [], None
        try:
            found.append(
                fit(
                    self.problem(captured, stored),
                    captured.savings,
                    self.memory_limit,
                    functools.partial(self.measure, captured),
                )
            )
        except PlanError as error:
            failure = error
        # The first axis crosses hosts. Without microbatches, only a slow link or a lack of room speaks for stages.
        axis = next((axis for axis, size in enumerate(self.mesh) if size > 1), None)
        if (
            axis is not None
            and self.roles[axis].is_open
            and use != "piece"
            and not (stored or self.pins or captured.program.symbols)
        ):
            slow = self.hardware.link(self.mesh, (axis,)) is not self.hardware.inside
            if use == "step" or slow or failure:
                with contextlib.suppress(PlanError):
                    found.append(Pipeliner(self, captured, axis, use == "step").solve(stored))
        if failure and not found:
            raise failure
        return min(found, key=lambda solution: solution.seconds)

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
        rank, request = Rank(self.mesh, coordinate, self.device, dry), self._request(captured, {})
        symbols = None if dry else captured.program.symbols
        resizer = Resizer(captured.program.graph, symbols, rank) if symbols else None
        writer = Writer(captured.analysis, solution, rank, request, resizer)
        writer.write(outputs := leaving(captured.program, solution, request), captured.analysis.operators)
        bucket_parameters(writer.graph, self.hardware.bucket_bytes(self.mesh))
        rematerialize(writer.graph, solution.recomputed, captured.savings)
        results = self._results(captured, [layout for _, layout in outputs if layout], resizer)
        return Rewritten(GraphModule(torch.nn.Module(), writer.graph, self.name), [*results])

    def _results(self, captured: Captured, layouts: list[Layout], resizer: Resizer | None) -> Iterator[Any]:
        program = captured.program
        values: Any = program.graph.output_node().args[0]

        def result(name: str, exit: Exit, contiguous: bool, shape: Shape, layout: Layout, final: Layout) -> Result:
            gather = Change([Move.between(layout, final, shape, self.mesh)], name)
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
        cpu = self.hardware.device == "cpu"
        return dry_run(module, self.mesh, self.device, program.num_results, program.loss, cpu, self.options.offload)

    def describe(self, captured: Captured, solution: Solution, rewritten: Rewritten) -> Plan:
        placeholders = captured.program.graph.find_nodes(op="placeholder")
        parameters = {node.meta["name"]: node for node in placeholders if node.meta["role"] == "parameter"}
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
            graph=rewritten.module,
            measure=functools.partial(self.measure, captured, solution),
        )

    def _unsplit(self, analysis: Analysis, solution: Solution) -> tuple[Unsplit, ...]:
        found = []
        for node, readings in analysis.readings.items():
            option = solution.options.get(node.name)
            if (
                option is None
                or any(option.splits[-len(self.mesh) :])
                or not option.results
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
