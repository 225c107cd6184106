"""Runs a rewritten graph on real tensors, and hands out its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar.layout import Layout, Shape, replicated, to_placements
from autopar.runtime.change import Move
from autopar.runtime.inputs import local_input
from autopar.runtime.outputs import Reader
from autopar.runtime.step import Step
from autopar.runtime.world import World


@dataclass(frozen=True)
class Result:
    name: str
    shape: Shape
    layout: Layout
    sharded: bool  # whether it leaves as a DTensor
    contiguous: bool


class Executor:
    def __init__(
        self,
        world: World,
        graph: Callable[..., Any],
        roles: Sequence[str],
        results: Sequence[Result],
        written: Sequence[int],
    ) -> None:
        """`roles` has each placeholder's role, and `written` the placeholders that get new values."""
        self._world, self._graph, self._roles, self._results, self._written = world, graph, roles, results, written
        whole = replicated(world.mesh)
        self._gathers = [Move.between(result.layout, whole, result.shape, world.mesh) for result in results]

    def run(self, step: Step, sources: Sequence[Tensor], reader: Reader) -> list[Tensor]:
        values = list(sources)
        for number, role in enumerate(self._roles):
            if role == "input" or (role == "state" and isinstance(values[number], DTensor)):
                values[number] = local_input(self._world, values[number])
        # The graph holds autocast's casts already.
        with torch.autocast(self._world.device.type, enabled=False):
            outputs = self._graph(step, *values)
        for number, new in zip(self._written, outputs[len(self._results) :], strict=False):
            old = sources[number]
            if isinstance(old, DTensor) or (old.requires_grad and old.is_leaf):
                _torch.local_tensor(old).data.copy_(new.detach())
            else:
                old.copy_(new)
        return [self._hand_out(*parts, reader) for parts in zip(outputs, self._results, self._gathers, strict=False)]

    def _hand_out(self, value: Tensor, result: Result, gather: Move, reader: Reader) -> Tensor:
        if result.sharded:
            stride = torch.empty(result.shape, device="meta").stride()
            mesh, placements = self._world.device_mesh, to_placements(result.layout)
            return DTensor.from_local(
                value.contiguous(), mesh, placements, shape=torch.Size(result.shape), stride=stride
            )
        if gather.forward.hops:
            return reader.defer(value, gather, result.name)
        return value.contiguous() if result.contiguous else value
