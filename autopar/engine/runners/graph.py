"""Runs a call as one graph: a cached one if all ranks have it, and otherwise a new one."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.capture.program import Program, global_hook, hooked_module
from autopar.capture.python_state.recorder import UncheckableState
from autopar.capture.running import KeepsNewObject
from autopar.engine import transforms
from autopar.engine.audit import Auditor
from autopar.engine.cache import CachedGraph, Hit
from autopar.engine.call_checks import CallChecks
from autopar.engine.compile import Compiler, DrawsWithoutGradients
from autopar.engine.runners import Ran, finish_step
from autopar.engine.state import ModelState, ModuleCall
from autopar.errors import AutoparError, CaptureError, GraphBreak, PlanError
from autopar.ir.graph import outputs_of, type_of
from autopar.ir.sizes import Sizes
from autopar.planner.targets import CallKind
from autopar.runtime.call.backward import with_entries
from autopar.runtime.call.outputs import LazyTensor, Unavailable
from autopar.runtime.call.padding import with_padding
from autopar.runtime.comm.statuses import shared
from autopar.runtime.pipeline.executor import PipelineExecutor
from autopar.runtime.pipeline.run import NO_OUTSIDE_DERIVATIVES
from autopar.runtime.step import Step
from autopar.runtime.timeline import Timeline

_BREAKS = (1 << 32) - 1  # a rank sends this, in place of the numbers of its graphs, if it must run the call in Python


class PassingBreak(GraphBreak):
    """A graph break that lasts only as long as its cause, such as a hook on some rank."""


class FallbackReasons(dict[tuple[nn.Module, bool], GraphBreak]):
    """Why a capture is not tried again: by module, and whether it trains."""

    def __init__(self) -> None:
        self._may_have_filled_caches: set[tuple[nn.Module, bool]] = set()

    def note(self, module: nn.Module, reason: GraphBreak) -> None:
        """Call it once Python has run the module."""
        key = module, module.training
        if isinstance(reason, KeepsNewObject) and key not in self._may_have_filled_caches:
            self._may_have_filled_caches.add(key)
        elif not isinstance(reason, PassingBreak):
            self[key] = reason


class _OtherWithoutGradients(Exception):
    """The model's code takes another path under no_grad."""


