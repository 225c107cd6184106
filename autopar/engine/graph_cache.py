"""A model's graphs: finds the one that serves a call, or captures, plans and rewrites a new one."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autopar import _torch
from autopar.capture.call import Call, Varying
from autopar.capture.guards import Values
from autopar.capture.held import own_parameters
from autopar.capture.program import Program
from autopar.capture.recorder import UncheckableState
from autopar.capture.symbols import Symbols, varying
from autopar.capture.unread import WasRead
from autopar.engine.batches import require_batch
from autopar.engine.misses import MAX_GRAPHS, Family, Misses
from autopar.engine.variation import Variation
from autopar.errors import AutoparError, GraphBreak
from autopar.ir.graph import fingerprint, type_of
from autopar.ir.layout import owner_of
from autopar.ir.sizes import Sizes
from autopar.planner.planner import Planner
from autopar.plans.plan import Plan
from autopar.runtime.call.executor import Executor
from autopar.runtime.call.inputs import input_checksums
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.replicas import first_ranks
from autopar.runtime.comm.statuses import shared
from autopar.runtime.comm.world import World
from autopar.runtime.params import parameters
from autopar.runtime.params.tensor import ParallelTensor, layout_of
from autopar.runtime.pipeline.executor import PipelineExecutor
from autopar.search.captured import Captured
from autopar.search.solve import Solution
from autopar.search.strategies import STAGES
from autopar.util.frames import innermost_line
from autopar.util.scopes import temporarily


@dataclass(frozen=True, eq=False)
class CachedGraph:
    """The graph for one kind of call."""

    serial: int
    numbers: tuple[int, ...]
    program: Program
    executor: Executor
    plan: Plan
    trains: bool
    serves: Any  # for a graph with symbolic sizes, a PerShape: whether its plan suits a call
    pack: Callable[..., Any] | None = None  # for a packed graph: `Packer.begin`, for this plan
    should_pack: Callable[..., bool] | None = None  # for one that is dense because of its example's counts

    def suits(self, call: Call, values: Values, sizes: Sizes | None) -> tuple[bool, Sizes | None]:
        """Whether it serves a call with these tensors' values, and the sizes with those that depend on them."""
        program = self.program
        if not (program.guards or self.should_pack):
            return True, sizes
        sources = program.sources(call.tensors)
        if program.guards:
            if (numbers := program.check_guards(sources, values, call.numbers)) is None:
                return False, None
            sizes = program.symbols.sizes_for(numbers) if program.symbols else None
        is_planned_for = sizes is None or sizes[self.serves]
        return is_planned_for and not (self.should_pack and self.should_pack(sources, sizes)), sizes


@dataclass(eq=False)
class ModuleCall:
    """One call of one module."""

    module: nn.Module
    forward: Callable[..., Any]
    call: Call
    outputs: str
    use: str  # a plain "call", a training "step", an example "ahead" of either, or a "piece" of the Python fallback
    rows: Rows | None = None  # for a piece, those of the call that it is a piece of
    forward_mode: bool = False  # it runs under forward-mode AD

    @property
    def numbers(self) -> tuple[Any, ...]:
        return self.call.numbers


