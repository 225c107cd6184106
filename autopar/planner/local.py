"""batch="local": chooses what each axis of the mesh does, and describes the choice as a Plan.

The ranks may run different code, so there is no common graph to search. Each call is planned for the one rank or the
one group that computes it. The data-parallel axes only gather weights and average gradients, which is added to that.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from autopar.capture.arguments.call import Call
from autopar.cost.dry_run import Collective, Usage
from autopar.cost.time import TimeModel
from autopar.errors import CaptureError, OptionError, PlanError
from autopar.ir.layout import REPLICATED, Layout, Shape, Split, is_elsewhere, local_shape, replaced, replicated
from autopar.ir.nodes import Outcome, counted, merge_outcomes
from autopar.planner import solutions
from autopar.planner.analyze import Tracing, capture_and_analyze, with_packer
from autopar.planner.describe import blank_plan, describe
from autopar.planner.options import Options
from autopar.planner.solve import solve
from autopar.planner.targets import CallKind, as_torch_is_set, on_mesh, split_by_rows
from autopar.plans.contents import Code
from autopar.plans.plan import Plan, join
from autopar.runtime.local.units import Units
from autopar.runtime.nodes.region import CodeCache
from autopar.search.captured import Captured
from autopar.search.memory.fit import DoesNotFit, needed_bytes
from autopar.search.strategies import AUTO, STAGES, STRATEGIES, Role
from autopar.search.target import Target
from autopar.util.units import format_bytes

DP, ZERO1, ZERO2, ZERO3 = _DATA_PARALLEL = [STRATEGIES[name][0] for name in ("dp", "zero1", "zero2", "zero3")]
_NAMES = {roles[0]: name for name, roles in STRATEGIES.items() if name != "2.5d"}
Breaks = tuple[tuple[str, str], ...]


class LocalChoice(NamedTuple):
    """A mesh, a role for each of its axes, and whether blocks may be recomputed."""

    mesh: Shape
    roles: tuple[Role, ...]
    recomputes: bool

    @property
    def model_axes(self) -> tuple[int, ...]:
        """Those that split the model. The ranks along them are a group, which computes the calls of all of them."""
        axes = tuple(axis for axis, role in enumerate(self.roles) if role not in _DATA_PARALLEL)
        return axes if math.prod(self.mesh[axis] for axis in axes) > 1 else ()

    @property
    def group_size(self) -> int:
        return math.prod(self.mesh[axis] for axis in self.model_axes)

    @property
    def sharding_axes(self) -> tuple[int, ...]:
        """The data-parallel ones along which parameters are sharded."""
        return tuple(axis for axis, role in enumerate(self.roles) if role in (ZERO1, ZERO2, ZERO3))

    @property
    def holds_gradients(self) -> bool:
        """Whether `no_sync` may leave them with their groups."""
        return math.prod(self.mesh) > self.group_size and ZERO2 not in self.roles and ZERO3 not in self.roles

    def on_whole_mesh(self, layout: Layout) -> Layout:
        """From a layout on the group's mesh."""
        placements = dict(zip(self.model_axes, layout, strict=False))
        return tuple(placements.get(axis, REPLICATED) for axis in range(len(self.mesh)))

    def storage(self, shape: Sequence[int], in_group: Layout) -> Layout:
        """ZeRO shards the first dimension that the group leaves whole."""
        taken = {each.dim for each in in_group if isinstance(each, Split)}
        dim = next((dim for dim in range(len(shape)) if dim not in taken), None)
        return replaced(self.on_whole_mesh(in_group), () if dim is None else self.sharding_axes, Split(dim or 0))


Planning = Callable[[LocalChoice], Plan]  # of one call on its group. It raises CaptureError or DoesNotFit.


