"""Runs a rank's own call: as a graph, or else as the model's own code on whole weights."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener, unflatten
from autopar.engine.local.graphs import OwnGraphs, Scale
from autopar.engine.local.group import GroupGraphs
from autopar.engine.runners.graph import FallbackReasons
from autopar.engine.state import Forward, ModelState
from autopar.errors import GraphBreak
from autopar.planner.local import LocalChoice, LocalPlanner
from autopar.planner.targets import CallKind, on_mesh
from autopar.plans.plan import Plan
from autopar.runtime import rng
from autopar.runtime.call.inputs import accept, whole_input
from autopar.runtime.local.axes import Axes
from autopar.runtime.local.balancer import Balancer, balancing_size
from autopar.runtime.local.buffers import BufferSharing
from autopar.runtime.local.units import has_forward
from autopar.runtime.local.unsharder import Unsharder
from autopar.runtime.local.weights import ModuleWeights
from autopar.runtime.params import parameters
from autopar.runtime.params.tensor import layout_of
from autopar.runtime.timeline import Doing, Timeline, during
from autopar.util.scopes import temporarily


class LocalRunner:
    """For one set of parameters."""

    def __init__(self, state: ModelState, choice: LocalChoice | None = None) -> None:
        """Given a `choice`, the parameters are stored as they should be, and all calls run in Python."""
        self._state = state
        self._world = state.world
        self._model = state.model
        self._options = state.setup.options
        self._planner = LocalPlanner(state.setup.target, state.setup.options, state.model)
        self._parameters = dict(state.model.named_parameters())
        self._buffers = BufferSharing(state.world, state.model)
        self.may_capture = choice is None
        self._has_chosen = choice is not None
        self._awaits_prompts = False  # inside `generate`, until its first call
        self._compiled: dict[object, Callable[..., object]] = {}
        self._in_python: set[nn.Module] = set()  # those whose own code is running
        self._graph_plans: list[Callable[[], Plan]] = []  # of the call that is running
        self._breaks: dict[nn.Module, GraphBreak] = {}  # likewise
        if choice is None:
            self._store_as(choice := self._planner.fitting(lambda each: self._planner.needed_bytes(each, None)))
        self._take(choice)

    def _store_as(self, choice: LocalChoice) -> None:
        """Call it on every rank."""
        with torch.inference_mode(False), self._world.running_collectives():
            if choice.mesh != self._world.mesh:
                parameters.move_to_mesh(self._world, choice.mesh, self._parameters.values())
            parameters.settle(self._parameters, self._planner.storage(choice))
        if choice.mesh != (setup := self._state.setup).target.mesh:
            setup.target = on_mesh(setup.target, choice.mesh)

    def _take(self, choice: LocalChoice) -> None:
        state, units, regathers = self._state, self._planner.units, self._planner.regathers(choice)
        self._choice = choice
        axes = Axes(self._world, choice.model_axes)
        self._unsharder = Unsharder(state.setup.store, units.all, axes, regathers, self._buffers)
        state.setup.store.replicas_may_differ = not self._unsharder.is_sharded
        self._weights = ModuleWeights(self._unsharder)
        parts = state, self._planner, choice, self._unsharder, self._weights
        self.graphs = (GroupGraphs if choice.model_axes else OwnGraphs)(*parts)
        balances = balancing_size(self._world.size) > 1 and not (choice.model_axes or self._options.offloads_weights)
        self._balancer = Balancer(self._world, self._unsharder) if balances else None
        self._fallback_reasons = FallbackReasons()
        by_block = self._unsharder.is_sharded or (self._options.offloads_weights and regathers)
        self._needs = units.find_needs(self._model, by_block)
        self._acts_on_blocks = by_block or choice.recomputes or self._options.compile
        # Within Python code, one rank gains nothing from a graph of a single block.
        holders = {x for x in self._needs if any(inner in units.blocks for inner in x.modules() if inner is not x)}
        self._captured = {self._model, *holders, *(units.blocks if choice.model_axes else ())}
        self._within: dict[nn.Module, list[dict[str, object]]] = {}

    @property
    def is_idle(self) -> bool:
        return self._unsharder.is_idle

    def call(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self.is_idle and _torch.backward_pass() < 0:
            return self.call_method(module, forward, args, kwargs, self._graph_or_python)
        if self.is_idle and self._unsharder.is_sharded:  # a checkpoint runs it again
            self._unsharder.begin_backward()
        if self._awaits_prompts:
            self._awaits_prompts = False
            with temporarily(self, "may_capture", _begin_alike(Flattener.tensors_of((args, kwargs)))):
                return self._graph_or_python(module, forward, args, kwargs)
        result = self._graph_or_python(module, forward, args, kwargs)
        if self._may_be_graph(module):  # on some ranks and not on others, which then need more rounds
            self._unsharder.pause(len(self._in_python))
        return result

    def call_method(
        self,
        module: nn.Module,
        method: Forward,
        args: Sequence[object],
        kwargs: dict[str, object],
        run: Callable[..., object] | None = None,
        kind: CallKind = CallKind.CALL,
    ) -> object:
        """An outermost call. By default it runs in Python, and may call any parts of the model."""
        args, kwargs = self._on_device((args, kwargs))
        if torch.is_grad_enabled() and not (self._has_chosen or _torch.is_transforming()):
            self._choose(module, method, Call(args, kwargs), kind)
        with self.calling(module, kind), self._balancing(kind):
            result = (run or self._run)(module, method, args, kwargs)
        if torch.is_grad_enabled():
            self._unsharder.expect_backward(Flattener.tensors_of(result))
        if self.may_capture and (self._state.describe is None or torch.is_grad_enabled()):
            self._note_plan()
        self._graph_plans, self._breaks = [], {}
        return result

    @contextlib.contextmanager
    def _balancing(self, kind: CallKind) -> Iterator[None]:
        """Under `no_sync`, only a trainer's ranks are known to make the same calls."""
        state, balancer = self._state, self._balancer
        if not (balancer and torch.is_grad_enabled() and (state.awaits_common_call or kind is CallKind.TRAIN_STEP)):
            yield
            return
        is_due, state.awaits_common_call = state.awaits_common_call or not self._unsharder.no_sync, False
        with temporarily(self.graphs, "balancer", balancer), temporarily(balancer, "is_due", is_due):
            yield

    def train_step(self, with_loss: nn.Module, args: Sequence[object], scale: float | Tensor) -> Tensor:
        def run(module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
            if isinstance(self.graphs, GroupGraphs):
                self.graphs.model_with_loss = with_loss
            self._needs[with_loss] = self._needs[self._model]  # only now, since the first call may change the choice
            self._captured.add(with_loss)
            return self._graph_or_python(module, forward, args, kwargs, scale)

        loss = self.call_method(with_loss, with_loss.forward, args, {}, run, CallKind.TRAIN_STEP)
        assert isinstance(loss, Tensor)
        if Timeline.active:
            Timeline.active.on_backward([loss], Doing.BACKWARD, "")
        (loss * scale).backward()
        return loss.detach()

    def calling(self, module: nn.Module, kind: CallKind = CallKind.CALL) -> contextlib.AbstractContextManager[None]:
        """Within it, each rank may call any parts of the model, as often as it likes."""
        if not self.is_idle:
            return contextlib.nullcontext()
        self._buffers.before_call()
        self._graph_plans, self._breaks = [], {}
        if torch.is_grad_enabled():
            is_asked = self._state.accumulates or not vars(self._model).get("require_backward_grad_sync", True)
            self._unsharder.no_sync = is_asked and self._choice.holds_gradients
            self._buffers.is_due = self._options.broadcast_buffers and not is_asked
        return self._unsharder.calling(self._state.activity(module, kind))

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """One call for all tokens, so a rank that has finished serves the others.

        A graph gains it something only for prompts that begin alike, which it computes once.
        """
        with (
            self.calling(self._model),
            temporarily(self, "_awaits_prompts", self.may_capture and not self._choice.model_axes),
            temporarily(self, "may_capture", False),
            temporarily(self.graphs.compiler.capturer, "generates", True),
        ):
            yield

    def _on_device(self, nest: object) -> Any:
        spec, world = (flattener := Flattener()).flatten(nest), self._world
        if all(type(x) is Tensor and x.device == world.device for x in flattener.tensors):
            return nest
        named = zip(flattener.tensors, flattener.paths, strict=True)
        return unflatten(spec, [whole_input(world, accept(world, x, name)) for x, name in named], {})

    def plan_ahead(self, forward: Forward, call: Call) -> None:
        """Call it on every rank."""
        planning = self._choose(self._model, forward, call, CallKind.EXAMPLE)
        self._state.describe = functools.cache(functools.partial(self._planner.describe_ahead, self._choice, planning))

    def _choose(self, module: nn.Module, forward: Forward, call: Call, kind: CallKind) -> Callable[[LocalChoice], Plan]:
        """Once, where memory may be tight: takes the first choice under which every rank's call fits."""
        state, world, planner = self._state, self._world, self._planner
        call.tensors = [x.detach().requires_grad_(x.requires_grad) for x in call.tensors]
        plan_alone = planner.planning(module, forward, call, kind)

        def planning(choice: LocalChoice) -> Plan:
            with state.passing_through(), _torch.outside_checkpoint():
                return plan_alone(choice)

        if torch.is_grad_enabled() and planner.may_be_tight:
            world.exchange_status(state.activity(module, kind))
            choice = planner.fitting(lambda each: max(world.gather_objects(planner.needed_bytes(each, planning))))
            if choice != self._choice:
                self._store_as(choice)
                self._take(choice)
        self._has_chosen = torch.is_grad_enabled()
        return planning

    def _note_plan(self) -> None:
        state, planner, choice, graphs = self._state, self._planner, self._choice, self._graph_plans
        breaks = tuple((state.names.get(module, ""), str(why)) for module, why in self._breaks.items())
        named = self._parameters

        def describe() -> Plan:
            stored = {name: layout_of(p) for name, p in named.items()}
            return planner.describe(choice, stored, [each() for each in graphs], breaks)

        state.describe = functools.cache(describe)

    def _graph_or_python(
        self,
        module: nn.Module,
        forward: Forward,
        args: Sequence[object],
        kwargs: dict[str, object],
        scale: Scale = None,
    ) -> object:
        if not self._may_be_graph(module):
            return self._run(module, forward, args, kwargs)
        if not (reason := self._fallback_reasons.get((module, module.training))):
            try:
                ran = self.graphs.run(module, forward, args, kwargs, scale)
            except GraphBreak as error:
                reason = copy.copy(error)  # without its traceback, which holds tensors
            else:
                self._graph_plans.append(ran.describe)
                if ran.trains:
                    self._state.notices.after_graph(ran.describe())
                return ran.result
        self._breaks[module] = reason
        with self._running_in_python(module), during(Doing.FORWARD, self._state.names.get(module, "")):
            result = self._run(module, forward, args, kwargs)
        self._fallback_reasons.note(module, reason)
        if (module, module.training) in self._fallback_reasons:
            self._state.notices.after_python(self._state.names.get(module, ""), reason)
        return result

    def _may_be_graph(self, module: nn.Module) -> bool:
        """It must not depend on the caller, since a checkpoint repeats the call from another."""
        if not self.may_capture or module not in self._captured or module in self._in_python:
            return False
        return not (_torch.is_transforming() or _torch.is_in_forward_mode() or _torch.checkpoint_region())

    @contextlib.contextmanager
    def _running_in_python(self, module: nn.Module) -> Iterator[None]:
        """A patch of its `forward` may call the original, which must not be taken for the patched one."""
        self._in_python.add(module)
        try:
            yield
        finally:
            self._in_python.discard(module)

    def _run(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self._balancer:
            self._balancer.decline()
        is_block = module in self._planner.units.blocks
        if is_block and self._options.compile:
            forward = self._compiled.get(forward) or self._compiled.setdefault(forward, torch.compile(forward))

        def run(*args: object, **kwargs: object) -> Any:
            if self.is_idle and self._unsharder.is_sharded:  # backward is recomputing the block
                self._unsharder.begin_backward()
            with self._weights.unshard(self._needs[module]), self._without_entries(module):
                return forward(*args, **kwargs)

        recomputes = is_block and self._choice.recomputes and torch.is_grad_enabled() and not _torch.checkpoint_region()
        if recomputes and _torch.backward_pass() < 0:
            return checkpoint(_replayable(module, run, args, kwargs), use_reentrant=False)
        return run(*args, **kwargs)

    @contextlib.contextmanager
    def _without_entries(self, module: nn.Module) -> Iterator[None]:
        """The modules within it, whose weights are whole already, run their own `forward`. So they can be compiled."""
        if module not in self._within:
            self._within[module] = [vars(inner) for inner in self._inside(module) if "_autopar" in vars(inner)]
        entries: list[tuple[dict[str, Any], Any]] = [
            (own, own["_autopar"]) for own in self._within[module] if own.get("forward") is own["_autopar"]
        ]
        for own, entry in entries:
            entry.step_aside(own)
        try:
            yield
        finally:
            for own, entry in entries:
                own["forward"] = entry

    def _inside(self, module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_entered = child in self._captured or (self._acts_on_blocks and child in self._planner.units.blocks)
            if not (is_entered and has_forward(child)):
                yield child
                yield from self._inside(child)


def _begin_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether two rows of a batch of token ids and masks are equal in their first quarter."""
    rows = [x[:, : 1 + x.shape[1] // 4].cpu().long() for x in tensors if x.ndim == 2 and not x.is_floating_point()]
    rows = [x for x in rows if len(x) > 1 and len(x) == len(rows[0])]
    return bool(rows) and len(torch.cat(rows, 1).unique(dim=0)) < len(rows[0])


def _own_state(module: nn.Module) -> list[tuple[str, object]]:
    """Its buffers, and the plain tensors and numbers that it holds as attributes."""
    plain = [(name, x) for name, x in vars(module).items() if type(x) in (Tensor, int, float)]
    return [*module.named_buffers(recurse=False), *plain]


def _copy_of(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) and not value.requires_grad else value


def _replayable(
    block: nn.Module, run: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> Callable[[], object]:
    """A call of the block that may be repeated. It then meets its arguments and its state as they were."""
    spec = (flattener := Flattener()).flatten((args, kwargs))
    states: list[dict[str, object]] = []  # of Python's generators, before and after the first call
    state = [(x, name, _copy_of(old)) for x in block.modules() for name, old in _own_state(x)]

    def call() -> Any:
        if not states:
            states.append(rng.python_states())
            result = run(*args, **kwargs)
            states.append(rng.python_states())
            return result
        own_args, own_kwargs = unflatten(spec, flattener.tensors, {})
        with contextlib.ExitStack() as stack, rng.drawing_again(*states):
            for module, name, old in state:
                stack.enter_context(temporarily(module, name, _copy_of(old)))
            return run(*own_args, **own_kwargs)

    return call
