"""What autopar decided for one model on one mesh, and what it expects of a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.distributed.tensor import Placement
from torch.fx import GraphModule

from autopar.cost.dry_run import Collective, Usage
from autopar.cost.hardware import Hardware
from autopar.cost.optimizers import ADAMW
from autopar.errors import PlanError, listed
from autopar.ir.layout import Layout, Shape, to_placements
from autopar.ir.nodes import Outcome
from autopar.ir.sharded_graph import ShardedGraph
from autopar.search.solve import Accumulated
from autopar.search.stages import Stages


@dataclass(frozen=True)
class Unsplit:
    """An operator that every rank runs in full."""

    module: str
    operator: str
    reason: str
    flops: float
    input_bytes: int


_MEASURED_OVER_PREDICTED = {"cuda": (0.85, 1.15), "cpu": (0.95, 1.3)}


class Alternative(NamedTuple):
    """A named strategy on as many devices. Its mesh is empty where it has none."""

    strategy: str
    mesh: Shape
    step_seconds: float
    peak_bytes: int
    wire_bytes: int


class Method(NamedTuple):
    """A step's time with all operators of one kind run in one way, and all else free."""

    operators: str
    name: str
    step_seconds: float
    chosen: bool


class Work(NamedTuple):
    """What all ranks together do in a step. A plan of the first release does not say."""

    size: int = 0  # of the batch, padding included
    unit: str = "samples"  # or "tokens"
    flops: float = 0
    precision: str = ""  # of most of the products


class Code(NamedTuple):
    """What the passes have made of a plan."""

    module: GraphModule | None = None
    sharded_graphs: tuple[ShardedGraph, ...] = ()
    optimizations: tuple[Outcome, ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class PlanContents:
    """Figures are predictions for one step on the first rank, which has the largest share."""

    model: str
    mesh: Shape
    strategy: str | tuple[str, ...]
    hardware: Hardware
    step_seconds: float
    shapes: dict[str, Shape]
    stored: dict[str, Layout]
    computed: dict[str, Layout]
    regathered: tuple[str, ...]  # parameters that are freed after use, and gathered again for backward
    recomputed: tuple[tuple[str, bool], ...]  # blocks, and whether all of each or only its cheap operators
    memory_limit: int
    unsplit: tuple[Unsplit, ...]
    breaks: tuple[tuple[str, str], ...]  # modules that run in Python, on whole tensors, and why
    measure: Callable[[], Usage] = field(compare=False)
    stages: Stages | None = None
    # These take time, and so run only when they are asked for.
    decisions: Callable[[], dict[str, Any]] = dict
    compare: Callable[[], tuple[Alternative, ...]] = tuple
    unsplit_share: Callable[[], float] = float  # of a forward pass's FLOPs, those that every rank computes
    explainer: Callable[[str], str] | None = None
    generate: Callable[[], Code] = Code
    accumulation: int = 1  # the microbatches in which `train_step` runs the batch, without a pipeline
    accumulations: tuple[Accumulated, ...] = ()  # the counts that were weighed
    weigh_methods: Callable[[], tuple[Method, ...]] = tuple
    optimizer: str = ADAMW.name  # whose state and update the figures count
    work: Work = Work()  # noqa: RUF009

    @property
    def step_seconds_range(self) -> tuple[float, float]:
        """Most runs that predictions were compared with lie within it. See docs/predictions.md."""
        least, most = _MEASURED_OVER_PREDICTED[self.hardware.device]
        return least * self.step_seconds, most * self.step_seconds

    @property
    def throughput(self) -> float:
        """Tokens, or else samples, for each second and device."""
        return self.work.size / (self.step_seconds * math.prod(self.mesh) or math.inf)

    @property
    def mfu(self) -> float:
        """Model FLOPs utilization: against the data sheet's peak in 16 bits, or else the measured rate."""
        peak = self.hardware.peak_flops or max(self.hardware.flops, self.hardware.half_flops)
        return self.work.flops / (self.step_seconds * math.prod(self.mesh) * peak or math.inf)

    @functools.cached_property
    def _code(self) -> Code:
        return self.generate()

    @property
    def optimizations(self) -> tuple[Outcome, ...]:
        """What each has done, or why it did not apply."""
        return self._code.optimizations

    @property
    def sharded_graphs(self) -> tuple[ShardedGraph, ...]:
        """One, or one for each chunk of a pipeline. A loaded plan has none."""
        return self._code.sharded_graphs

    @property
    def module(self) -> GraphModule | None:
        return self._code.module

    @property
    def graph(self) -> GraphModule:
        """What this rank runs. Under a pipeline, its first chunk."""
        if self.module is None:
            raise PlanError("This plan carries no code. If it was loaded, pass it as plan= to make_plan.")
        return self.module

    @functools.cached_property
    def alternatives(self) -> tuple[Alternative, ...]:
        return self.compare()

    @functools.cached_property
    def methods(self) -> tuple[Method, ...]:
        """The ways to run attention, experts and linears beside collectives, where the plan has had a choice."""
        return self.weigh_methods()

    def require_fit(self, model: str, shapes: dict[str, Shape], mesh: Shape) -> None:
        pairs = {"mesh": (self.mesh, mesh), "model": (self.model, model)}
        differences = [f"the {what} is {a} in the plan and {b} here" for what, (a, b) in pairs.items() if a != b]
        differences += [
            f"{name} is {self.shapes.get(name, 'absent')} in the plan and {shapes.get(name, 'absent')} here"
            for name in self.shapes | shapes
            if self.shapes.get(name) != shapes.get(name)
        ]
        if differences:
            raise PlanError(f"The plan is for another model or mesh: {listed(differences, 5)}.")

    @functools.cached_property
    def usage(self) -> Usage:
        return self.measure()

    @property
    def layouts(self) -> dict[str, tuple[Placement, ...]]:
        """Each parameter's DTensor placements."""
        return {name: to_placements(layout) for name, layout in self.stored.items()}

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return self.usage.collectives

    @property
    def wire_bytes(self) -> int:
        return sum(collective.sent_bytes for collective in self.collectives)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes alive at the peak, by what they are for."""
        return self.usage.memory

    @property
    def peak_bytes(self) -> int:
        return self.usage.peak_bytes

    def __repr__(self) -> str:
        return f"<Plan for {self.model} on mesh {self.mesh}, strategy {self.strategy!r}>"