class GraphCache:
    """The graphs of a model and of its parts. All ranks build them together."""

    def __init__(self, root: nn.Module, world: World, planner: Planner) -> None:
        self._root, self._world, self._planner = root, world, planner
        self._agree = functools.partial(first_ranks, world, "a value that the model's code reads")
        self.num_captures = 0
        self.tracing = False
        self.generates = False  # inside `generate`, whose lengths are sure to change
        self.expects_new_shapes = False  # a trainer pads its batches, so even the first is captured with symbols
        self.placed: dict[int, nn.Parameter] = {}  # by id: the parameters whose layouts some graph relies on
        self._graphs: dict[nn.Module, collections.OrderedDict[Any, list[CachedGraph]]] = {}
        self._families: collections.OrderedDict[Any, Family] = collections.OrderedDict()
        self._misses: dict[nn.Module, Misses] = collections.defaultdict(Misses)
        self._variations: dict[tuple[nn.Module, bool], Variation] = collections.defaultdict(Variation)
        self._solutions: dict[Any, Solution] = {}
        self._serials = itertools.count(1)

    def passing_through(self) -> contextlib.AbstractContextManager[None]:
        """The model's parts run their own `forward`."""
        return temporarily(self, "tracing", True)

    @property
    def is_pipelined(self) -> bool:
        layouts = (layout_of(p) for p in self._root.parameters() if isinstance(p, ParallelTensor))
        return STAGES in self._planner.roles or any(map(owner_of, layouts))

    def clear(self) -> None:
        self._graphs.clear()
        self._solutions.clear()

    def _kind(self, request: ModuleCall) -> Any:
        device = self._world.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        modes = torch.is_grad_enabled(), autocast, torch.get_default_dtype(), request.forward_mode
        joined = request.call.rows and request.call.rows.joined
        return request.call.kind, modes, request.outputs, request.use, request.module.training, joined

    def find(self, request: ModuleCall) -> list[tuple[CachedGraph, Sizes | None]]:
        """The graphs for these types, sizes and Python values, the latest first. Guards on tensors are still open."""
        graphs, key = self._graphs.get(request.module), self._kind(request)
        if graphs is None or (known := graphs.get(key)) is None:
            return []
        graphs.move_to_end(key)
        found: list[tuple[CachedGraph, Sizes | None]] = []
        numbers = request.numbers
        for graph in known:
            if (symbols := graph.program.symbols) is None:
                sizes, fits = None, graph.numbers == numbers
            else:
                sizes = symbols.sizes_for(numbers)
                fits = sizes is not None and (symbols.num_measured > 0 or sizes[graph.serves])
            if fits and graph.program.state.hold():
                found.append((graph, sizes))
                if not graph.program.guards:
                    break
        if found and found[0][0] is not known[0]:
            known.sort(key=lambda graph: graph is not found[0][0])
        return found

    def first_suiting(
        self, known: Sequence[tuple[CachedGraph, Sizes | None]], request: ModuleCall, seed: int
    ) -> tuple[CachedGraph, Sizes | None] | None:
        """Of the graphs that `find` has given, the one whose guards hold, and its sizes."""
        for graph, sizes in known:
            values = Values(seed, agree=self._agree if graph.program.guards_need_ranks else None)
            suits, sizes = graph.suits(request.call, values, sizes)
            if suits:
                self.note_hit(request.module)
                return graph, sizes
        return None

    def note_hit(self, module: nn.Module) -> None:
        self._misses[module].in_a_row.clear()

    def varying(self, module: nn.Module) -> Varying:
        return self._variations[module, module.training].varying

    def _learn(self, request: ModuleCall, seed: int) -> None:
        """See whether what has changed since earlier calls can be left out of the graph, or become an input of it."""
        variation, world = self._variations[request.module, request.module.training], self._world
        known = self._graphs.get(request.module, {}).get(self._kind(request), ())
        suspects = None if self.generates else variation.suspects(request.call, (graph.program for graph in known))

        def capture(call: Call, symbols: Symbols | None) -> Program:
            with self.passing_through():
                return self._capture(dataclasses.replace(request, call=call), seed, symbols, request.outputs).program

        # A value may have changed on some ranks only. Variables are told apart by their order.
        everyone: list[Any] = world.gather_objects(
            suspects and (suspects.arguments, [repr(key) for _, key in suspects.variables])
        )
        if any(everyone):
            uses = {path: use for each in everyone if each for path, use in each[0].items()}
            is_agreed = all(each and each[1] == everyone[0][1] for each in everyone)
            suspects = Varying(uses, suspects.variables if suspects and is_agreed else ())
            found = variation.try_out(request.call, suspects, capture)
            outcomes = world.gather_objects((found.arguments, len(found.variables)))
            if all(each == outcomes[0] for each in outcomes):
                variation.varying, request.call = found, request.call.under(found)

    def build(self, request: ModuleCall, seed: int) -> tuple[CachedGraph, Sizes | None]:
        """Raises GraphBreak on every rank if the module is better run in Python."""
        with _torch.outside_checkpoint():
            self._learn(request, seed)
            with contextlib.suppress(WasRead):
                return self._build(request, seed)
            # On another path through the model, it does read an argument that it had left unread.
            variation = self._variations[request.module, request.module.training]
            variation.varying = Varying()
            request.call = request.call.under(variation.varying)
            return self._build(request, seed)

    def _build(self, request: ModuleCall, seed: int) -> tuple[CachedGraph, Sizes | None]:
        module, kind = request.module, self._kind(request)
        family = self._families[module, kind] = self._families.pop((module, kind), Family())
        if len(self._families) > 8 * MAX_GRAPHS + 4 * len(self._graphs):
            self._families.popitem(last=False)
        self._end_captures(module, self._misses[module].add(request.numbers in family.history, self.is_pipelined))
        known = self._graphs.get(module, {}).get(kind, ())
        if family.measures is None and any(guard.can_be_symbol for x in known for guard in x.program.guards):
            family.measures = True
        family.add(request.numbers)

        if not torch.is_grad_enabled() and not any(id(p) in self.placed for p in module.parameters()):
            # Parameters are placed once, so place them for training even if the first call only evaluates.
            with torch.inference_mode(False), torch.enable_grad():
                self._solve(
                    self._checked(request, self.capture(request, seed, None, self._planner.options.outputs)),
                    request.use,
                )
        captured = self._checked(
            request, self._capture_with_symbols(request, seed, family) or self.capture(request, seed, None)
        )
        self._end_captures(module, "" if self.is_pipelined else family.why_hopeless(captured.program.symbols))
        graph = self._finish(request, captured, self._solve(captured, request.use))
        if not all(self._world.gather_objects(graph.program.state.hold())):
            raise shared(UncheckableState("It reads Python values that change by themselves."))
        if not graph.program.python_rng:
            self._remember(module, kind, graph)
        return graph, captured.program.symbols.planned if captured.program.symbols else None

    def _end_captures(self, module: nn.Module, reason: str) -> None:
        """The first rank's `reason`, if it has one, sends the module to Python on all of them."""
        if reason := self._world.gather_objects(reason)[0]:
            self.note_hit(module)
            raise shared(GraphBreak(reason))

    def _capture_with_symbols(self, request: ModuleCall, seed: int, family: Family) -> Captured | None:
        """None if nothing is known to vary, or if the model's code cannot take symbols."""
        call, world = request.call, self._world
        changes = len(set(family.history)) > 1 or self.generates or self.expects_new_shapes or family.measures
        changes = changes or bool(call.variables) or float in map(type, call.scalars)
        groups = varying(family.history, call.likely_to_vary(self.generates)) if changes else {}
        while all(world.gather_objects(bool(groups or family.measures) and family.takes_symbols)):
            groups, measures = world.gather_objects((groups, bool(family.measures)))[0]
            try:
                return self.capture(request, seed, Symbols(call.numbers, groups, measures))
            except WasRead:
                raise
            except GraphBreak:
                family.takes_symbols, family.measures = measures, False
        return None

    def _checked(self, request: ModuleCall, captured: Captured) -> Captured:
        if rows := request.call.rows or request.rows:
            require_batch(captured, rows, is_part=request.call.rows is None)
        return captured

    def capture(self, request: ModuleCall, seed: int, symbols: Symbols | None, outputs: str | None = None) -> Captured:
        """What fails on fake tensors on every rank may still work on real ones. If not, those give the true error."""

        def attempt() -> Captured | Exception:
            try:
                with self.passing_through():
                    return self._capture(request, seed, symbols, outputs or request.outputs)
            except Exception as error:
                if isinstance(error, AutoparError) and not isinstance(error, GraphBreak):
                    raise
                return error

        result = self._world.together(attempt)
        failure = result if isinstance(result, Exception) else None
        kind = type(failure) if isinstance(failure, GraphBreak) else None
        reasons = self._world.gather_objects((kind, _reason(failure)) if failure else None)
        if all(reasons) or any(reason and reason[0] for reason in reasons):
            kind, reason = next(filter(None, reasons))
            raise shared((kind or GraphBreak)(reason)) from failure

        def unless_failed() -> Captured:
            if isinstance(result, Exception):
                raise result
            return result

        return self._world.together(unless_failed) if any(reasons) else unless_failed()

    def _capture(self, request: ModuleCall, seed: int, symbols: Symbols | None, outputs: str) -> Captured:
        self.num_captures += 1
        setting: dict[str, Any] = {
            "root": self._root,
            "seed": seed,
            "symbols": symbols,
            "forward_mode": request.forward_mode,
        }
        setting |= {"agree": self._agree, "is_piece": request.use == "piece"}
        return self._planner.capture(request.module, request.forward, request.call, outputs, **setting)

    def _solve(self, captured: Captured, use: str) -> Solution:
        """The first rank searches, and the others take its answer."""
        named = own_parameters(self._root)
        stored = {name: layout_of(p) for name, p in named.items() if id(p) in self.placed}
        sources = [
            (node.meta["role"], node.meta["name"]) for node in captured.program.graph.find_nodes(op="placeholder")
        ]
        # A solution goes by the nodes' names, which may differ between equal graphs.
        names = tuple(node.name for node in captured.analysis.operators)
        packing = captured.packer and (captured.packer.pays, captured.packer.is_required)
        key = fingerprint(captured.program.graph), tuple(captured.exits), (*sources, *names), use, packing
        key += (self._planner.hardware.flops,)  # type: ignore[assignment]
        self._world.require_same(
            (key, input_checksums(captured.program.constants)),
            lambda first, other, rank: (
                f"The model computes something else on rank {rank} than on the first rank. Check that all ranks pass "
                "the same arguments, are in the same train and grad mode, allow TF32 alike, and seed `random` and "
                "numpy alike."
            ),
        )
        if key not in self._solutions:
            self._solutions[key] = self._world.on_first(lambda: self._planner.solve(captured, stored, use))
            if len(self._solutions) > MAX_GRAPHS:
                del self._solutions[next(iter(self._solutions))]
        solution = self._solutions[key]
        if solution.mesh != self._world.mesh:
            with torch.inference_mode(False), self._world.running_collectives():
                parameters.move_to_mesh(self._world, solution.mesh, named.values())
        self._planner.settle_on(solution.mesh)
        storage = self._planner.storage(captured, solution)
        with torch.inference_mode(False), self._world.running_collectives():
            parameters.settle(named, storage)
        self.placed |= {id(named[name]): named[name] for name in storage}
        return solution

    def _finish(self, request: ModuleCall, captured: Captured, solution: Solution) -> CachedGraph:
        planner, world, program = self._planner, self._world, captured.program
        lowered = world.together(lambda: planner.lower(captured, solution, world.coordinate))
        plan = planner.describe(captured, solution, lambda: lowered)
        roles = [node.meta["role"] for node in captured.solved_by(solution).analysis.placeholders]
        kind: Any = PipelineExecutor if lowered.pipeline else Executor
        executor = kind(world, lowered.pipeline or lowered.module.forward, roles, lowered.results, program.written)
        outputs: Any = program.graph.output_node().args[0]
        trains = any(type_of(value).requires_grad for value in outputs[: program.num_results])
        serves, packer = planner.serves(captured, solution, plan) if program.symbols else None, captured.packer
        pack = functools.partial(packer.begin, num_bins=packer.num_bins(solution)) if solution.packed else None
        watches = packer and not (packer.pays or solution.packed or solution.stages or planner.saved)
        packing = pack, packer.has_come_to_pay if watches else None
        return CachedGraph(next(self._serials), request.numbers, program, executor, plan, trains, serves, *packing)

    def _remember(self, module: nn.Module, key: Any, graph: CachedGraph) -> None:
        graphs = self._graphs.setdefault(module, collections.OrderedDict())
        graphs.setdefault(key, []).insert(0, graph)
        graphs.move_to_end(key)
        if sum(map(len, graphs.values())) > MAX_GRAPHS:
            oldest = next(iter(graphs))
            del graphs[oldest][-1]
            self._misses[module].num_dropped += 1
            if not graphs[oldest]:
                del graphs[oldest]


def _reason(error: Exception) -> str:
    if isinstance(error, GraphBreak):
        return str(error)
    where = innermost_line(error)
    return f"It cannot run without data: {type(error).__name__}: {str(error).partition(chr(10))[0][:100]}{where}."
