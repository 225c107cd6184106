"""batch="local": chooses how to store the weights and whether to recompute, and describes the choice as a Plan.

The ranks may run different code, so there is no common graph to search. One rank's call is planned for one device,
which estimates its activations and its time, and the weights' traffic is added to that.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from autopar.capture.arguments.call import Call
from autopar.cost.dry_run import Collective, Usage
from autopar.cost.time import TimeModel
from autopar.errors import CaptureError, PlanError
from autopar.ir.layout import REPLICATED, Layout, local_shape, replicated
from autopar.ir.nodes import Outcome, counted
from autopar.planner.analyze import Tracing, capture_and_analyze
from autopar.planner.describe import blank_plan
from autopar.planner.options import Options
from autopar.planner.solutions import measure
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, as_torch_is_set, split_by_rows, unconstrained
from autopar.planner.work import work_of
from autopar.plans.contents import Code, Work
from autopar.plans.plan import Plan
from autopar.runtime.local.units import Units
from autopar.search.strategies import STRATEGIES, Role
from autopar.search.target import Target
from autopar.util.units import format_bytes

_NO_GRAPH = 'with batch="local" each rank runs the model\'s own code'


class LocalChoice(NamedTuple):
    """A role for each axis of the mesh, and whether blocks are recomputed."""

    roles: tuple[Role, ...]
    recomputes: bool

    @property
    def regathers(self) -> bool:
        return any(role.regathers for role in self.roles)


class Estimate(NamedTuple):
    """Of one rank's call, on one device."""

    seconds: float = 0
    activation_bytes: int = 0
    breaks: tuple[tuple[str, str], ...] = ()
    work: Work = Work()


Estimator = Callable[[bool], Estimate]  # takes whether blocks are recomputed


