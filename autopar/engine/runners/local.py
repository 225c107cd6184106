"""Runs the calls of a model with batch="local", which has DDP's meaning."""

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
from autopar.engine.state import Forward, ModelState
from autopar.planner.local import Estimate, LocalChoice, LocalPlanner, estimator
from autopar.planner.targets import CallKind
from autopar.runtime import rng
from autopar.runtime.call.inputs import accept, whole_input
from autopar.runtime.local.unsharder import Unsharder
from autopar.runtime.params import parameters
from autopar.util.checksums import as_bytes


class LocalRunner:
    """For one set of parameters. It takes the place of the graph cache."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._world = state.world
        self._model = state.model
        self._options = state.setup.options
        self._planner = LocalPlanner(state.setup.target, state.setup.options, state.model)
        self._has_trained = False
        self._compiled: dict[object, Callable[..., object]] = {}
        self._take(self._planner.fitting(lambda recomputes: 0))

    def _take(self, choice: LocalChoice) -> None:
        """Call it on every rank."""
        world, units = self._world, self._planner.units
        with torch.inference_mode(False), world.running_collectives():
            parameters.settle(dict(self._model.named_parameters()), self._planner.storage(choice))
        self._choice = choice
        self._unsharder = Unsharder(self._state.setup.store, units.all, choice.regathers, self._share_buffers)
        by_block = self._unsharder.is_sharded or (self._options.offload and choice.regathers)
        self._needs = units.find_needs(self._model, by_block)
        self._acts_on_blocks = by_block or choice.recomputes or self._options.compile
        self._within: dict[nn.Module, list[dict[str, object]]] = {}

    @property
    def is_idle(self) -> bool:
        return self._unsharder.is_idle

    def call(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if not self.is_idle or _torch.backward_pass() >= 0:
            if self.is_idle and self._unsharder.is_sharded:  # a checkpoint runs it again
                self._unsharder.begin_backward()
            return self._run(module, forward, args, kwargs)
        args, kwargs = self._on_device((args, kwargs))
        is_new = self._state.describe is None or (torch.is_grad_enabled() and not self._has_trained)
        if is_new and not _torch.is_transforming():
            self.plan(module, forward, Call(args, kwargs))
        with self.calling(module):
            result = self._run(module, forward, args, kwargs)
        self.expect_backward(result)
        return result

    def calling(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Within it, each rank may call any parts of the model, as often as it likes."""
        if not self.is_idle:
            return contextlib.nullcontext()
        if torch.is_grad_enabled():
            is_asked = self._state.accumulates or not vars(self._model).get("require_backward_grad_sync", True)
            self._unsharder.no_sync = is_asked and all(role.holds_gradients for role in self._choice.roles)
        return self._unsharder.calling(self._state.activity(module, CallKind.CALL))

    def expect_backward(self, result: object) -> None:
        if torch.is_grad_enabled():
            self._unsharder.expect_backward(Flattener.tensors_of(result))

    def _on_device(self, nest: object) -> Any:
        spec, world = (flattener := Flattener()).flatten(nest), self._world
        if all(type(x) is Tensor and x.device == world.device for x in flattener.tensors):
            return nest
        named = zip(flattener.tensors, flattener.paths, strict=True)
        return unflatten(spec, [whole_input(world, accept(world, x, name)) for x, name in named], {})

    def plan(self, module: nn.Module, forward: Forward, call: Call) -> None:
        state, world = self._state, self._world
        call.tensors = [x.detach().requires_grad_(x.requires_grad) for x in call.tensors]
        estimate_alone = estimator(state.setup.target, self._model, module, forward, call)

        def estimate(recomputes: bool) -> Estimate:
            with state.passing_through(), _torch.outside_checkpoint():
                return estimate_alone(recomputes)

        if torch.is_grad_enabled() and self._planner.may_be_tight:
            world.exchange_status(state.activity(module, CallKind.CALL))
            most = functools.cache(lambda recomputes: max(world.gather_objects(estimate(recomputes).activation_bytes)))
            self._take(self._planner.fitting(most))
        self._has_trained, choice = torch.is_grad_enabled(), self._choice
        state.describe = functools.cache(lambda: self._planner.describe(choice, estimate(choice.recomputes)))

    def _run(self, module: nn.Module, forward: Forward, args: Sequence[object], kwargs: dict[str, object]) -> object:
        is_block = module in self._planner.units.blocks
        if is_block and self._options.compile:
            forward = self._compiled.get(forward) or self._compiled.setdefault(forward, torch.compile(forward))

        def run(*args: object, **kwargs: object) -> Any:
            if self.is_idle and self._unsharder.is_sharded:  # backward is recomputing the block
                self._unsharder.begin_backward()
            with self._unsharder.unshard(self._needs[module]), self._without_entries(module):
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
            if not (self._acts_on_blocks and child in self._planner.units.blocks):
                yield child
                yield from self._inside(child)

    def _share_buffers(self) -> None:
        """The first rank's buffers win, as under DDP. It sends them before the next call, and this right away."""
        world, buffers = self._world, {n: x for n, x in self._model.named_buffers() if x.layout is torch.strided}
        mine = {name: (x.dtype, tuple(x.shape)) for name, x in buffers.items()}
        everyone = world.distinct_values("ending a backward pass", mine)
        common = [
            x for name, x in buffers.items() if all(each.get(name) == mine[name] for each in everyone) and x.numel()
        ]
        if common and world.size > 1:
            data = world.everyone.broadcast(torch.cat([as_bytes(x).to(world.device) for x in common]), 0).wait()
            for x, part in (
                zip(common, data.split([x.nbytes for x in common]), strict=True) if not world.is_first else ()
            ):
                x.data.copy_(part.clone().view(x.dtype).view(x.shape))


def _replayable(
    block: nn.Module, run: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> Callable[[], object]:
    """A call of the block that may be repeated: it meets its arguments as they were, and updates buffers only once."""
    spec = (flattener := Flattener()).flatten((args, kwargs))
    states: list[dict[str, object]] = []  # of Python's generators, before and after the first call

    def call() -> Any:
        if not states:
            states.append(rng.python_states())
            result = run(*args, **kwargs)
            states.append(rng.python_states())
            return result
        own_args, own_kwargs = unflatten(spec, flattener.tensors, {})
        buffers = [(x, x.clone()) for x in block.buffers()]
        try:
            with rng.drawing_again(*states):
                return run(*own_args, **own_kwargs)
        finally:
            for x, before in buffers:
                x.data.copy_(before)

    return call


def add_module_attribute(model: nn.Module) -> None:
    """DDP scripts reach the model as `.module`. That is the same model, less the attribute, so unwrapping it ends."""

    def absent(self: object) -> object:
        raise AttributeError("module")

    def alias_of(original: nn.Module) -> nn.Module:
        def deep_copy(self: object, memo: dict[int, object]) -> nn.Module:
            return alias_of(copy.deepcopy(original, memo))

        cls = type(original)
        members = {"module": property(absent), "__deepcopy__": deep_copy, "__module__": cls.__module__}
        alias: nn.Module = object.__new__(type(cls.__name__, (cls,), members))
        object.__setattr__(alias, "__dict__", vars(original))
        return alias

    if not hasattr(model, "module"):
        vars(model)["module"] = alias_of(model)
