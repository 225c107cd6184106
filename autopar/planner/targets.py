"""Makes the Target that the planner's functions take, and its variants."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

import torch
from torch.nn import Module

from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import OPTIMIZERS
from autopar.ir.layout import REPLICATED, Layout, Shape, Split
from autopar.planner.options import Options
from autopar.plans.plan import Plan
from autopar.search.strategies import Role
from autopar.search.target import Target

_NO_LIMIT = 1 << 62


class CallKind(enum.Enum):
    """What a graph is planned for. Only `train_step` can run microbatches."""

    CALL = enum.auto()  # a plain call of the model
    TRAIN_STEP = enum.auto()
    EXAMPLE = enum.auto()  # ahead of the first call, which may be either of those
    SUBGRAPH = enum.auto()  # a part of a module that runs in Python

    @property
    def may_use_microbatches(self) -> bool:
        return self in (CallKind.TRAIN_STEP, CallKind.EXAMPLE)


def make_target(
    model: Module, meshes: Sequence[Shape], options: Options, hardware: Hardware, device: torch.device
) -> Target:
    """It is on the first of `meshes`, until a search has chosen one."""
    name, mesh = type(model).__name__, meshes[0]
    roles, pins = options.roles(mesh), options.pinned(model, mesh)
    if options.plan:
        options.plan.require_fit(name, {key: tuple(p.shape) for key, p in model.named_parameters()}, mesh)
    return Target(
        model_name=name,
        meshes=tuple(meshes),
        mesh=mesh,
        profile=hardware,
        hardware=hardware.as_torch_is_set(),
        device=device,
        strategy=options.strategy,
        roles=roles,
        pins=pins,
        memory_limit=hardware.usable_memory if options.memory_limit is None else options.memory_limit,
        recompute=options.recompute,
        offload=options.offloads_weights,
        compile=options.compile,
        microbatches=options.microbatches,
        accumulation=options.accumulation,
        optimizer=OPTIMIZERS[options.optimizer],
        offloads_activations=options.offloads_activations,
        host_memory_limit=hardware.usable_host_memory(math.prod(mesh)),
        follows_marks=options.memory_limit is None or options.recompute != "auto",
    )


def as_torch_is_set(target: Target) -> Target:
    """A script may allow TF32 at any time."""
    return dataclasses.replace(target, hardware=target.profile.as_torch_is_set())


def on_mesh(target: Target, mesh: Shape) -> Target:
    return dataclasses.replace(target, meshes=(mesh,), mesh=mesh, roles=Options(target.strategy).roles(mesh))


def unconstrained(target: Target, strategy: str, mesh: Shape) -> Target:
    """For weighing what the user has not asked for: no pins and no memory limit."""
    return on_mesh(dataclasses.replace(target, strategy=strategy, pins={}, memory_limit=_NO_LIMIT), mesh)


def split_by_rows(roles: Sequence[Role], shape: Sequence[int]) -> Layout:
    """Sharded along the first dimension that is longer than one, on each axis whose role shards weights."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    return tuple(Split(dims[0]) if dims and role.storage != "whole" else REPLICATED for role in roles)


def first_layout(target: Target, saved: Plan | None, name: str, shape: Sequence[int]) -> Layout:
    """How a parameter is stored until there is a plan."""
    return (saved and saved.stored[name]) or target.pins.get(name) or split_by_rows(target.roles, shape)