class GraphRunner:
    """Its methods raise GraphBreak on every rank if the call has to run in Python."""

    def __init__(self, state: ModelState, compiler: Compiler, checks: CallChecks) -> None:
        self._state = state
        self._world = state.world
        self._reader = state.setup.reader
        self._compiler = compiler
        self._checks = checks
        self.auditor = Auditor(state.world, compiler.capturer)
        self.fallback_reasons = FallbackReasons()

    def run(self, request: ModuleCall) -> Ran:
        if _torch.is_transforming():
            return self._run_transformed(request)
        graph, step, sources = self.begin(request)
        return ran_by(graph, self._execute(graph, step, sources, request))

    def train_step(self, request: ModuleCall, scale: float | Tensor) -> Ran:
        graph, step, sources = self.begin(request)
        program = graph.program
        if not (isinstance(graph.executor, PipelineExecutor) and graph.trains):
            return finish_step(ran_by(graph, self._execute(graph, step, sources, request)), scale)
        with self._world.running_collectives():
            loss = graph.executor.train(step, sources, program.loss, scale)
        self._world.confirm()
        return ran_by(graph, program.finish(after_microbatches(program, loss), sources, request.call, step.sizes))

    def _run_transformed(self, request: ModuleCall) -> Ran:
        """The graph is found for plain tensors, and then runs on those that the transform has wrapped."""
        if self._state.is_pipelined:
            raise shared(AutoparError(NO_OUTSIDE_DERIVATIVES))
        plain = dataclasses.replace(
            request, outputs="full", kind=CallKind.SUBGRAPH, forward_mode=_torch.is_in_forward_mode()
        )
        with transforms.unwrapping(request.module, request.call) as (plain.call, wrap):
            graph, step, sources = self.begin(plain)
        sources = [*map(wrap, sources)]
        with self._world.running_collectives():
            results = graph.executor.run(step, sources, self._reader, None)
        return ran_by(graph, graph.program.finish(results, sources, plain.call, step.sizes))

    def _execute(self, graph: CachedGraph, step: Step, sources: list[Tensor], request: ModuleCall) -> object:
        program, call = graph.program, request.call
        with self._world.running_collectives():
            results = graph.executor.run(step, sources, self._reader, call.rows)
            self._world.queue_input_checksums()
        results = self.with_padding(graph, step, results, lambda: sources, request.module)
        if graph.trains and torch.is_grad_enabled():
            results = with_entries(self._world, results, program.names, program.feeds)
        else:  # no backward pass will do it
            self._world.confirm()
        if graph.trains and not torch.is_grad_enabled() and not self._reader.in_step:  # one rank alone may read these
            results = [x.clone() if isinstance(x, LazyTensor) else x for x in results]
        return program.finish(results, sources, call, step.sizes)

    def with_padding(
        self,
        graph: CachedGraph,
        step: Step,
        results: list[Tensor],
        sources: Callable[[], Sequence[Tensor]],
        module: nn.Module,
    ) -> list[Tensor]:
        """The results, such that a read gets their values also at the padding that the graph has left out."""
        padding, survey = graph.padding, step.arrangement and step.arrangement.survey
        if not (padding and survey and (entries := padding.entries(survey))):
            return results
        seed, sizes, count = step.seed, survey.sizes, len(step.microbatches[0].indices)

        def run(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            if not graph.program.draws:  # it would get other masks from another graph
                self._state.padding_is_read.add(module)
            again = Step(self._world, seed, sizes=sizes, copier=self._state.setup.store.copier)
            return padding.dense().executor.run(again, inputs, self._reader, None)

        given = sources()
        return with_padding(results, entries, given[: len(given) - count], run, self._reader)

    def begin(
        self, request: ModuleCall, adapt: Callable[[CachedGraph, list[Tensor]], None] | None = None
    ) -> tuple[CachedGraph, Step, list[Tensor]]:
        """The call's graph, with the arguments that it runs on. `adapt` may replace some of those."""
        is_read = request.module in self._state.padding_is_read
        if request.outputs in ("auto", "pooled") and (is_read or _torch.checkpoint_region()):
            request.outputs = "padded"
        choose = self._choose_graph if torch.is_grad_enabled() else self._choose_without_gradients
        graph, sizes, seed = choose(request)
        sources = graph.program.sources(request.call.tensors)
        for number in graph.program.need_gradients:
            sources[number].requires_grad_()
        if adapt:
            adapt(graph, sources)
        step = Step(self._world, seed, self._state.accumulates, sizes)
        if graph.pack:
            step.microbatches = graph.pack(sources, sizes, request.balancer)
            step.arrangement, step.sizes, indices = step.microbatches[0]
            sources += indices
        if Timeline.active and step.arrangement:
            Timeline.active.num_tokens += step.arrangement.num_tokens
            Timeline.active.num_computed += sum(each.arrangement.num_computed for each in step.microbatches)
        return graph, step, sources

    def _choose_without_gradients(self, request: ModuleCall) -> tuple[CachedGraph, Sizes | None, int]:
        """A gradient cache or a reentrant checkpoint repeats the call with gradients, and needs the same masks."""
        verdicts, key = self._compiler.runs_as_training, (request.module, request.module.training)
        if not verdicts.get(key):
            try:
                return self._choose_graph(request)
            except DrawsWithoutGradients:
                verdicts[key] = True
        if not self._compiler.capturer.generates:
            try:
                return self._choose_graph(dataclasses.replace(request, as_training=True))
            except (PlanError, _OtherWithoutGradients):  # such a call cannot be repeated with gradients
                verdicts[key] = False
        return self._choose_graph(request)

    def _choose_graph(self, request: ModuleCall) -> tuple[CachedGraph, Sizes | None, int]:
        """The graph that all ranks run for this call, its sizes and its seed."""
        call, module, checks = request.call, request.module, self._checks
        cache = self._compiler.cache
        activity, hook = self._state.activity(module, request.kind), global_hook(module)
        reason = self.fallback_reasons.get((module, module.training))
        known = [] if hook or reason else cache.find(request)
        if not known:  # a graph that holds has read every hook
            hook = hook or hooked_module(module)
        suiting = functools.cache(lambda seed: cache.first_suiting(known, request, seed, self._compiler.capturer.agree))
        is_steady = known and all(
            checks.may_run_ahead(request, graph) and not self.auditor.is_due(graph, request) for graph, _ in known
        )
        if is_steady and (hit := suiting(0)):
            return *hit, checks.run_ahead(activity, call, hit[0])
        found = _BREAKS if hook or reason else sum(graph.serial for graph, _ in known) % _BREAKS
        serials, seed = checks.wait(activity, request, found)
        if reason and not hook:
            raise copy.copy(reason)
        if _BREAKS in serials:
            raise PassingBreak(hook or "Another rank has a hook on it.")
        hit = suiting(0 if is_steady else seed) if len(serials) == 1 else None
        if not hit or (self.auditor.is_due(hit[0], request) and not self._passes_audit(hit, request, seed)):
            checks.require_same_structure(call)
            hit = self._compiler.compile(request, seed)
        if request.as_training and not hit[0].audits.serves_no_grad:
            if self.auditor.difference(*hit, request, seed):
                raise _OtherWithoutGradients
            hit[0].audits.serves_no_grad = True
        if hit[0].program.draws and not request.may_draw:
            raise PassingBreak("It draws random numbers after the model has set the generator's state.")
        checks.note_agreed(hit[0])
        return *hit, seed

    def _passes_audit(self, hit: Hit, request: ModuleCall, seed: int) -> bool:
        """A graph that fails on its first new values is captured again. One that fails later has served calls."""
        module, is_first = request.module, self.auditor.is_first(hit[0], request)
        if request.as_training or not (difference := self.auditor.audit(*hit, request, seed)):
            return True
        self._compiler.cache.drop(module)
        problem = f"{self._state.names.get(module) or 'The model'} now does something else than its graph"
        problem += f" ({difference.function} at {difference.line}), and no guard has seen why."
        if is_first:
            self._compiler.capturer.taken_literally.add(module)
            warnings.warn(f"{problem} It is captured again, for each shape and with every block.", stacklevel=1)
            return False
        self.fallback_reasons[module, module.training] = UncheckableState(problem)
        advice = "Calls since that changed have used the old value. From the next call on, it runs in Python."
        raise shared(CaptureError(f"{problem} It reads state that is kept in C code or in another process. {advice}"))


def ran_by(graph: CachedGraph, result: object) -> Ran:
    return Ran(result, lambda: graph.plan, graph.trains and torch.is_grad_enabled(), len(graph.plan.shapes))


def after_microbatches(program: Program, loss: Tensor) -> list[Tensor]:
    """The results of a pipeline's step, of which only the loss is ever put together."""
    assert program.loss is not None
    nodes = outputs_of(program.graph)
    original = nodes[program.loss]
    return [
        loss
        if node is original or (node.target is torch.ops.aten.detach.default and node.args[0] is original)
        else Unavailable.named(name, type_of(node).shape, type_of(node).dtype, loss.device)
        for node, name in zip(nodes, program.names, strict=False)
    ]
