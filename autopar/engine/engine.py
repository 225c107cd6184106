"""Replaces the `forward` of a wrapped model and its submodules: checks that the ranks agree on a call, and runs it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.capture.call import Call
from autopar.capture.held import HeldTensors
from autopar.capture.program import Program, find_loss, global_hook, hooked_module
from autopar.engine import transforms
from autopar.engine.batches import Joiner
from autopar.engine.call_checks import CallChecks
from autopar.engine.entries import install_entries
from autopar.engine.graph_cache import CachedGraph, GraphCache, ModuleCall
from autopar.engine.local import LocalRunner
from autopar.engine.python_fallback import HookBreak, PythonFallback
from autopar.errors import AutoparError, GraphBreak, OptionError
from autopar.ir.graph import type_of
from autopar.ir.layout import Layout
from autopar.ir.sizes import Sizes
from autopar.planner.planner import Planner
from autopar.plans.plan import Plan
from autopar.runtime import rng
from autopar.runtime.call.backward import with_entries
from autopar.runtime.call.inputs import accept
from autopar.runtime.call.outputs import Reader, Unavailable
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.statuses import shared
from autopar.runtime.comm.world import World
from autopar.runtime.params import parameters
from autopar.runtime.params.replaced import current
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.pipeline.executor import NO_OUTSIDE_DERIVATIVES, PipelineExecutor
from autopar.runtime.step import Step
from autopar.state.hooks import entry_of
from autopar.state.sharding import require_values, shard_parameters
from autopar.util.scopes import temporarily

Forward = Callable[..., Any]
_COMPILE_INSTEAD = "torch.compile compiles nothing of a parallel model. Pass compile=True to autoparallelize instead."
_BREAKS = (1 << 32) - 1  # a rank sends this, in place of the numbers of its graphs, if it must run the call in Python


class _Stepper(nn.Module):
    """A model followed by its loss function."""

    loss_fn: Any = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: Any, kwargs: Any, target: Any) -> Tensor:
        output = self.model(*args, **kwargs)
        loss = find_loss(output if self.loss_fn is None else self.loss_fn(output, target))
        if loss is None and self.loss_fn is None:
            raise OptionError("The model returns no loss. Pass labels, or a loss_fn and a target.")
        if loss is None:
            raise OptionError("loss_fn must return a scalar.")
        return loss


class Engine:
    """One per wrapped model. Runs each call as a cached graph, or on a graph break through `PythonFallback`."""

    def __init__(self, model: nn.Module, world: World, planner: Planner, reader: Reader | None = None) -> None:
        self.model, self.world, self.planner = model, world, planner
        self.graph_cache = GraphCache(model, world, planner)
        self.reader = reader or Reader(world)
        self.describe: Callable[[], Plan] | None = None
        self.accumulates = False
        self.unset: list[str] | None = None  # tensors that came without values, until a call has checked them
        self.fallback: PythonFallback | None = None
        self._expects_steps = False
        self._stepper = _Stepper(model)
        self.products: dict[Any, Any] = {}  # torch functions as modules, for the Python fallback
        self.breaks: dict[tuple[nn.Module, bool], GraphBreak] = {}  # why a module, in this mode, runs in Python
        self._checks = CallChecks(world)
        self._register = parameters.Register(nn.Module())
        self._joiner = Joiner()
        self.local: LocalRunner | None = None  # with batch="local"
        self._names: dict[nn.Module, str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        """The copy of a model, or of a submodule, captures its own graphs. Its parameters keep their layouts."""
        original = next((module for module in self.model.modules() if id(module) in memo), self.model)
        twin = memo[id(self)] = Engine(copy.deepcopy(original, memo), self.world, self.planner, self.reader)
        placed = [parameter for parameter in original.parameters() if id(parameter) in self.graph_cache.placed]
        twin.graph_cache.placed = {id(p): p for p in copy.deepcopy(placed, memo)}
        return twin

    def __reduce__(self) -> Any:
        raise OptionError(
            "A parallel model cannot be pickled. Use autopar.save, or save autopar.full_state_dict(model)."
        )

    def call(self, module: nn.Module, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.graph_cache.tracing:
            return forward(*args, **kwargs)
        is_outermost = not self.fallback and (self.local is None or self.local.is_idle)
        if is_outermost and not self._register.is_current(self.model) and transforms.has_substitutes(self.model):
            with transforms.whole_substitutes(self.model):
                return self._call(module, forward, args, kwargs)
        return self._call(module, forward, args, kwargs)

    def _call(self, module: nn.Module, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.fallback:
            return self.fallback.enter(module, forward, args, kwargs)
        if self.is_local:
            return self.ready_local(module).call(module, forward, args, kwargs)
        if not self.planner.options.compile and _torch.is_under_compile():
            warnings.warn(_COMPILE_INSTEAD, stacklevel=1)
        asked = self.planner.options.outputs
        outputs = "lazy" if self.reader.in_step and asked in ("auto", "unpadded") else asked
        request = self._request(module, forward, args, kwargs, outputs, "call")
        if self._expects_steps and torch.is_grad_enabled():
            # The plan from example_inputs has microbatches, for train_step, but the script calls the model itself.
            self._expects_steps = False
            self.graph_cache.clear()
            self.graph_cache.placed.clear()
        try:
            graph, result = self.run(request)
        except GraphBreak as error:
            reason = copy.copy(error)  # without its traceback, which holds tensors
        else:
            if self.describe is None or (graph.trains and len(graph.plan.shapes) == len(self._register.parameters)):
                self.describe = lambda: graph.plan
            return result
        fallback = PythonFallback(self)
        result = fallback.run(request, reason)
        if self.describe is None or torch.is_grad_enabled():
            self.describe = fallback.describer()
        return result

    @property
    def is_local(self) -> bool:
        return self.planner.options.batch == "local"

    def ready_local(self, module: nn.Module) -> LocalRunner:
        if self.local is None or (self.local.is_idle and _torch.backward_pass() < 0):
            if not self.planner.options.compile and _torch.is_under_compile():
                warnings.warn(_COMPILE_INSTEAD, stacklevel=1)
            self._check_parameters(module, "call")
        assert self.local is not None
        return self.local

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with temporarily(self, "accumulates", True), parameters.keeping_gathered(self.world):
            yield

    def prepare(self, args: Sequence[Any], kwargs: dict[str, Any], forward: Forward) -> dict[str, Layout]:
        """Plan for a call without running it, and say how to store the parameters. Only shapes have to agree."""
        self.world.exchange_status("planning the model")
        request = self._request(self.model, forward, args, kwargs, self.planner.options.outputs, "ahead", wrapped=False)
        self._checks.require_same_structure(request.call)
        if any(self.world.gather_objects(global_hook(self.model) or hooked_module(self.model))):
            return {}
        try:
            plan = self.graph_cache.build(request, self.world.on_first(rng.peek_seed))[0].plan
        except GraphBreak:
            return {}
        self.describe = lambda: plan
        self._expects_steps = (
            bool(plan.stages or plan.accumulation > 1) and "pipeline" not in self.planner.options.names
        )
        return plan.stored

    def adopt(self, placed: bool) -> None:
        """Register the model's current parameters. With `placed`, graphs already rely on their layouts."""
        named = [*self.model.parameters()]
        self._register = parameters.Register(self.model)
        self._names = {module: name for name, module in self.model.named_modules()}
        self.graph_cache.placed = {id(p): p for p in named if placed or id(p) in self.graph_cache.placed}
        install_entries(self.model, self)
        self.local = LocalRunner(self) if self.is_local else None

    def _check_parameters(self, module: nn.Module, use: str) -> None:
        if not self._register.is_current(self.model) and not transforms.has_substitutes(self.model):
            self._shard_new_parameters()
        if self.unset:
            self.world.exchange_status(self.activity(module, use))
            require_values(self.world, self.model, self.unset)
        self.unset = None

    def _shard_new_parameters(self) -> None:
        """An adapter or a new head may have been attached since wrapping."""
        HeldTensors(self.model).replace(current)
        named = dict(self.model.named_parameters())
        if new := {name: p for name, p in named.items() if not isinstance(p, ParallelTensor)}:
            self.world.exchange_status("sharding parameters that are new to the model")
            self._checks.require_same_place(
                repr([(name, p.shape) for name, p in new.items()]), "hold different new parameters"
            )
            layouts = {name: self.planner.first_layout(name, p.shape) for name, p in new.items()}
            with torch.inference_mode(False):
                self.unset = shard_parameters(self.world, self.model, layouts, self.planner.options.offload)
        if [*map(id, self.model.parameters())] != [*self._register.parameters]:
            self.graph_cache.clear()
        self.adopt(placed=False)

    def activity(self, module: nn.Module, use: str) -> str:
        """What a rank is about to do, in words that are the same on all ranks that do the same."""
        name = self._names.get(module) or "the model"
        if use == "piece":
            return "in a part of the model that runs in Python"
        modes = f"in {'train' if module.training else 'eval'} mode{'' if torch.is_grad_enabled() else ' under no_grad'}"
        return f"calling {'train_step' if use in ('step', 'ahead') else name} {modes}"

    def _request(
        self, module: nn.Module, forward: Forward, args: Any, kwargs: Any, outputs: str, use: str, wrapped: bool = True
    ) -> ModuleCall:
        call, world = Call(args, kwargs, self.graph_cache.varying(module)), self.world
        if any(isinstance(x, _torch.FakeTensor) for x in call.tensors):
            raise GraphBreak("It calls another parallel model.")
        if wrapped:
            self._check_parameters(module, use)
        call.tensors = [accept(world, x, name) for x, name in zip(call.tensors, call.names, strict=True)]
        if self.planner.options.batch == "per_rank" and world.size > 1:
            if _torch.is_transforming():
                raise OptionError(transforms.NO_JOINED_ROWS)
            passed = call.tensors[: call.num_passed], call.names[: call.num_passed]
            rows = Rows(world, *passed, self.activity(module, use), self._joiner.known_rows[module])

            def capture(trial: Call) -> Any:
                if any(world.gather_objects(global_hook(module) or hooked_module(module))):
                    raise GraphBreak("A trial would run its hooks.")
                with _torch.outside_checkpoint():
                    return self.graph_cache.capture(ModuleCall(module, forward, trial, outputs, use), 0, None)

            with world.running_collectives():
                call = self._joiner.join(call, rows, (module, *call.names, call.kind[1]), capture)
        return ModuleCall(module, forward, call, outputs, use)

    def exchange_status(self, place: str) -> None:
        """From Python code within the model: raise on all ranks unless all have reached the same `place`."""
        everyone = self.world.exchange_status(self.activity(self.model, "piece"), zlib.crc32(place.encode()))
        if len({theirs[0] for theirs in everyone}) > 1:
            self._checks.require_same_place(place)

    def run(self, request: ModuleCall, place: str = "") -> tuple[CachedGraph, Any]:
        """Run a call as one graph. Raises GraphBreak on every rank if it has to run in Python."""
        if _torch.is_transforming():
            return self._run_transformed(request, place)
        graph, step, sources = self._begin(request, place)
        return graph, self._execute(graph, step, sources, request.call)

    def _run_transformed(self, request: ModuleCall, place: str) -> tuple[CachedGraph, Any]:
        """The graph is found for plain tensors, and then runs on those that the transform has wrapped."""
        if self.graph_cache.is_pipelined:
            raise shared(AutoparError(NO_OUTSIDE_DERIVATIVES))
        plain = dataclasses.replace(request, outputs="full", use="piece", forward_mode=_torch.is_in_forward_mode())
        with transforms.unwrapping(request.module, request.call) as (plain.call, wrap):
            graph, step, sources = self._begin(plain, place)
        sources = [*map(wrap, sources)]
        with self.world.running_collectives():
            results = graph.executor.run(step, sources, self.reader, None)
        return graph, graph.program.finish(results, sources, plain.call, step.sizes)

    def _execute(self, graph: CachedGraph, step: Step, sources: list[Tensor], call: Call) -> Any:
        program = graph.program
        with self.world.running_collectives():
            results = graph.executor.run(step, sources, self.reader, call.rows)
            self.world.enter_gates()
        if graph.trains:
            results = with_entries(self.world, results, program.names, program.feeds)
        else:  # no backward pass will do it
            self.world.confirm()
        return program.finish(results, sources, call, step.sizes)

    def train_step(self, model: nn.Module, args: Any, kwargs: Any, loss_fn: Any, target: Any, scale: Any) -> Tensor:
        """The loss function is captured with the model, so that it is sharded and microbatched with the rest."""
        stepper = self._stepper
        stepper.model, stepper.training, self._expects_steps = model, model.training, False
        vars(stepper)["loss_fn"] = loss_fn
        if self.is_local:
            loss = stepper(args, kwargs, target)
            (loss * scale).backward()
            return loss.detach()
        request = self._request(stepper, stepper.forward, (args, kwargs, target), {}, "full", "step")
        try:
            graph, step, sources = self._begin(request, "")
        except GraphBreak as error:
            loss = (fallback := PythonFallback(self)).run(request, copy.copy(error))
            self.describe = fallback.describer()
        else:
            self.describe, program = lambda: graph.plan, graph.program
            if isinstance(graph.executor, PipelineExecutor) and graph.trains:
                with self.world.running_collectives():
                    loss = graph.executor.train(step, sources, program.loss, scale)
                self.world.confirm()
                return program.finish(_after_microbatches(program, loss), sources, request.call, step.sizes)
            loss = self._execute(graph, step, sources, request.call)
        (loss * scale).backward()
        return loss.detach()

    def _begin(self, request: ModuleCall, place: str) -> tuple[CachedGraph, Step, list[Tensor]]:
        graph, sizes, seed = self._choose_graph(request, place)
        sources, arrangement = graph.program.sources(request.call.tensors), None
        for number in graph.program.need_gradients:
            sources[number].requires_grad_()
        if graph.pack:
            arrangement, sizes, indices = graph.pack(sources, sizes)
            sources += indices
        return graph, Step(self.world, seed, self.accumulates, sizes, arrangement), sources

    def _choose_graph(self, request: ModuleCall, place: str) -> tuple[CachedGraph, Sizes | None, int]:
        """The graph that all ranks run for this call, its sizes and its seed."""
        call, module, checks = request.call, request.module, self._checks
        activity, hook = self.activity(module, request.use), global_hook(module)
        reason = self.breaks.get((module, module.training))
        known = [] if hook or reason else self.graph_cache.find(request)
        if not known:  # a graph that holds has read every hook
            hook = hook or hooked_module(module)
        suiting = functools.cache(lambda seed: self.graph_cache.first_suiting(known, request, seed))
        is_steady = known and all(checks.may_run_ahead(request, graph) for graph, _ in known)
        if is_steady and (hit := suiting(0)):
            return *hit, checks.run_ahead(activity, call, hit[0])
        # Python code that has read an iterator or an RNG of its own may have got other values on each rank.
        is_trusted = request.use == "piece" and not (self.fallback and self.fallback.may_differ)
        found = _BREAKS if hook or reason else sum(graph.serial for graph, _ in known) % _BREAKS
        serials, seed = checks.wait(activity, request, place, found, compares=not is_trusted)
        if reason and not hook:
            raise copy.copy(reason)
        if _BREAKS in serials:
            raise HookBreak(hook or "Another rank has a hook on it.")
        if len(serials) > 1 or not (hit := suiting(0 if is_steady else seed)):
            checks.require_same_structure(call)
            hit = self.graph_cache.build(request, seed)
        checks.note_agreed(hit[0])
        return *hit, seed

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Outputs stay sharded until they are read, weights are all-gathered once, and the ranks sample alike."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(parameters.keeping_gathered(self.world))
            stack.enter_context(temporarily(self.graph_cache, "generates", True))
            if self.is_local:  # one call for all tokens, so a rank that has finished serves the others
                stack.enter_context(self.ready_local(self.model).calling(self.model))
            # Ranks with their own rows sample by themselves, and one that has finished reads no more outputs.
            if not self.reader.in_step and self.planner.options.batch == "global":
                stack.enter_context(rng.in_step(self.world))
                stack.enter_context(temporarily(self.reader, "in_step", True))
            yield


def _after_microbatches(program: Program, loss: Tensor) -> list[Tensor]:
    """The results of a pipeline's step, of which only the loss is ever put together."""
    nodes: Any = program.graph.output_node().args[0]
    original = nodes[program.loss]
    return [
        loss
        if node is original or (node.target is torch.ops.aten.detach.default and node.args[0] is original)
        else Unavailable.named(name, type_of(node).shape, type_of(node).dtype, loss.device)
        for node, name in zip(nodes, program.names, strict=False)
    ]


def engine_of(model: Any) -> Engine | None:
    """The engine of a wrapped model, of a submodule of one, or of one that `model` holds."""
    return (entry := entry_of(model)) and entry.engine
