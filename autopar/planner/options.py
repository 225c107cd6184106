"""The options of `autoparallelize` and `make_plan`, checked."""

from __future__ import annotations

import dataclasses
import datetime
import difflib
import fnmatch
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import ADAMW, OPTIMIZERS
from autopar.cost.presets import given_hardware
from autopar.errors import OptionError
from autopar.ir.layout import MAX_AXES, MAX_DEVICES, PARTIAL, Layout, Shape, from_placements, is_storable
from autopar.plans.plan import Plan
from autopar.search.stages import MAX_MICROBATCHES
from autopar.search.strategies import COLUMNS, ROWS, STRATEGIES, Role
from autopar.util.units import parse_bytes

MeshLike = DeviceMesh | Sequence[int] | int | None
_CHOICES = {
    "compile": (False, True),
    "batch": ("global", "per_rank", "local"),
    "outputs": ("auto", "full", "sharded", "unpadded"),
    "device": (None, "cpu", "cuda"),
    "recompute": ("auto", True, False),
    "offload": (False, True, "activations", "all"),
    "broadcast_buffers": (False, True),
    "optimizer": (*OPTIMIZERS,),
}


@dataclass(frozen=True)
class Options:
    """What the user asked for. docs/api.md describes each field."""

    strategy: str | tuple[str, ...] = "auto"
    pins: Mapping[str, Sequence[object]] | None = None
    device: str | None = None
    memory_limit: int | None = None
    recompute: bool | str = "auto"
    offload: bool | str = False
    microbatches: int | None = None
    batch: str = "global"
    outputs: str = "auto"
    hardware: Hardware | None = None
    compile: bool = False
    plan: Plan | None = None
    timeout: float | None = None
    accumulation: int | str | None = None
    optimizer: str = ADAMW.name
    broadcast_buffers: bool = True

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(Options)]
        for name in given.keys() - known:
            raise OptionError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        values = dict(given)
        if isinstance(values.get("strategy"), list):
            values["strategy"] = tuple(values["strategy"])
        if isinstance(values.get("device"), torch.device):
            values["device"] = values["device"].type
        if (limit := values.get("memory_limit")) is not None:
            values["memory_limit"] = parse_bytes(limit)
            if values["memory_limit"] is None:
                raise OptionError(f'memory_limit={limit!r} is not a positive number of bytes, or text such as "70GB".')
        values["hardware"] = given_hardware(values.get("hardware"))
        if (plan := values.get("plan")) is not None:
            if not isinstance(plan, Plan | str | os.PathLike):
                raise OptionError(f"plan={plan!r} is not a Plan or the path of one.")
            plan = values["plan"] = plan if isinstance(plan, Plan) else Plan.load(plan)
            saved = {"strategy": plan.strategy, "accumulation": plan.accumulation if plan.accumulation > 1 else None}
            values = saved | {"optimizer": plan.optimizer} | values | {"hardware": values["hardware"] or plan.hardware}
        if (timeout := values.get("timeout")) is not None:
            values["timeout"] = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
            if type(values["timeout"]) not in (int, float) or not 0 < values["timeout"] < 1e8:
                raise OptionError(f"timeout={timeout!r} is not a positive number of seconds.")
        options = Options(**values)
        for name, choices in _CHOICES.items():
            if not any(type(value := getattr(options, name)) is type(choice) and value == choice for choice in choices):
                raise OptionError(f"{name}={getattr(options, name)!r} is not one of {', '.join(map(repr, choices))}.")
        for name in options.names:
            if not isinstance(name, str) or name not in STRATEGIES:
                raise OptionError(f"Unknown strategy {name!r}. The strategies are {', '.join(STRATEGIES)}.")
        if options.microbatches is not None and (type(options.microbatches) is not int or options.microbatches < 1):
            raise OptionError(f"microbatches={options.microbatches!r} is not a positive count.")
        microbatches = options.accumulation
        if microbatches not in (None, "auto") and (
            type(microbatches) is not int or not 0 < microbatches <= MAX_MICROBATCHES
        ):
            raise OptionError(
                f'accumulation={microbatches!r} is neither "auto" nor a count from 1 to {MAX_MICROBATCHES:,}.'
            )
        if options.names.count("pipeline") > 1:
            raise OptionError("Only one axis can be a pipeline. Give it the product of their sizes.")
        if options.pins is not None and not isinstance(options.pins, Mapping):
            raise OptionError('pins is a dict, such as {"*.weight": [Shard(0)]}.')
        if options.batch == "local" and options.outputs == "sharded":
            raise OptionError('With batch="local" each rank has its own outputs, so they cannot be outputs="sharded".')
        if options.batch != "local" and not options.broadcast_buffers:
            raise OptionError('broadcast_buffers=False lets the ranks\' buffers differ, so it needs batch="local".')
        return options

    @property
    def offloads_weights(self) -> bool:
        return self.offload in (True, "all")

    @property
    def offloads_activations(self) -> bool:
        return self.offload in ("activations", "all")

    @property
    def names(self) -> tuple[str, ...]:
        return self.strategy if isinstance(self.strategy, tuple) else (self.strategy,)

    def device_type(self, mesh: MeshLike) -> str:
        if isinstance(mesh, DeviceMesh):
            if self.device not in (None, mesh.device_type):
                raise OptionError(f"device={self.device!r} contradicts the mesh, which is on {mesh.device_type}.")
            return mesh.device_type
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def mesh_shapes(self, mesh: MeshLike, world_size: int, devices_per_host: int) -> list[Shape]:
        """The mesh shapes that the planner may choose from. The first is used until it has chosen."""
        sizes = [world_size] if mesh is None else [*mesh.shape] if isinstance(mesh, DeviceMesh) else mesh
        sizes = [*sizes] if isinstance(sizes, Sequence) else [sizes]
        if not sizes or not all(type(size) is int and size > 0 for size in sizes):
            raise OptionError(f"mesh={mesh!r} is not a DeviceMesh, a tuple of positive sizes or a device count.")
        if len(sizes) > MAX_AXES or math.prod(sizes) > MAX_DEVICES:
            raise OptionError(f"mesh={mesh!r} is past the limit of {MAX_AXES} axes and {MAX_DEVICES:,} devices.")
        if isinstance(mesh, Sequence | DeviceMesh):
            return [tuple(sizes)]
        count = sizes[0]
        if self.plan and math.prod(self.plan.mesh) == count:
            return [self.plan.mesh]
        if self.pins:
            raise OptionError(f"pins give one placement per axis, so they need the mesh's shape, such as ({count},).")
        if self.strategy == "auto" and self.batch == "local":
            sizes = [size for size in range(2, count) if count % size == 0 and size <= 8 * devices_per_host]
            return [(count,), *((count // size, size) for size in sizes)]  # a group is the last axis
        if self.strategy == "auto":
            hosts = [] if count % devices_per_host else [(count // devices_per_host, devices_per_host)]
            grids = [Options(name).shapes_for(count)[0] for name in ("2d", "2.5d")]
            pairs = factorizations(count, 2) if count <= 16 else []
            return [*dict.fromkeys(x for x in (*hosts, (count,), *grids, *pairs) if 1 not in x or len(x) == 1)]
        shapes = self.shapes_for(count)
        if not self._spans_grids(shapes[0]) and count > 1:
            raise OptionError(
                f"strategy={self.strategy!r} needs a grid, which {count} devices cannot form. Use a "
                f"product of two counts, or name a flat shape: {' or '.join(map(str, shapes))}."
            )
        return shapes[:1] if ROWS in self._named_roles else [x for x in shapes if 1 not in x][:6] or shapes[:1]

    @property
    def _named_roles(self) -> tuple[Role, ...]:
        return tuple(role for name in self.names for role in STRATEGIES[name])

    def _spans_grids(self, mesh: Shape) -> bool:
        return all(size > 1 for size, role in zip(mesh, self._named_roles, strict=True) if role in (ROWS, COLUMNS))

    def shapes_for(self, count: int) -> list[Shape]:
        """The meshes of `count` devices that the strategy fits: square grids first, then the most even."""
        grids = [axis for axis, role in enumerate(self._named_roles) if role is ROWS]

        def rank(mesh: Shape) -> tuple[Any, ...]:
            square = all(mesh[axis] == mesh[axis + 1] for axis in grids)
            return not self._spans_grids(mesh), not square, mesh.count(1), max(mesh), [-size for size in mesh]

        return sorted(factorizations(count, len(self._named_roles)), key=rank)

    def roles(self, mesh: Shape) -> tuple[Role, ...]:
        roles = self._named_roles
        repeats = isinstance(self.strategy, str) and len(roles) == 1  # one name serves for every axis
        if repeats and (self.strategy != "pipeline" or math.prod(mesh) == max(mesh)):
            return roles * len(mesh)
        if len(roles) != len(mesh):
            shapes = ", ".join(map(str, self.shapes_for(math.prod(mesh))[:6]))
            raise OptionError(
                f"strategy={self.strategy!r} takes {len(roles)} axes, but the mesh {mesh} has {len(mesh)}. For "
                f"{math.prod(mesh)} devices these shapes fit, the best first: {shapes}."
            )
        return roles

    def pinned(self, model: torch.nn.Module, mesh: Shape) -> dict[str, Layout]:
        """Each pinned parameter's layout, under the first of its names."""
        first_names = {id(parameter): name for name, parameter in model.named_parameters()}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        layouts: dict[str, Layout] = {}
        for pattern, placements in (self.pins or {}).items():
            matches = [name for name in parameters if fnmatch.fnmatchcase(name, pattern)]
            if not matches:
                near = difflib.get_close_matches(pattern, parameters, cutoff=0) or ["none"]
                raise OptionError(f"The pin {pattern!r} matches no parameter. The nearest names: {', '.join(near)}.")
            for name in matches:
                shape = tuple(parameters[name].shape)
                fits = isinstance(placements, Sequence) and len(placements) == len(mesh)
                layout = from_placements(tuple(placements), len(shape)) if fits else None
                if layout is None or PARTIAL in layout or not is_storable(layout, shape, mesh):
                    raise OptionError(
                        f"The pin {pattern!r}: {placements} cannot hold for {name}, of shape {shape}. It needs one "
                        f"Replicate() or Shard(dim) for each of the mesh's {len(mesh)} axes."
                    )
                if layouts.setdefault(first_names[id(parameters[name])], layout) != layout:
                    raise OptionError(
                        f"The pin {pattern!r} contradicts an earlier one on {name}, or on a weight tied to it."
                    )
        return layouts


def factorizations(count: int, num_axes: int) -> list[Shape]:
    if num_axes == 1:
        return [(count,)]
    sizes = [size for size in range(1, count + 1) if count % size == 0]
    return [(size, *rest) for size in sizes for rest in factorizations(count // size, num_axes - 1)]