class LocalPlanner:
    """For the parameters that a model has now."""

    def __init__(self, target: Target, options: Options, model: nn.Module) -> None:
        self._target = target
        self._options = options
        self._model = model
        self.units = Units(model)
        self._parameters = dict(model.named_parameters())

    def choices(self) -> Iterator[LocalChoice]:
        """The least intrusive first. Whole weights let one rank evaluate and save alone, as under DDP."""
        target, saved = self._target, self._options.plan
        if saved:
            yield self._saved_choice(saved)
            return
        recomputing = (False, True) if target.recompute == "auto" else (bool(target.recompute),)

        def filling(mesh: Shape, roles: Sequence[Role], num_open: int) -> Iterator[LocalChoice]:
            """`auto` is data-parallel on the first `num_open` axes."""
            for recomputes in recomputing:
                filled = (
                    tuple(each if role is AUTO and axis < num_open else role for axis, role in enumerate(roles))
                    for each in (DP, ZERO2, ZERO3)
                )
                yield from (LocalChoice(mesh, each, recomputes) for each in dict.fromkeys(filled))

        yield from filling(target.mesh, target.roles, len(target.mesh))
        for mesh in sorted(target.meshes, key=lambda mesh: mesh[-1]) if AUTO in target.roles else ():
            if (roles := on_mesh(target, mesh).roles)[-1] is AUTO and mesh[-1] > 1:
                yield from filling(mesh, roles, len(mesh) - 1)

    def _saved_choice(self, saved: Plan) -> LocalChoice:
        def role_of(axis: int, role: Role) -> Role:
            is_pipeline = saved.stages is not None and saved.stages.axis == axis
            splits = any(axis in x.axes and x.kind == "call" for x in saved.collectives)
            if role is not AUTO or is_pipeline or splits:
                return role
            is_whole = all(layout[axis] == REPLICATED for layout in saved.stored.values())
            return DP if is_whole else ZERO3 if saved.regathered else ZERO2

        roles = tuple(role_of(axis, role) for axis, role in enumerate(self._target.roles))
        return LocalChoice(saved.mesh, roles, bool(saved.recomputed))

    def fixed_storage(self, choice: LocalChoice) -> dict[str, Layout]:
        """The layouts that no search may change."""
        fixed = dict(self._options.plan.stored if self._options.plan else self._target.pins)
        for name, layout in fixed.items():
            by_model = {x.dim for axis, x in enumerate(layout) if isinstance(x, Split) and axis in choice.model_axes}
            rest = replaced(layout, choice.model_axes, REPLICATED)
            if any(isinstance(x, Split) and x.dim in by_model for x in rest):
                raise OptionError(
                    f'With batch="local", a data-parallel axis and one that splits the model cannot both shard one '
                    f"dimension of {name}. Pin another dimension, or Replicate(), on the data-parallel axis."
                )
        return fixed

    def storage(self, choice: LocalChoice) -> dict[str, Layout]:
        """Along the axes that split the model it is provisional, until a call has been planned."""
        fixed, roles = self.fixed_storage(choice), [choice.roles[axis] for axis in choice.model_axes]
        return {
            name: fixed.get(name) or choice.storage(p.shape, split_by_rows(roles, p.shape))
            for name, p in self._parameters.items()
        }

    def regathers(self, choice: LocalChoice) -> bool:
        """Microbatches share one gather of the weights."""
        has_microbatches = STAGES in choice.roles or self._target.accumulation not in (None, "auto", 1)
        return ZERO3 in choice.roles and not has_microbatches

    def group_target(self, choice: LocalChoice) -> Target:
        """What a call's graph is planned for."""
        target, axes, regathers = as_torch_is_set(self._target), choice.model_axes, self.regathers(choice)
        names = tuple(_NAMES[role] for axis in axes if (role := choice.roles[axis]) in _NAMES)
        pins = {name: tuple(layout[axis] for axis in axes) for name, layout in target.pins.items()} if axes else {}
        counts_weights = self._group_holds_weights(choice)
        memory = self.memory(choice, self.storage(choice))
        taken = memory.get("backward buffers", 0) if counts_weights else sum(memory.values())
        group = dataclasses.replace(
            target,
            strategy=names or "dp",
            pins=pins,
            memory_limit=max(target.memory_limit - taken, 1),
            recompute=target.recompute if choice.recomputes else False,
            offload=False,
            accumulation=1 if choice.sharding_axes and target.accumulation in (None, "auto") else target.accumulation,
            counts_weights=counts_weights,
            refetches_weights=regathers,
            calls_in_flight=choice.group_size,
        )
        return on_mesh(group, tuple(choice.mesh[axis] for axis in axes) or (1,))

    def _group_holds_weights(self, choice: LocalChoice) -> bool:
        return not (choice.sharding_axes or self._target.offload)

    def memory(self, choice: LocalChoice, stored: Mapping[str, Layout]) -> dict[str, int]:
        """All but what a call keeps for its backward pass."""
        target, mesh, units = self._target, choice.mesh, self.units.all
        resting = target.optimizer.resting_memory(
            [(_local_bytes(p, stored[name], mesh), p) for name, p in self._parameters.items()],
            target.hardware.device == "cpu",
        )
        is_offloaded = target.offload and target.hardware.device != "cpu"
        slices = self._slice_bytes(choice, stored)
        sizes = [sum(slices[id(p)] for p in unit.parameters) for unit in units]
        trained = [sum(slices[id(p)] for p in unit.parameters if p.requires_grad) for unit in units]
        blocks = sorted(size for unit, size in zip(units, sizes, strict=True) if unit.is_block)
        if resting["weights"] == sum(sizes) and not is_offloaded:
            memory = {"backward buffers": resting["gradients"] if math.prod(mesh) > choice.group_size else 0}
        else:
            regathers = self.regathers(choice)
            sums_in_place = not regathers and (choice.model_axes or target.accumulation not in (None, "auto", 1))
            memory = {"gathered weights": sum(sizes) - (sum(blocks[:-2]) if regathers else 0)}
            memory["backward buffers"] = max(3 * max(trained, default=0), sum(trained) if sums_in_place else 0)
        return {what: size for what, size in (({} if is_offloaded else resting) | memory).items() if size}

    def _slice_bytes(self, choice: LocalChoice, stored: Mapping[str, Layout]) -> dict[int, int]:
        """By each parameter's id."""
        data_axes = [axis for axis in range(len(choice.mesh)) if axis not in choice.model_axes]
        return {
            id(p): _local_bytes(p, replaced(stored[name], data_axes, REPLICATED), choice.mesh)
            for name, p in self._parameters.items()
        }

    def planning(self, module: nn.Module, forward: Callable[..., object], call: Call, kind: CallKind) -> Planning:
        """Captures the call when it is first asked, in the modes that are set now. No other rank takes part."""
        device = self._target.device.type
        trains, autocast = (
            torch.is_grad_enabled(),
            (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)),
        )

        @functools.cache
        def capture(outputs: str) -> Captured | CaptureError:
            tracing = Tracing(self._model, outputs, may_pack=False)
            try:
                with torch.inference_mode(False), torch.set_grad_enabled(trains), torch.autocast(device, *autocast):
                    return capture_and_analyze(self._target, module, forward, call, tracing)
            except Exception as error:  # the call itself runs on real tensors, where it may well work
                return CaptureError(str(error) if isinstance(error, CaptureError) else "It cannot run without data.")

        @functools.cache
        def plan(choice: LocalChoice) -> Plan:
            outputs, target = outputs_option(self._options, choice, kind), for_kind(self.group_target(choice), kind)
            if isinstance(dense := capture(outputs), CaptureError):
                raise dense
            captured = with_packer(target, dense, call, outputs)
            fixed = self.fixed_storage(choice) if choice.model_axes else {}
            stored = {name: tuple(layout[axis] for axis in choice.model_axes) for name, layout in fixed.items()}
            solution, first = solve(target, captured, stored, kind), (0,) * len(target.mesh)
            lower = functools.partial(solutions.lower, target, captured, solution, first, CodeCache())
            return describe(target, captured, solution, lower)

        return plan

    def needed_bytes(self, choice: LocalChoice, planning: Planning | None) -> float:
        """By one rank. A call that cannot be captured counts as nothing."""
        least = sum(self.memory(choice, self.storage(choice)).values())
        if planning is None or least > self._target.memory_limit:
            return least
        beside = self._target.memory_limit - self.group_target(choice).memory_limit
        try:
            return beside + needed_bytes(planning(choice).usage)
        except DoesNotFit as error:
            return beside + error.least_bytes
        except (CaptureError, PlanError):
            return least

    def fitting(self, needed: Callable[[LocalChoice], float]) -> LocalChoice:
        """The first choice that stays within the limit."""
        limit, sizes = self._target.memory_limit, {}
        for choice in self.choices():
            sizes[choice] = needed(choice)
            if sizes[choice] <= limit:
                return choice
        least = min(sizes, key=sizes.__getitem__)
        memory = self.memory(least, self.storage(least))
        memory["activations"] = int(sizes[least]) - sum(memory.values())
        uses = ", ".join(f"{what} {format_bytes(size)}" for what, size in memory.items() if size > 0)
        raise PlanError(
            f'No plan fits in {format_bytes(limit)} a rank with batch="local". The least is '
            f"{format_bytes(sizes[least])} ({int(sizes[least])} bytes): {uses}. These would help: more ranks, fewer "
            "rows, or train_step, which runs the ranks' calls one after another and in microbatches."
        )

    @property
    def may_be_tight(self) -> bool:
        """Whether to capture a call before choosing. Otherwise the first choice is taken to fit."""
        first = next(self.choices())
        is_large = 4 * sum(self.memory(first, self.storage(first)).values()) > self._target.memory_limit
        return self._options.memory_limit is not None or is_large

    def _collectives(self, choice: LocalChoice, stored: Mapping[str, Layout]) -> Iterator[Collective]:
        """Those of the data-parallel axes."""
        mesh, slices = choice.mesh, self._slice_bytes(choice, stored)
        axes = [axis for axis, size in enumerate(mesh) if size > 1 and axis not in choice.model_axes]
        split, copied = (tuple(x for x in axes if (x in choice.sharding_axes) == shards) for shards in (True, False))
        shards, replicas = (math.prod(mesh[axis] for axis in each) for each in (split, copied))
        regathers = self.regathers(choice)
        for unit in self.units.all:
            trained = sum(slices[id(p)] for p in unit.parameters if p.requires_grad)
            gather = sum(slices[id(p)] for p in unit.parameters) * (shards - 1) // shards
            gather *= choice.group_size if regathers else 1
            average = 2 * trained // shards * (replicas - 1) // replicas
            found = [
                Collective(unit.label, "forward", "all_gather", split, gather),
                Collective(unit.label, "backward", "all_gather", split, gather * regathers),
                Collective(unit.label, "backward", "reduce_scatter", split, trained * (shards - 1) // shards),
                Collective(unit.label, "backward", "all_reduce", copied, average),
            ]
            yield from (each for each in found if each.sent_bytes)

    def describe_ahead(self, choice: LocalChoice, planning: Planning) -> Plan:
        """For a call that has not run."""
        try:
            plan = planning(choice)
        except CaptureError as error:
            return self.describe(choice, self.storage(choice), [], (("", str(error)),))
        placed = {name: choice.storage(plan.shapes[name], layout) for name, layout in plan.stored.items()}
        stored = self.storage(choice) | (placed if choice.model_axes else {}) | self.fixed_storage(choice)
        return self.describe(choice, stored, [plan], ())

    def describe(self, choice: LocalChoice, stored: dict[str, Layout], graphs: Sequence[Plan], breaks: Breaks) -> Plan:
        """Each of a group's ranks is taken to make the call that `graphs` have served. `breaks` ran in Python."""
        target, mesh, turns = on_mesh(self._target, choice.mesh), choice.mesh, choice.group_size
        own = graphs[0] if len(graphs) == 1 else join(graphs, blank_plan(self.group_target(choice)))
        averaging, time_model = [*self._collectives(choice, stored)], TimeModel(target.hardware, mesh)
        seconds = sum(time_model.collective(x.axes, x.sent_bytes, x.kind) for x in averaging)

        def measure() -> Usage:
            memory = self.memory(choice, stored)
            for what, size in own.memory.items():
                is_added = what in ("activations", "backward buffers", "gathered weights") or what not in memory
                memory[what] = size + memory.get(what, 0) if is_added else memory[what]
            if len(graphs) == 1 and self._group_holds_weights(choice):  # its dry run knows what is alive at the peak
                copies = self.memory(choice, stored).get("backward buffers", 0)
                memory = own.memory | {"backward buffers": own.memory.get("backward buffers", 0) + copies}
            in_turns = [
                dataclasses.replace(x, axes=(*(choice.model_axes[a] for a in x.axes),), sent_bytes=turns * x.sent_bytes)
                for x in (own.collectives if choice.model_axes else ())
            ]
            calls = [Collective("the ranks' calls", "forward", "call", choice.model_axes, 0)] * bool(choice.model_axes)
            return Usage((*calls, *in_turns, *averaging), {k: n for k, n in memory.items() if n}, sum(memory.values()))

        def generate() -> Code:
            outcomes = merge_outcomes([*own.optimizations, *self._outcomes(choice, bool(breaks))])
            return Code(own.module if graphs else None, own.sharded_graphs, outcomes)

        blocks = [unit.label for unit in self.units.all if unit.is_block]
        stages = own.stages and dataclasses.replace(own.stages, axis=choice.model_axes[own.stages.axis or 0])
        computed = {name: choice.on_whole_mesh(layout) for name, layout in own.computed.items()}
        return dataclasses.replace(
            blank_plan(target),
            step_seconds=turns * own.step_seconds + seconds * (1 - target.hardware.overlap),
            shapes={name: tuple(p.shape) for name, p in self._parameters.items()},
            stored=stored,
            computed=dict.fromkeys(self._parameters, replicated(mesh)) | computed,
            regathered=tuple(self._parameters) if self.regathers(choice) else own.regathered,
            recomputed=own.recomputed if graphs else tuple((label, True) for label in blocks if choice.recomputes),
            stages=stages,
            accumulation=own.accumulation,
            accumulations=own.accumulations,
            unsplit=own.unsplit,
            breaks=(*breaks, *own.breaks),
            measure=measure,
            work=own.work._replace(size=math.prod(mesh) * own.work.size, flops=math.prod(mesh) * own.work.flops),
            generate=generate,
            explainer=own.explainer,
        )

    def _outcomes(self, choice: LocalChoice, has_python: bool) -> Iterator[Outcome]:
        who = f"its group of {choice.group_size} ranks, in turn" if choice.model_axes else "that rank alone"
        yield Outcome("compile each rank's own call", not has_python, f"a graph is planned for {who}, and run there")
        if has_python:
            count = sum(unit.is_block for unit in self.units.all)
            asked = {"recompute activations": choice.recomputes, "compile blocks": self._target.compile}
            asked["free gathered tensors, and gather them again"] = self.regathers(choice)
            yield from (
                Outcome(name, True, counted(count, "block")) for name, is_on in asked.items() if is_on and count
            )


def outputs_option(options: Options, choice: LocalChoice, kind: CallKind) -> str:
    """A group cannot come back later to compute an output that only one of its ranks reads.

    Nor can one rank run a call again by itself on sharded weights.
    """
    if choice.model_axes or kind is CallKind.TRAIN_STEP:
        return "full"
    return "padded" if options.outputs == "auto" and choice.sharding_axes else options.outputs


def for_kind(target: Target, kind: CallKind) -> Target:
    """`train_step` finishes each of a group's calls before the next, unless that would keep ZeRO-3's weights whole."""
    takes_turns = kind is CallKind.TRAIN_STEP and not target.refetches_weights
    return dataclasses.replace(target, calls_in_flight=1) if takes_turns else target


def _local_bytes(parameter: torch.Tensor, layout: Layout, mesh: Shape) -> int:
    """On the first rank."""
    is_absent = is_elsewhere(layout, (0,) * len(mesh))
    return 0 if is_absent else math.prod(local_shape(layout, tuple(parameter.shape), mesh)) * parameter.itemsize
