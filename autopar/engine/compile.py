"""From a call that no graph serves to one that does. `Compiler._compile` has the steps in order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from autopar import _torch
from autopar.capture.arguments.call import Varying
from autopar.capture.arguments.unread import WasRead
from autopar.capture.python_state.held import own_parameters
from autopar.capture.python_state.recorder import UncheckableState
from autopar.engine.audit import FIRST_INTERVAL, affordable
from autopar.engine.batches import require_batch
from autopar.engine.cache import Audits, CachedGraph, GraphCache, Hit, LeftOutPadding
from autopar.engine.capturing import Capturer
from autopar.engine.misses import MAX_GRAPHS, SizeHistory
from autopar.engine.state import ModelState, ModuleCall
from autopar.errors import GraphBreak
from autopar.ir.graph import fingerprint, name_of, outputs_of, role_of, type_of
from autopar.ir.layout import Layout
from autopar.planner import solutions
from autopar.planner.describe import describe
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, as_torch_is_set, on_mesh
from autopar.rules.registry import is_derived
from autopar.runtime.call.executor import Executor
from autopar.runtime.call.inputs import input_checksums
from autopar.runtime.comm.statuses import shared
from autopar.runtime.nodes.marks import run_graph
from autopar.runtime.params import parameters
from autopar.runtime.params.tensor import layout_of
from autopar.runtime.pipeline.executor import PipelineExecutor
from autopar.runtime.timeline import Doing, during
from autopar.search.captured import Captured
from autopar.search.solve import Solution

_OTHER_GRAPH = (
    "The model computes something else on rank {rank} than on the first rank. Check that all ranks pass the same "
    "arguments, are in the same train and grad mode, allow TF32 alike, and seed `random` and numpy alike."
)


class DrawsWithoutGradients(Exception):
    """The call is better served by the graph for calls with gradients, whose random numbers it should have."""


class Compiler:
    """Builds the graphs of one model, on all ranks together."""

    compares_constants = True

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._setup = state.setup
        self._world = state.world
        self.cache = GraphCache(state.world.device)
        self.capturer = Capturer(state)
        self._solutions: dict[Hashable, Solution] = {}
        self._serials = itertools.count(1)
        # By module and whether it trains: whether calls under no_grad run as training, once one has drawn.
        self.runs_as_training: dict[tuple[nn.Module, bool], bool] = {}

    def forget_graphs(self) -> None:
        self.cache.clear()
        self._solutions.clear()

    def compile(self, request: ModuleCall, seed: int) -> Hit:
        """Raises GraphBreak on every rank if the module is better run in Python."""
        self._setup.target = as_torch_is_set(self._setup.target)
        mode = _with_gradients() if request.as_training else contextlib.nullcontext()
        with _torch.outside_checkpoint(), mode, during(Doing.PLANNING):
            self.capturer.find_what_varies(request, seed, [graph.program for graph in self.cache.alike(request)])
            with contextlib.suppress(WasRead):
                return self._compile(request, seed)
            # On another path through the model, it does read an argument that it had left unread.
            self.capturer.set_varying(request, Varying())
            return self._compile(request, seed)

    def _compile(self, request: ModuleCall, seed: int) -> Hit:
        cache_key, history = self.cache.key(request), self._note_miss(request)
        self._place_for_training(request, seed)
        start = time.monotonic()
        captured = self._capture(request, seed, history)
        audits = Audits(
            count := self._world.control.count, count + FIRST_INTERVAL, affordable(time.monotonic() - start)
        )
        if captured.program.draws and self._should_run_as_training(request):
            raise DrawsWithoutGradients
        graph_key = self._agree(captured, request.kind)
        solution = self._search(captured, request.kind, graph_key)
        if not self._place(captured, solution):
            del self._solutions[graph_key]
            solution = self._search(captured, request.kind, graph_key)
        graph = self._lower(request.numbers, captured, solution, audits)
        if not all(self._world.gather_objects(graph.program.state.hold())):
            raise shared(UncheckableState("It reads Python values that change by themselves."))
        self.cache.add(request.module, cache_key, graph)
        return graph, captured.program.symbols.planned if captured.program.symbols else None

    def _should_run_as_training(self, request: ModuleCall) -> bool:
        is_open = (request.module, request.module.training) not in self.runs_as_training
        may_train = request.kind is not CallKind.EXAMPLE and not self.capturer.generates
        return is_open and may_train and not torch.is_grad_enabled()

    def _note_miss(self, request: ModuleCall) -> SizeHistory:
        history, misses = self.cache.history(request), self.cache.misses[request.module]
        self._fall_back_if(request.module, misses.add(request.numbers in history.numbers, self._state.is_pipelined))
        guards = (guard for graph in self.cache.alike(request) for guard in graph.program.guards)
        if history.measures is None and any(guard.can_be_symbol for guard in guards):
            history.measures = True
        history.add(request.numbers)
        return history

    def _fall_back_if(self, module: nn.Module, reason: str) -> None:
        """The first rank's `reason`, if it has one, sends the module to Python on all of them."""
        if reason := self._world.gather_objects(reason)[0]:
            self.cache.misses[module].in_a_row.clear()
            raise shared(GraphBreak(reason))

    def _place_for_training(self, request: ModuleCall, seed: int) -> None:
        """Parameters are placed once, so place them for training even if the first call only evaluates."""
        if torch.is_grad_enabled() or any(id(p) in self._state.placed for p in request.module.parameters()):
            return
        training = dataclasses.replace(request, outputs=self._setup.options.outputs)
        with _with_gradients():
            captured = self.capturer.on_all_ranks(training, seed)
            _require_joinable_rows(request, captured)
            key = self._agree(captured, request.kind)
            self._place(captured, self._search(captured, request.kind, key))

    def _capture(self, request: ModuleCall, seed: int, history: SizeHistory) -> Captured:
        captured = self.capturer.with_symbols(request, seed, history) or self.capturer.on_all_ranks(request, seed)
        _require_joinable_rows(request, captured)
        reason = "" if self._state.is_pipelined else history.fallback_reason(captured.program.symbols)
        self._fall_back_if(request.module, reason)
        return captured

    def _agree(self, captured: Captured, kind: CallKind) -> Hashable:
        """Raises unless all ranks have captured the same graph. Returns all that its solution depends on."""
        graph, packer = captured.program.graph, captured.packer
        sources = tuple((role_of(node), name_of(node)) for node in graph.find_nodes(op="placeholder"))
        names = tuple(node.name for node in captured.analysis.operators)  # they may differ between equal graphs
        packing = packer.variant if packer else None
        flops = self._setup.target.hardware.flops
        readings = captured.analysis.readings  # a derived rule follows the Python values that its function reads
        derived = [node for node in captured.analysis.operators if is_derived(node.target)]
        rules = tuple(tuple(str(each.rule) for each in readings[node]) for node in derived)
        key = fingerprint(graph), tuple(captured.exits), sources, names, rules, kind, packing, flops
        checksums = input_checksums(captured.program.constants) if self.compares_constants else []
        self._world.require_same((key, checksums), lambda first, other, rank: _OTHER_GRAPH.format(rank=rank))
        return key

    def _search(self, captured: Captured, kind: CallKind, key: Hashable) -> Solution:
        """The first rank searches, and the others take its answer."""
        if key not in self._solutions:
            target, saved, stored = self._setup.target, self._setup.options.plan, self._stored()
            self._solutions[key] = self._world.on_first(lambda: solve(target, captured, stored, kind, saved))
            if len(self._solutions) > MAX_GRAPHS:
                del self._solutions[next(iter(self._solutions))]
        return self._solutions[key]

    def _stored(self) -> dict[str, Layout]:
        """The layouts that a new graph has to keep."""
        named = own_parameters(self._state.model)
        return {name: layout_of(p) for name, p in named.items() if id(p) in self._state.placed}

    def _place(self, captured: Captured, solution: Solution) -> bool:
        """Move the parameters to the solution's mesh and layouts. False if other ranks have put them elsewhere."""
        named = own_parameters(self._state.model)
        if solution.mesh != self._world.mesh:
            with torch.inference_mode(False), self._world.running_collectives():
                parameters.move_to_mesh(self._world, solution.mesh, named.values())
        self._setup.target = on_mesh(self._setup.target, solution.mesh)
        storage = solutions.storage(self._setup.target, captured, solution)
        with torch.inference_mode(False), self._world.running_collectives():
            parameters.settle(named, storage)
        self._state.placed |= {id(named[name]): named[name] for name in storage}
        return True

    def _lower(
        self, numbers: tuple[int | float, ...], captured: Captured, solution: Solution, audits: Audits
    ) -> CachedGraph:
        world, target, program = self._world, self._setup.target, captured.program
        store, code_cache = self._setup.store, self._setup.code_cache
        lowered = world.together(lambda: solutions.lower(target, captured, solution, world.coordinate, code_cache))
        plan = describe(target, captured, solution, lambda: lowered)
        roles = [role_of(node) for node in captured.solved_by(solution).analysis.placeholders]
        executor: Executor
        if lowered.pipeline:
            executor = PipelineExecutor(store, lowered.pipeline, roles, lowered.results, program.written)
        else:
            run = functools.partial(run_graph, lowered.module)
            readers = {at: [x] for at, x in enumerate(lowered.module.graph.find_nodes(op="placeholder")[1:])}
            executor = Executor(store, run, roles, lowered.results, program.written, readers)
        results = outputs_of(program.graph)[: program.num_results]
        graph = CachedGraph(
            serial=next(self._serials),
            numbers=numbers,
            program=program,
            executor=executor,
            plan=plan,
            trains=any(type_of(value).requires_grad for value in results),
            audits=audits,
            serves=solutions.serves(target, captured, solution, plan) if program.symbols else None,
        )
        packer = captured.packer
        if packer and solution.packed:
            dense = functools.partial(self._dense_graph, captured, audits)
            pack = functools.partial(packer.begin, shares=packer.shares(solution), ranks=world)
            return dataclasses.replace(
                graph, pack=pack, padding=LeftOutPadding(packer.left_out, functools.cache(dense))
            )
        if packer and not (packer.pays or self._setup.options.plan):
            return dataclasses.replace(graph, should_pack=packer.has_come_to_pay)
        return graph

    def _dense_graph(self, captured: Captured, audits: Audits) -> CachedGraph:
        """One that computes every token, and gives all of its outputs at once."""
        exits = [exit._replace(lazy=False) for exit in captured.exits]
        dense = dataclasses.replace(captured, exits=exits, packer=None)
        with _torch.outside_checkpoint(), _torch.no_dispatch_modes():
            solution = self._search(dense, CallKind.SUBGRAPH, self._agree(dense, CallKind.SUBGRAPH))
            return self._lower((), dense, solution, audits)


@contextlib.contextmanager
def _with_gradients() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _require_joinable_rows(request: ModuleCall, captured: Captured) -> None:
    if rows := request.call.rows or request.rows:
        require_batch(captured, rows, is_part=request.call.rows is None)
