"""What autopar decided for one model on one mesh, and what it expects of a step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import Placement
from torch.fx import Graph, GraphModule

from autopar.cost.dry_run import Collective, Usage
from autopar.cost.hardware import Hardware
from autopar.layout import Layout, Shape, to_placements
from autopar.passes.stages import Stages


@dataclass(frozen=True)
class Unsplit:
    """An operator that every rank runs in full."""

    module: str
    operator: str
    reason: str
    flops: float
    input_bytes: int


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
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
    graph: GraphModule
    measure: Callable[[], Usage] = field(compare=False)
    stages: Stages | None = None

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

    def __str__(self) -> str:
        from autopar.report.text import render

        return render(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.model} on mesh {self.mesh}, strategy {self.strategy!r}>"


def join(pieces: Sequence[Plan], rest: Plan) -> Plan:
    """The plan of a call that runs `pieces` one after another. `rest` has all that they do not say."""
    root, graph = torch.nn.Module(), Graph()
    for number, piece in enumerate(pieces):
        root.add_module(f"piece_{number}", piece.graph)
        graph.call_module(f"piece_{number}")
    graph.output(None)

    def measure() -> Usage:
        """Each piece's activations are still alive at the peak, but only one piece's buffers."""
        usages = [piece.usage for piece in (*pieces, rest)]
        memory = dict(rest.memory)
        for purpose in ("activations", "gathered weights", "backward buffers"):
            sizes = [usage.memory.get(purpose, 0) for usage in usages]
            memory[purpose] = max(sizes) if purpose == "backward buffers" else sum(sizes)
        collectives = tuple(each for usage in usages for each in usage.collectives)
        return Usage(collectives, {what: size for what, size in memory.items() if size}, sum(memory.values()))

    return dataclasses.replace(
        rest,
        step_seconds=sum(piece.step_seconds for piece in pieces),
        computed=rest.computed | {name: layout for piece in pieces for name, layout in piece.computed.items()},
        regathered=tuple(name for piece in pieces for name in piece.regathered),
        recomputed=tuple(block for piece in pieces for block in piece.recomputed),
        unsplit=tuple(each for piece in pieces for each in piece.unsplit),
        graph=GraphModule(root, graph, rest.model),
        measure=measure,
    )
