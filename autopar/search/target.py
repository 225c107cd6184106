"""What a plan is made for, and what it has to respect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import ADAMW, Optimizer
from autopar.ir.graph import type_of
from autopar.ir.layout import REPLICATED, VARYING, Layout, Shape, gradient_layout, replicated
from autopar.ir.operators import OpSharding
from autopar.search.exits import Exit
from autopar.search.strategies import Role


@dataclass(frozen=True)
class Target:
    """What a plan is made for: the mesh, the hardware and the user's options."""

    model_name: str
    meshes: tuple[Shape, ...]  # those that the search may still choose from
    mesh: Shape
    profile: Hardware  # as given or measured
    hardware: Hardware  # with the rate of TF32, if the script allows that
    device: torch.device  # where graphs are traced and run
    strategy: str | tuple[str, ...]
    roles: tuple[Role, ...]
    pins: Mapping[str, Layout]
    memory_limit: int
    recompute: bool | str
    offload: bool
    compile: bool
    microbatches: int | None
    accumulation: int | str | None = None
    optimizer: Optimizer = ADAMW
    offloads_activations: bool = False
    host_memory_limit: float = 0
    follows_marks: bool = True  # a region that the model marks is recomputed, whether or not memory is short
    # With batch="local", a graph is planned for one rank or one group, and the data-parallel axes are not on its mesh.
    counts_weights: bool = True  # not if they are sharded along those axes. Their memory is then left out of the limit.
    refetches_weights: bool = False  # each is gathered along those axes for each use, as under ZeRO-3
    calls_in_flight: int = 1  # the group's ranks each make a call before the first one's backward pass
    balances_tokens: bool = False  # the ranks along those axes may compute one another's sequences

    @property
    def resting_is_elsewhere(self) -> bool:
        """Whether weights, gradients and optimizer state take none of the memory that the limit is for."""
        return not self.counts_weights or (self.offload and self.hardware.device != "cpu")

    @property
    def strategies(self) -> tuple[str, ...]:
        return self.strategy if isinstance(self.strategy, tuple) else (self.strategy,)

    def constraints(self, exits: Sequence[Exit], stored: Mapping[str, Layout]) -> Constraints:
        return Constraints(
            self.mesh,
            self.roles,
            exits,
            self.pins,
            stored,
            self.recompute,
            self.offload,
            compile=self.compile,
            optimizer=self.optimizer,
            resting_is_elsewhere=self.resting_is_elsewhere,
            refetches_weights=self.offload or self.refetches_weights,
            offloads_activations=self.offloads_activations and self.hardware.device != "cpu",
            host_memory_limit=self.host_memory_limit,
            follows_marks=self.follows_marks,
        )


@dataclass(frozen=True)
class Constraints:
    """What one search is held to. For a pipeline the mesh is one stage's, with the microbatches in front."""

    mesh: Shape
    roles: tuple[Role, ...]
    exits: Sequence[Exit]  # per result
    pins: Mapping[str, Layout] = field(default_factory=dict)
    stored: Mapping[str, Layout] = field(default_factory=dict)  # parameters that an earlier plan has placed
    recompute: bool | str = "auto"
    offload: bool = False
    # In a pipeline, the first axis is the microbatches, which follow one another in time and cannot communicate.
    num_stages: int = 0
    by_microbatch: Mapping[Node, OpSharding] | None = None  # what that axis does by itself, once that is settled
    compile: bool = False
    optimizer: Optimizer = ADAMW
    resting_is_elsewhere: bool = False
    refetches_weights: bool = False  # from the host or from other ranks, also those that no axis of this mesh splits
    offloads_activations: bool = False
    host_memory_limit: float = 0
    follows_marks: bool = True

    @property
    def repeats(self) -> int:
        return self.mesh[0] if self.num_stages else 1

    def arrival(self, placeholder: Node, stored: Layout | None = None) -> Layout:
        """A placeholder's layout. Its gradient adds up over the microbatches."""
        if not self.num_stages:
            return stored or placeholder.meta.get("layout") or replicated(self.mesh)
        rest = (stored or replicated(self.mesh))[1:]
        return VARYING if type_of(placeholder).requires_grad and self.repeats > 1 else REPLICATED, *rest

    def replica_axes(self, stored: Layout, computed: Layout) -> tuple[int, ...]:
        """The axes of ranks on which each holds a whole weight, and computes its whole gradient."""
        layouts = stored, gradient_layout(computed)
        axes = range(bool(self.num_stages), len(self.mesh))
        return tuple(axis for axis in axes if self.mesh[axis] > 1 and all(x[axis] == REPLICATED for x in layouts))

    @property
    def may_regather(self) -> bool:
        return any(role.is_open for role in self.roles)

    @property
    def asks_for_savings(self) -> bool:
        return self.recompute is True or self.refetches_weights or any(role.regathers for role in self.roles)
