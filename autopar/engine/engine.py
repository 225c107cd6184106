"""Stands in for the `forward` of a wrapped model and of its submodules, and picks the runner for each call."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.capture.arguments.call import Call
from autopar.capture.arguments.structure import Flattener
from autopar.capture.program import find_loss, global_hook, hooked_module
from autopar.capture.python_state.held import HeldTensors
from autopar.engine import transforms
from autopar.engine.batches import Joiner
from autopar.engine.call_checks import CallChecks
from autopar.engine.capturing import Capturer
from autopar.engine.compile import Compiler
from autopar.engine.entries import NO_PICKLING, install_entries
from autopar.engine.local.runner import LocalRunner
from autopar.engine.runners import Ran, Runner
from autopar.engine.runners.graph import GraphRunner
from autopar.engine.runners.python import PythonRunner
from autopar.engine.state import Forward, ModelState, ModuleCall, Setup
from autopar.errors import GraphBreak, OptionError, RankError
from autopar.ir.layout import Layout
from autopar.planner.local import DP, LocalChoice
from autopar.planner.targets import CallKind, first_layout
from autopar.runtime import rng
from autopar.runtime.call.inputs import accept
from autopar.runtime.call.rows import Rows
from autopar.runtime.params import parameters
from autopar.runtime.params.replaced import current
from autopar.runtime.params.tensor import ParallelTensor
from autopar.runtime.signals import SIGNALS
from autopar.runtime.timeline import Doing, Timeline
from autopar.runtime.updates import step as optimizer_step
from autopar.runtime.updates.hooks import set_up_process
from autopar.search.captured import Captured
from autopar.state.hooks import entry_of
from autopar.state.sharding import require_values, shard_parameters
from autopar.state.unsharding import whole_on_every_rank
from autopar.util.scopes import temporarily

LossFunction = Callable[[Any, Any], object]
_COMPILE_INSTEAD = "torch.compile compiles nothing of a parallel model. Pass compile=True to autoparallelize instead."


class _ModelWithLoss(nn.Module):
    """A model followed by its loss function."""

    loss_fn: LossFunction | None = None

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, args: Sequence[object], kwargs: Mapping[str, object], target: object) -> Tensor:
        output = self.model(*args, **kwargs)
        loss = find_loss(output if self.loss_fn is None else self.loss_fn(output, target))
        if loss is None and self.loss_fn is None:
            raise OptionError("The model returns no loss. Pass labels, or a loss_fn and a target.")
        if loss is None:
            raise OptionError("loss_fn must return a scalar.")
        return loss


class Engine:
    """One for each wrapped model."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        self.model = model
        self.setup = setup
        self.world = setup.world
        self.state = ModelState(model, setup)
        self.compiler = Compiler(self.state)
        self.unset: list[str] | None = None  # tensors that came without values, until a call has checked them
        self.local: LocalRunner | None = None  # with batch="local", and inside `unsharded`
        self._checks = CallChecks(setup.store)
        self._graph_runner = GraphRunner(self.state, self.compiler, self._checks)
        self._python_runner: PythonRunner | None = None  # while a call runs in Python
        self._function_modules: dict[Hashable, nn.Module] = {}  # for the Python runners
        self._model_with_loss = _ModelWithLoss(model)
        set_up_process()
        self._registry = parameters.ParameterRegistry(nn.Module())
        self._joiner = Joiner()
        self._expects_steps = False

    def __deepcopy__(self, memo: dict[int, object]) -> Engine:
        """The copy of a model, or of a submodule, captures its own graphs. Its parameters keep their layouts."""
        original = next((module for module in self.model.modules() if id(module) in memo), self.model)
        other = memo[id(self)] = Engine(copy.deepcopy(original, memo), self.setup)
        placed = [parameter for parameter in original.parameters() if id(parameter) in self.state.placed]
        other.state.placed = {id(p): p for p in copy.deepcopy(placed, memo)}
        return other

    def __reduce__(self) -> str:
        raise OptionError(NO_PICKLING)

    @property
    def is_local(self) -> bool:
        return self.local is not None or self.setup.options.batch == "local"

    @property
    def joins_rows(self) -> bool:
        return self.setup.options.batch == "per_rank" and self.world.size > 1 and not self.is_local

    @property
    def is_within_a_call(self) -> bool:
        """Whether the model's own Python code is running, for a capture or in place of a graph."""
        return self.state.passes_through or self._python_runner is not None

    @property
    def num_captures(self) -> int:
        return self.capturer.num_captures

    @property
    def capturer(self) -> Capturer:
        return (self.local.graphs if self.local else self).compiler.capturer

    def call(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self.state.passes_through:
            return forward(*args, **kwargs)
        if self._python_runner:
            return self._python_runner.call_child(module, forward, args, kwargs)
        if optimizer_step.OPEN.mode:
            with optimizer_step.paused():
                return self.call(module, forward, args, kwargs)
        is_outermost = self.local is None or self.local.is_idle
        if not (Timeline.active and is_outermost):
            return self._enter(module, forward, args, kwargs, is_outermost)
        with Timeline.active.during(Doing.HOST):
            result = self._enter(module, forward, args, kwargs, is_outermost)
        Timeline.active.on_backward(Flattener.tensors_of(result), Doing.BACKWARD, "")
        return result

    def _enter(
        self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object], is_outermost: bool
    ) -> object:
        if is_outermost and _torch.backward_pass() < 0:
            self._before_call()
        if is_outermost and not self._registry.is_current(self.model) and transforms.has_substitutes(self.model):
            in_python = temporarily(self.local, "may_capture", False) if self.local else contextlib.nullcontext()
            with transforms.whole_substitutes(self.model), in_python:
                return self._call(module, forward, args, kwargs)
        return self._call(module, forward, args, kwargs)

    def _before_call(self) -> None:
        """Between two steps the ranks hold one model, so a signal's handler may save it."""
        trains = torch.is_grad_enabled()
        if SIGNALS.is_between_steps and (trains or not self.is_local):  # there, one rank may evaluate by itself
            self.world.confirm_statuses()
            self.world.control.deliver_signal()
        SIGNALS.note_call(trains)
        self.setup.store.check_aliases()

    def _call(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if self.is_local:
            return self._ready_local(module).call(module, forward, args, kwargs)
        self._warn_if_under_compile()
        asked = self.setup.options.outputs
        outputs = "lazy" if self.setup.reader.in_step and asked in ("auto", "unpadded") else asked
        request = self._request(module, forward, args, kwargs, outputs, CallKind.CALL)
        if self._expects_steps and torch.is_grad_enabled():
            # The plan from example_inputs has microbatches, for train_step, but the script calls the model itself.
            self._expects_steps = False
            self.compiler.forget_graphs()
            self.state.placed.clear()
        ran = self._as_graph_or_in_python(lambda runner: runner.run(request))
        if self.state.describe is None or (ran.trains and ran.num_parameters in (None, len(self._registry.parameters))):
            self.state.describe = ran.describe
        return ran.result

    def call_method(self, method: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """With batch="local": a method of the model's counts as one call, so each rank may use other parts in it."""
        self._before_call()
        return self._ready_local(self.model).call_method(self.model, method, args, kwargs)

    @optimizer_step.paused()
    def train_step(
        self,
        model: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        loss_fn: LossFunction | None,
        target: object,
        scale: float | Tensor,
    ) -> Tensor:
        """The loss function is captured with the model, so that it is sharded and microbatched with the rest."""
        with_loss = self._model_with_loss
        with_loss.model = model
        with_loss.training = model.training
        vars(with_loss)["loss_fn"] = loss_fn  # it may be a module, whose parameters are not the model's
        self._expects_steps = False
        self._before_call()
        if self.is_local:
            return self._ready_local(with_loss).train_step(with_loss, (args, kwargs, target), scale)
        request = self._request(with_loss, with_loss.forward, (args, kwargs, target), {}, "full", CallKind.TRAIN_STEP)
        ran = self._as_graph_or_in_python(lambda runner: runner.train_step(request, scale))
        self.state.describe = ran.describe
        assert isinstance(ran.result, Tensor)
        return ran.result

    def _as_graph_or_in_python(self, run: Callable[[Runner], Ran]) -> Ran:
        try:
            ran = run(self._graph_runner)
        except GraphBreak as error:
            reason = copy.copy(error)  # without its traceback, which holds tensors
        except RankError:  # another rank may have waited too long for this call, and be in a signal's handler
            self.world.control.deliver_signal()
            raise
        else:
            if ran.trains:
                self.state.notices.after_graph(ran.describe())
            return ran
        parts = self.state, self._graph_runner, self.compiler.capturer, self._checks, self._function_modules
        ran = run(PythonRunner(*parts, reason, functools.partial(temporarily, self, "_python_runner")))
        if reason in self._graph_runner.fallback_reasons.values():
            self.state.notices.after_python("", reason)
        return ran

    def _warn_if_under_compile(self) -> None:
        if not self.setup.options.compile and _torch.is_under_compile():
            warnings.warn(_COMPILE_INSTEAD, stacklevel=1)

    def _ready_local(self, module: nn.Module) -> LocalRunner:
        if self.local is None or (self.local.is_idle and _torch.backward_pass() < 0):
            self._warn_if_under_compile()
            self._check_parameters(module, CallKind.CALL)
        self.local = self.local or LocalRunner(self.state)  # a copy of a model that has become local has none yet
        return self.local

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with temporarily(self.state, "accumulates", True), self.setup.store.keeping_gathered():
            yield

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Outputs stay sharded until they are read, weights are all-gathered once, and the ranks sample alike."""
        reader = self.setup.reader
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.setup.store.keeping_gathered())
            stack.enter_context(temporarily(self.compiler.capturer, "generates", True))
            if self.is_local:
                stack.enter_context(self._ready_local(self.model).generating())
            # Ranks with their own rows sample by themselves, and one that has finished reads no more outputs.
            if not reader.in_step and self.setup.options.batch == "global" and not self.is_local:
                stack.enter_context(rng.in_step(self.world, also_in_python=not rng.has_other_threads()))
                stack.enter_context(temporarily(reader, "in_step", True))
            yield

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[None]:
        """Inside it, the model is as under DDP."""
        self._check_parameters(self.model, CallKind.CALL)
        choice = LocalChoice(self.world.mesh, (DP,) * len(self.world.mesh), recomputes=False)
        with whole_on_every_rank(self.setup.store, self.model), temporarily(self, "local", None):
            self.local = LocalRunner(self.state, choice)
            yield

    def become_local(self, broadcast_buffers: bool) -> None:
        """Take on DDP's meaning, whichever `batch` the model was wrapped with. Call it on every rank."""
        options = self.setup.options
        if self.local is None or options.broadcast_buffers > broadcast_buffers:
            outputs = "auto" if options.outputs == "sharded" else options.outputs
            changes = {"batch": "local", "outputs": outputs, "broadcast_buffers": broadcast_buffers}
            self.setup.options = dataclasses.replace(options, **changes)  # type: ignore[arg-type]
            self.world.exchange_status("handing the model to a trainer")
            self.compiler.forget_graphs()
            self._shard_new_parameters()

    def plan_ahead(self, args: Sequence[object], kwargs: dict[str, object]) -> dict[str, Layout]:
        """Plan for a call without running it, and say how to store the parameters. Only shapes have to agree."""
        model = self.model
        self.world.exchange_status("planning the model")
        request = self._request(model, model.forward, args, kwargs, self.setup.options.outputs, CallKind.EXAMPLE)
        self._checks.require_same_structure(request.call)
        if any(self.world.gather_objects(global_hook(model) or hooked_module(model))):
            return {}
        try:
            plan = self.compiler.compile(request, self.world.on_first(rng.peek_seed))[0].plan
        except GraphBreak:
            return {}
        self.state.describe = lambda: plan
        has_microbatches = bool(plan.stages or plan.accumulation > 1)
        self._expects_steps = has_microbatches and "pipeline" not in self.setup.options.names
        return plan.stored

    def shard(self, named: Mapping[str, Tensor], planned: Mapping[str, Layout]) -> None:
        """Shard these parameters: as `planned`, or else provisionally."""
        target, options = self.setup.target, self.setup.options
        layouts = {name: first_layout(target, options.plan, name, p.shape) for name, p in named.items()}
        self.unset = shard_parameters(self.setup.store, self.model, {**layouts, **planned})

    def adopt(self, placed: bool) -> None:
        """Register the model's current parameters. With `placed`, graphs already rely on their layouts."""
        self._registry = parameters.ParameterRegistry(self.model)
        self.state.names = {module: name for name, module in self.model.named_modules()}
        self.state.placed = {id(p): p for p in self.model.parameters() if placed or id(p) in self.state.placed}
        install_entries(self.model, self)
        self.local = LocalRunner(self.state) if self.is_local else None

    def _check_parameters(self, module: nn.Module, kind: CallKind) -> None:
        if not self._registry.is_current(self.model) and not transforms.has_substitutes(self.model):
            self._shard_new_parameters()
        if self.unset:
            self.world.exchange_status(self.state.activity(module, kind))
            require_values(self.world, self.model, self.unset)
        self.unset = None

    def _shard_new_parameters(self) -> None:
        """An adapter or a new head may have been attached since wrapping."""
        HeldTensors(self.model).replace(current)
        new = {name: p for name, p in self.model.named_parameters() if not isinstance(p, ParallelTensor)}
        if new:
            activity = "sharding parameters that are new to the model"
            shapes = repr([(name, p.shape) for name, p in new.items()])
            self._checks.require_same_place(shapes, activity, "hold different new parameters")
            with torch.inference_mode(False):
                self.shard(new, {})
        if [*map(id, self.model.parameters())] != [*self._registry.parameters]:
            self.compiler.forget_graphs()
        self.adopt(placed=False)

    def _request(
        self,
        module: nn.Module,
        forward: Forward,
        args: Sequence[object],
        kwargs: dict[str, object],
        outputs: str,
        kind: CallKind,
    ) -> ModuleCall:
        call = Call(args, kwargs, self.compiler.capturer.varying(module))
        if any(isinstance(x, _torch.FakeTensor) for x in call.tensors):
            raise GraphBreak("It calls another parallel model.")
        if kind is not CallKind.EXAMPLE:  # which comes before the parameters are sharded
            self._check_parameters(module, kind)
        call.tensors = [accept(self.world, x, name) for x, name in zip(call.tensors, call.names, strict=True)]
        request = ModuleCall(module, forward, call, outputs, kind)
        if self.joins_rows:
            request.call = self._with_all_ranks_rows(request)
        return request

    def _with_all_ranks_rows(self, request: ModuleCall) -> Call:
        world, module, call = self.world, request.module, request.call
        if _torch.is_transforming():
            raise OptionError(transforms.NO_JOINED_ROWS)
        passed = call.tensors[: call.num_passed], call.names[: call.num_passed]
        rows = Rows(world, *passed, self.state.activity(module, request.kind), self._joiner.known_rows[module])

        def try_capture(trial: Call) -> Captured:
            if any(world.gather_objects(global_hook(module) or hooked_module(module))):
                raise GraphBreak("A trial would run its hooks.")
            with _torch.outside_checkpoint():
                return self.compiler.capturer.on_all_ranks(dataclasses.replace(request, call=trial), 0)

        with world.running_collectives():
            return self._joiner.join(call, rows, (module, *call.names, call.kind[1]), try_capture)


def engine_of(model: object) -> Engine | None:
    """The engine of a wrapped model, of a submodule of one, or of one that `model` holds."""
    return (entry := entry_of(model)) and entry.engine