def estimator(
    target: Target, root: nn.Module, module: nn.Module, forward: Callable[..., object], call: Call
) -> Estimator:
    """Captures the call when it is first asked, in the modes that are set now. No other rank takes part."""
    device = target.device.type
    trains, autocast = torch.is_grad_enabled(), (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    @functools.cache
    def estimate(recomputes: bool) -> Estimate:
        alone = unconstrained(as_torch_is_set(target), "dp", (1,))
        alone = dataclasses.replace(alone, recompute=recomputes, compile=False, offload=False)
        with torch.inference_mode(False), torch.set_grad_enabled(trains), torch.autocast(device, *autocast):
            try:
                captured = capture_and_analyze(alone, module, forward, call, Tracing(root, "full", may_pack=False))
            except Exception as error:  # the call itself runs on real tensors, where it may well work
                reason = str(error) if isinstance(error, CaptureError) else "It cannot run without data."
                return Estimate(breaks=(("", f"{reason} Its time and its activations are not counted."),))
            solution = solve(alone, captured, {}, CallKind.SUBGRAPH)
            memory = measure(alone, captured, solution).memory
        kept = sum(memory.get(purpose, 0) for purpose in ("activations", "backward buffers"))
        return Estimate(solution.seconds, kept, work=work_of(captured, captured, alone.hardware is not alone.profile))

    return estimate


class LocalPlanner:
    """Chooses DDP, ZeRO-2 or ZeRO-3 for the parameters that a model has now."""

    def __init__(self, target: Target, options: Options, model: nn.Module) -> None:
        self._target = target
        self._options = options
        self._mesh = target.mesh
        self.units = Units(model)
        self._parameters = dict(model.named_parameters())

    def choices(self) -> Iterator[LocalChoice]:
        """The least intrusive first. Whole weights let one rank evaluate and save alone, as under DDP."""
        target, saved = self._target, self._options.plan
        names, recompute = ["dp", "zero2", "zero3"], target.recompute
        if saved:
            is_whole = all(each == REPLICATED for layout in saved.stored.values() for each in layout)
            names, recompute = ["dp" if is_whole else "zero3" if saved.regathered else "zero2"], bool(saved.recomputed)
        for recomputes in (False, True) if recompute == "auto" else (bool(recompute),):
            roles = (tuple(STRATEGIES[name][0] if role.is_open else role for role in target.roles) for name in names)
            yield from (LocalChoice(each, recomputes) for each in dict.fromkeys(roles))

    def storage(self, choice: LocalChoice) -> dict[str, Layout]:
        return {
            name: self._target.pins.get(name) or split_by_rows(choice.roles, p.shape)
            for name, p in self._parameters.items()
        }

    def memory(self, choice: LocalChoice, activation_bytes: int) -> dict[str, int]:
        stored, target = self.storage(choice), self._target
        shards = [
            (math.prod(local_shape(stored[name], tuple(p.shape), self._mesh)) * p.itemsize, p)
            for name, p in self._parameters.items()
        ]
        resting = target.optimizer.resting_memory(shards, target.hardware.device == "cpu")
        is_offloaded = target.offload and target.hardware.device != "cpu"
        units, blocks = self.units.all, sorted(unit.nbytes for unit in self.units.all if unit.is_block)
        gathered = sum(unit.nbytes for unit in units) - (sum(blocks[:-2]) if choice.regathers else 0)
        is_whole = resting["weights"] == sum(unit.nbytes for unit in units) and not is_offloaded
        largest = max((sum(p.nbytes for p in unit.parameters if p.requires_grad) for unit in units), default=0)
        memory = {"gathered weights": 0 if is_whole else gathered, "activations": activation_bytes}
        memory["backward buffers"] = resting["gradients"] if is_whole else 3 * largest
        return {what: size for what, size in (({} if is_offloaded else resting) | memory).items() if size}

    def fitting(self, activation_bytes: Callable[[bool], int]) -> LocalChoice:
        """The first choice that stays within the limit."""
        limit, peaks = self._target.memory_limit, []
        for choice in self.choices():
            peaks.append(self.memory(choice, activation_bytes(choice.recomputes)))
            if sum(peaks[-1].values()) <= limit:
                return choice
        least = min(peaks, key=lambda memory: sum(memory.values()))
        uses = ", ".join(f"{what} {format_bytes(size)}" for what, size in least.items())
        raise PlanError(
            f'No plan fits in {format_bytes(limit)} a rank with batch="local". The least is '
            f"{format_bytes(total := sum(least.values()))} ({total} bytes): {uses}. These would help: more ranks, "
            'fewer rows, or batch="global", under which activations can be split too.'
        )

    @property
    def may_be_tight(self) -> bool:
        """Whether to capture a call before choosing. Otherwise the first choice is taken to fit."""
        first, target = next(self.choices()), self._target
        is_large = 4 * sum(self.memory(first, 0).values()) > target.memory_limit
        return self._options.memory_limit is not None or is_large

    def _collectives(self, choice: LocalChoice) -> Iterator[Collective]:
        split = tuple(
            axis for axis, role in enumerate(choice.roles) if role.storage != "whole" and self._mesh[axis] > 1
        )
        copied = tuple(axis for axis, size in enumerate(self._mesh) if axis not in split and size > 1)
        shards, replicas = (math.prod(self._mesh[axis] for axis in axes) for axes in (split, copied))
        for unit in self.units.all:
            trained = sum(p.nbytes for p in unit.parameters if p.requires_grad)
            gather = unit.nbytes * (shards - 1) // shards
            found = [
                Collective(unit.label, "forward", "all_gather", split, gather),
                Collective(
                    unit.label, "backward", "all_gather", split, gather * (choice.regathers or choice.recomputes)
                ),
                Collective(unit.label, "backward", "reduce_scatter", split, trained * (shards - 1) // shards),
                Collective(
                    unit.label, "backward", "all_reduce", copied, 2 * trained // shards * (replicas - 1) // replicas
                ),
            ]
            yield from (each for each in found if each.sent_bytes)

    def describe(self, choice: LocalChoice, estimate: Estimate) -> Plan:
        target, collectives = self._target, tuple(self._collectives(choice))
        time_model, memory = TimeModel(target.hardware, self._mesh), self.memory(choice, estimate.activation_bytes)
        exposed = sum(time_model.collective(x.axes, x.sent_bytes, x.kind) for x in collectives) * (
            1 - target.hardware.overlap
        )
        ranks = math.prod(self._mesh)
        blocks = [unit.label for unit in self.units.all if unit.is_block]
        asked = {"recompute activations": choice.recomputes, "compile blocks": target.compile}
        asked["free gathered tensors, and gather them again"] = choice.regathers
        outcomes = [
            Outcome(name, bool(on and blocks), counted(len(blocks), "block") if on else "neither asked for nor needed")
            for name, on in asked.items()
        ]
        outcomes.append(Outcome("rewrite the graph", False, _NO_GRAPH))
        return dataclasses.replace(
            blank_plan(target),
            step_seconds=estimate.seconds + exposed,
            shapes={name: tuple(p.shape) for name, p in self._parameters.items()},
            stored=self.storage(choice),
            computed=dict.fromkeys(self._parameters, replicated(self._mesh)),
            regathered=tuple(self._parameters) if choice.regathers else (),
            recomputed=tuple((label, True) for label in blocks if choice.recomputes),
            breaks=estimate.breaks,
            measure=lambda: Usage(collectives, memory, sum(memory.values())),
            work=estimate.work._replace(size=ranks * estimate.work.size, flops=ranks * estimate.work.flops),
            generate=lambda: Code(optimizations=tuple(outcomes)),
        )
