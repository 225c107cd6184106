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
from typing import Any

import torch
from torch.nn import Module

from autopar import _torch
from autopar.capture.call import Call
from autopar.capture.counts import CountsAreRead
from autopar.capture.program import capture
from autopar.capture.tracer import Setting
from autopar.cost.dry_run import Usage
from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import OPTIMIZERS
from autopar.cost.saved import SavedTensors, mark_backwards_that_need_data
from autopar.cost.time import TimeModel
from autopar.ir.graph import operator_name, stored_type, type_of
from autopar.ir.layout import REPLICATED, Layout, Shape, Split, owner_of
from autopar.ir.nodes import Outcome, counted, merge_outcomes
from autopar.ir.rounding import is_users
from autopar.ir.sizes import Formula, PerShape
from autopar.passes.manager import SIMPLIFY, run_passes
from autopar.planner.accumulation import Accumulator, activation_bytes, describe_accumulation, solve_in_pieces
from autopar.planner.alternatives import compare, explain
from autopar.planner.derived_rules import derive_rules
from autopar.planner.graphs import Graphs, Lowered
from autopar.planner.methods import describe_algorithms, weigh_methods
from autopar.planner.options import Options
from autopar.planner.packed_plans import solve_packed
from autopar.planner.packing import TITLE, Packer, Unpackable
from autopar.planner.pipelines import Pipeliner
from autopar.planner.work import work_of
from autopar.plans.decisions import recall, remember
from autopar.plans.plan import Code, Plan, Unsplit
from autopar.rules import keeps_whole
from autopar.rules.custom import suggest_rule
from autopar.rules.registry import is_derived
from autopar.runtime.comm.startup import asks_for_native
from autopar.runtime.nodes.region import CodeCache
from autopar.search.captured import Captured
from autopar.search.exits import choose_exits
from autopar.search.memory.fit import Candidate, best_of, fitting, is_roomy
from autopar.search.prices import local_bytes
from autopar.search.problem import Problem
from autopar.search.propagate import HEAVY, Analysis
from autopar.search.solve import Solution, search
from autopar.search.strategies import STAGES
from autopar.search.target import Target
from autopar.state.lazy import value_of
from autopar.util.units import format_bytes, format_seconds

_SLOW_FLOPS_PER_BYTE = 300
_MAX_STAGES = 32  # for `auto`
_STEPPING = ("step", "ahead")


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Planning makes many small objects and few cycles. The usual collections take a tenth of its time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 100_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _whole_batch(
    planners: Sequence[Planner], captured: Captured, stored: Mapping[str, Layout], use: str
) -> Iterator[Candidate]:
    """The ways to plan that do not accumulate. There is a planner for each mesh."""
    if captured.packer and captured.packer.pays:
        yield Candidate(0, functools.partial(solve_packed, planners, captured, stored, use))
        return
    for planner in planners:
        yield from planner.unpipelined(captured, stored)
        yield from planner.pipelines(captured, stored, use)


def describe_repeats(captured: Captured) -> list[Outcome]:
    runs = [f"{x.paths[0][0]} to {x.paths[-1][-1]} in {len(x.copies)} copies" for x in captured.analysis.fold.repeats]
    count = captured.program.num_copied_blocks
    copied = f"; {counted(count, 'block')} copied in the capture" if count else ""
    detail = ", ".join(runs) or "no list of blocks has a long enough run of equal ones"
    return [Outcome("plan equal blocks once", bool(runs), detail + copied)]


