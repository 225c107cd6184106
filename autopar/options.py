"""The options of `autoparallelize` and `make_plan`, checked."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from autopar.errors import OptionError
from autopar.layout import PARTIAL, Layout, Shape, from_placements, is_storable
from autopar.passes.strategies import ROLES, Role

MeshLike = DeviceMesh | Sequence[int] | int | None
_CHOICES = {"batch": ("global", "per_rank"), "outputs": ("auto", "full", "sharded"), "device": (None, "cpu", "cuda")}


@dataclass(frozen=True)
class Options:
    strategy: str | tuple[str, ...] = "auto"
    pins: Mapping[str, Sequence[Any]] | None = None
    device: str | None = None
    batch: str = "global"
    outputs: str = "auto"
    hardware: Any = None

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
        options = Options(**values)
        for name, choices in _CHOICES.items():
            if getattr(options, name) not in choices:
                raise OptionError(f"{name}={getattr(options, name)!r} is not one of {', '.join(map(repr, choices))}.")
        for name in options.names:
            if not isinstance(name, str) or name not in ROLES:
                raise OptionError(f"Unknown strategy {name!r}. The strategies are {', '.join(ROLES)}.")
        if options.pins is not None and not isinstance(options.pins, Mapping):
            raise OptionError('pins is a dict, such as {"*.weight": [Shard(0)]}.')
        return options

    @property
    def names(self) -> tuple[str, ...]:
        return self.strategy if isinstance(self.strategy, tuple) else (self.strategy,)

    def device_type(self, mesh: MeshLike) -> str:
        if isinstance(mesh, DeviceMesh):
            if self.device not in (None, mesh.device_type):
                raise OptionError(f"device={self.device!r} contradicts the mesh, which is on {mesh.device_type}.")
            return mesh.device_type
        return self.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def mesh_shape(self, mesh: MeshLike, world_size: int) -> Shape:
        if isinstance(mesh, DeviceMesh):
            return tuple(mesh.shape)
        sizes = [world_size] if mesh is None else list(mesh) if isinstance(mesh, Sequence) else [mesh]
        if not sizes or not all(type(size) is int and size > 0 for size in sizes):
            raise OptionError(f"mesh={mesh!r} is not a DeviceMesh, a tuple of positive sizes or a device count.")
        if isinstance(mesh, Sequence):
            return tuple(sizes)
        if self.pins:
            raise OptionError(
                f"pins give one placement per axis, so they need the mesh's shape, such as ({sizes[0]},)."
            )
        return _balanced(sizes[0], len(self.names))

    def roles(self, mesh: Shape) -> tuple[Role, ...]:
        names = self.names if isinstance(self.strategy, tuple) else self.names * len(mesh)
        if len(names) != len(mesh):
            raise OptionError(
                f"strategy={self.strategy!r} takes {len(names)} axes, but the mesh {mesh} has {len(mesh)}."
            )
        return tuple(ROLES[name] for name in names)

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


def _balanced(count: int, num_axes: int) -> Shape:
    if num_axes == 1:
        return (count,)
    last = max(size for size in range(1, math.floor(count ** (1 / num_axes) + 1e-9) + 1) if count % size == 0)
    return (*_balanced(count // last, num_axes - 1), last)