class Planner:
    """Captures, searches and lowers the graphs of one model."""

    def __init__(
        self, model: Module, meshes: Sequence[Shape], options: Options, hardware: Hardware, device: torch.device
    ) -> None:
        """Plans for one of `meshes`, and takes the first until then. `device` is where it traces."""
        self.meshes, self.mesh, self.options, self.device = meshes, meshes[0], options, device
        self.name, self.profile, self.hardware = type(model).__name__, hardware, hardware.as_torch_is_set()
        self.optimizer = OPTIMIZERS[options.optimizer]
        self.roles = options.roles(self.mesh)
        self.pins = options.pinned(model, self.mesh)
        self.memory_limit = self.hardware.usable_memory if options.memory_limit is None else options.memory_limit
        self._code_cache = CodeCache()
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

    @_collecting_rarely()
    def capture(
        self,
        model: Module,
        forward: Callable[..., Any],
        call: Call,
        outputs: str | None = None,
        is_piece: bool = False,
        **setting: Any,
    ) -> Captured:
        """`model` may be a part of the `root` in `setting`. `outputs` takes the place of that option.

        The Python code around a piece may call any operator, and so hand it gradients that differ between replicas.
        """
        self.hardware = self.profile.as_torch_is_set()
        with warnings.catch_warnings(), _torch.no_dispatch_modes():
            warnings.filterwarnings("ignore", "Raw Sym")  # they are gone again before any code is generated
            traced = Setting(setting.pop("root", model), self.device, keeps_whole, value_of=value_of, **setting)
            if self.saved and (decisions := self.saved.decisions()):
                traced = traced._replace(edition=decisions.get("edition", 1))
            try:
                program = capture(model, forward, call, traced)
                outcomes = run_passes(SIMPLIFY, program.graph, traced)
            except CountsAreRead:
                if not traced.reads_parameters:
                    raise
                program = capture(model, forward, call, traced._replace(follows_counts=False))
                outcomes = run_passes(SIMPLIFY, program.graph, traced)
        if program.symbols:
            program.symbols.lower(program.graph)
            program.symbols.close()
        mark_backwards_that_need_data(program.graph, self.device)
        derive_rules(program.graph, self.device)
        analysis, num_rows = Analysis(program.graph), call.rows.total if call.rows else None
        outputs = outputs or self.options.outputs
        exits = choose_exits(analysis, program.num_results, program.loss, outputs, num_rows)
        needs_this_mesh = bool(call.rows) or any("layout" in x.meta for x in program.graph.nodes)
        has_users_operator = any(is_users(node.target) for node in program.graph.nodes)
        may_differ = self.hardware.device != "cpu" or asks_for_native() or is_piece or has_users_operator
        captured = Captured(program, analysis, exits, SavedTensors(self.device), needs_this_mesh, outcomes, may_differ)
        return captured if self.options.batch == "local" else self._with_packer(captured, call, outputs == "unpadded")

    def _with_packer(self, dense: Captured, call: Call, unpadded: bool) -> Captured:
        try:
            splits_sequences = "cp" in self.options.names and not unpadded
            packer = Packer(dense, call.tensors, math.prod(self.mesh), self.device, splits_sequences, unpadded)
        except Unpackable as error:
            return dataclasses.replace(dense, outcomes=[*dense.outcomes, Outcome(TITLE, False, str(error))])
        return dataclasses.replace(dense, packer=packer)

    @property
    def target(self) -> Target:
        options = self.options
        chosen = options.recompute, options.offload, options.compile, options.microbatches, options.accumulation
        return Target(
            self.mesh, self.hardware, self.device, self.roles, self.pins, self.memory_limit, *chosen, self.optimizer
        )

    def problem(self, captured: Captured, stored: Mapping[str, Layout]) -> Problem:
        constraints = self.target.constraints(captured.exits, stored)
        return Problem(captured, constraints, TimeModel(self.hardware, self.mesh))

    def pipeline_axis(self, stored: Mapping[str, Layout]) -> int | None:
        """The axis that has to be a pipeline's: by the strategy, or as parameters are stored already."""
        named = [axis for axis, role in enumerate(self.roles) if role is STAGES and self.mesh[axis] > 1]
        return next(iter(named or [owner[0] for layout in stored.values() if (owner := owner_of(layout))]), None)

    @_collecting_rarely()
    def solve(self, captured: Captured, stored: Mapping[str, Layout], use: str = "ahead") -> Solution:
        """`stored` holds the layouts that parameters already have, and must keep.

        `use` is "step" for `train_step`, "call" for a plain call, or "piece" for a subgraph of one. A plan from an
        example is made "ahead" of either.
        """
        if self.saved:
            saved = {name: x for name, x in self.saved.stored.items() if name in captured.analysis.parameters}
            stored = saved | dict(stored)
            if solution := recall(self.saved, captured, stored, use in _STEPPING, self.hardware):
                return solution
        meshes = [self.mesh] if stored or use == "piece" or captured.needs_this_mesh else self.meshes
        planners = [self.on(mesh) for mesh in meshes]
        may_accumulate = use in _STEPPING and self.pipeline_axis(stored) is None
        if may_accumulate and isinstance(self.options.accumulation, int) and self.options.accumulation > 1:
            return best_of(x for each in planners for x in Accumulator(each.target, captured).asked_for(stored))
        whole = _whole_batch(planners, captured, stored, use)
        if not may_accumulate or self.options.accumulation == 1 or captured.program.kept:
            return best_of(whole)
        # Ahead of the first call, a plan has to suit plain calls too, unless the user has asked for accumulation.
        is_last_resort = use == "ahead" and self.options.accumulation is None
        return solve_in_pieces([each.target for each in planners], captured, stored, whole, is_last_resort)

    def unpipelined(
        self, captured: Captured, stored: Mapping[str, Layout], measure: Callable[[Solution], Usage] | None = None
    ) -> Iterator[Candidate]:
        if self.pipeline_axis(stored) is None:
            problem, measure = self.problem(captured, stored), measure or functools.partial(self.measure, captured)
            yield fitting(problem, search(problem), self.memory_limit, measure)

    def pipelines(self, captured: Captured, stored: Mapping[str, Layout], use: str) -> Iterator[Candidate]:
        if (axis := self.pipeline_axis(stored)) is None:
            # The first axis crosses hosts. Without microbatches, only a slow link speaks for stages.
            axis = next((axis for axis, size in enumerate(self.mesh) if size > 1), None)
            if axis is None or not self.roles[axis].is_open or stored or self.pins:
                return
            slow = self.hardware.link(self.mesh, (axis,)).bandwidth < self.hardware.flops / _SLOW_FLOPS_PER_BYTE
            most_stages = min(captured.analysis.num_products, _MAX_STAGES)
            if not (use in _STEPPING or (use == "call" and slow)) or self.mesh[axis] > most_stages:
                return
            if use in _STEPPING and captured.program.kept:  # microbatches could not give the model these tensors
                return
        kept = 0 if is_roomy(captured.analysis, self.memory_limit) else activation_bytes(captured, self.target)
        yield from Pipeliner(self.target, captured, axis, use in _STEPPING).candidates(stored, kept)

    def storage(self, captured: Captured, solution: Solution) -> dict[str, Layout]:
        return self._pipeliner(captured, solution).storage(solution) if solution.stages else solution.storage

    def _pipeliner(self, captured: Captured, solution: Solution) -> Pipeliner:
        return Pipeliner(self.target, captured, solution.stages.axis, solution.stages.stepping)

    def graphs(self, captured: Captured, solution: Solution) -> Graphs:
        if solution.stages:
            return self._pipeliner(captured, solution).graphs(solution)
        captured = captured.solved_by(solution)
        return Graphs(self.target, captured, solution, self.target.constraints(captured.exits, {}))

    @_collecting_rarely()
    def lower(self, captured: Captured, solution: Solution, coordinate: Shape) -> Lowered:
        return self.graphs(captured, solution).lower(coordinate, self._code_cache, self.name)

    def measure(self, captured: Captured, solution: Solution) -> Usage:
        return solution.usage or self.graphs(captured, solution).measure()

    def serves(self, captured: Captured, solution: Solution, plan: Plan) -> PerShape[bool]:
        """Whether the plan of a graph with symbolic sizes suits a call. A packed one must suit its fullest batch."""
        assert captured.program.symbols
        planned, packer = captured.program.symbols.planned, captured.packer
        if not solution.packed:
            return self.graphs(captured, solution).serves(plan, planned)
        graphs, num_bins = self.graphs(packer.captured(solution, fullest=True), solution), packer.num_bins(solution)
        suits = graphs.serves(
            dataclasses.replace(plan, measure=graphs.measure), packer.fullest_sizes(planned, num_bins)
        )
        symbols = [Formula(name, None, planned) for name in planned.symbols]
        return PerShape(symbols, lambda sizes: packer.fullest_sizes(sizes, num_bins)[suits])

    def describe(self, dense: Captured, solution: Solution, lower: Callable[[], Lowered]) -> Plan:
        """`lower` is called only if the plan is asked for its graphs or its optimizations."""
        captured = dense.solved_by(solution)
        outcomes = [*dense.outcomes, *([dense.packer.outcome(solution)] if dense.packer else [])]
        parameters, hubs = captured.analysis.parameters, solution.hubs
        is_pipeline = solution.stages and solution.stages.axis is not None
        outcomes += describe_repeats(captured)
        outcomes += describe_accumulation(solution, self.options.accumulation)
        outcomes += describe_algorithms(captured.analysis, solution, self.options.names, self.options.compile)
        outcomes += [self._describe_offload(captured, solution)] if self.options.offload else []
        reads = dict.fromkeys((at["module"], at["source"]) for at in captured.program.breaks)

        def generate() -> Code:
            lowered = lower()
            done = merge_outcomes([*outcomes, *(x for each in lowered.graphs for x in each.outcomes)])
            return Code(lowered.module, tuple(lowered.graphs), done)

        return Plan(
            model=self.name,
            mesh=self.mesh,
            strategy=self.options.strategy,
            hardware=self.profile,
            step_seconds=solution.seconds,
            shapes={name: type_of(node).shape for name, node in parameters.items()},
            stored=self.storage(captured, solution),
            stages=solution.stages if is_pipeline else None,
            accumulation=solution.stages.microbatches if solution.stages and not is_pipeline else 1,
            accumulations=solution.accumulations,
            computed={name: hubs[x.name][-len(self.mesh) :] for name, x in parameters.items() if x.name in hubs},
            regathered=tuple(name for name, node in parameters.items() if node.name in solution.regathered),
            recomputed=tuple((block.label, block.whole) for block in solution.recomputed),
            memory_limit=self.memory_limit,
            unsplit=self._unsplit(captured.analysis, solution),
            breaks=tuple((module, f"It reads a tensor's value in Python (at {source}).") for module, source in reads),
            generate=generate,
            optimizer=self.options.optimizer,
            work=work_of(dense, captured, self.hardware is not self.profile),
            decisions=functools.partial(remember, dense, solution),
            compare=functools.partial(compare, self, dense),
            explainer=functools.partial(explain, self, captured, solution),
            weigh_methods=functools.partial(weigh_methods, self, captured, solution),
            measure=functools.partial(self.measure, captured, solution),
        )

    def _describe_offload(self, captured: Captured, solution: Solution) -> Outcome:
        mesh, storage = self.mesh, self.storage(captured, solution)
        kinds = {name: stored_type(node) for name, node in captured.analysis.parameters.items()}
        sizes = [(local_bytes(x, storage[name], mesh), x.requires_grad) for name, x in kinds.items()]
        held, trained = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
        time_model = TimeModel(self.hardware, mesh)
        copies, update = (
            time_model.host_copy(2 * held + trained),
            time_model.optimizer(self.optimizer, trained, offload=True),
        )
        detail = f"{format_bytes(held)} of weights a rank; copies take {format_seconds(copies)} beside the compute"
        return Outcome("offload to the host", True, f"{detail}, and the update {format_seconds(update)} after it")

    def _unsplit(self, analysis: Analysis, solution: Solution) -> tuple[Unsplit, ...]:
        if math.prod(self.mesh) == (solution.stages.count if solution.stages else 1):
            return ()
        found = []
        for node in analysis.operators:
            sharding, readings = solution.shardings[node.name], analysis.readings[node]
            if any(sharding.splits[-len(self.mesh) :]) or not sharding.results or "lazy" in node.meta:
                continue
            if not readings:
                reason = f"it has no rule ({node.meta['source']}){suggest_rule(analysis.signatures[node])}"
            elif is_derived(node.target):
                reason = (
                    f"it has no rule but '{readings[0].rule}', derived from its code, of which no split suits the plan"
                )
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
