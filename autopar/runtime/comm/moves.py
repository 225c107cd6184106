"""Moves tensors to and from single ranks. A `Transfer` cannot: it changes layouts along whole axes of one mesh."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar.ir.layout import (
    REPLICATED,
    Indices,
    Layout,
    Shape,
    as_array,
    cuts,
    held,
    intersect,
    is_elsewhere,
    local_shape,
    owner_of,
    runs,
)
from autopar.runtime.comm.collectives import Group, Pending

Box = tuple[slice, ...]  # of a rank's shard


class MeshLayout(NamedTuple):
    """A layout, on the ranks arranged as `mesh`."""

    layout: Layout
    mesh: Shape

    def coordinate(self, rank: int) -> Shape:
        return tuple(map(int, np.unravel_index(rank, self.mesh)))

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        return local_shape(self.layout, shape, self.mesh, self.coordinate(rank))

    @property
    def is_whole(self) -> bool:
        return all(size == 1 or each == REPLICATED for each, size in zip(self.layout, self.mesh, strict=True))


class TensorMove(NamedTuple):
    """`part` is this rank's shard, at `source`, of a tensor of `shape`."""

    part: Tensor
    shape: Shape
    source: MeshLayout
    target: MeshLayout


@functools.lru_cache(maxsize=1 << 12)
def holders(place: MeshLayout, shape: Shape) -> dict[int, list[Indices]]:
    """The indices of the whole tensor, for each rank that holds any."""
    state, coordinates = cuts(place.layout, shape, place.mesh), itertools.product(*map(range, place.mesh))
    present = ((rank, at) for rank, at in enumerate(coordinates) if not is_elsewhere(place.layout, at))
    shards = {rank: held(state, shape, place.mesh, at) for rank, at in present}
    return {rank: indices for rank, indices in shards.items() if all(map(len, indices))}


def _common_boxes(own: Sequence[Indices], other: Sequence[Indices]) -> list[Box]:
    """Where in a rank's own shard the elements lie that another shard has too."""

    def slices(mine: Indices, theirs: Indices) -> list[slice]:
        common = runs(intersect(mine, theirs))
        starts = np.searchsorted(as_array(mine), [first for first, _, _ in common]).tolist()
        return [slice(start, start + length) for start, (_, _, length) in zip(starts, common, strict=True)]

    return [*itertools.product(*map(slices, own, other))]


@functools.lru_cache(maxsize=1 << 12)
def _route(shape: Shape, source: MeshLayout, target: MeshLayout, rank: int) -> tuple[list[tuple[int, Box]], ...]:
    """What this rank sends, and what it receives. Of the replicas of a shard, the one in line with a rank serves it."""
    copied = [axis for axis, placement in enumerate(source.layout) if placement == REPLICATED]

    def boxes(own: list[Indices] | None, peers: dict[int, list[Indices]]) -> list[tuple[int, Box]]:
        if own is None:
            return []
        here = source.coordinate(rank)
        in_line = (peer for peer in peers if all(source.coordinate(peer)[axis] == here[axis] for axis in copied))
        return [(peer, box) for peer in in_line for box in _common_boxes(own, peers[peer])]

    before, after = holders(source, shape), holders(target, shape)
    return boxes(before.get(rank), after), boxes(after.get(rank), before)


class Moving:
    """Several moves in flight, as one batch of sends and receives. All ranks of `group` begin the same ones."""

    def __init__(self, group: Group, moves: Sequence[TensorMove]) -> None:
        self._group = group
        self._devices = [move.part.device for move in moves]
        self._going: list[tuple[int, Tensor]] = []
        self._coming: list[tuple[int, Tensor]] = []
        self._copies: list[tuple[Tensor, Tensor]] = []  # from a buffer, into a box that is not contiguous
        self._pending: list[Pending] = []
        self._results = [*map(self._begin, moves)]
        if self._going or self._coming:
            self._pending.append(group.point_to_point("send", self._going, self._coming))

    def _begin(self, move: TensorMove) -> Tensor:
        group, (part, shape, source, target) = self._group, move
        if source == target or (source.is_whole and target.is_whole):
            return part
        if target.is_whole and len(source.mesh) == 1 and (owner := owner_of(source.layout)):
            is_root, device = owner[1] == group.index, group.network.device
            whole = part.to(device).contiguous() if is_root else part.new_empty(shape, device=device)
            self._pending.append(group.broadcast(whole.view(-1), owner[1]))
            return whole
        sends, receives = _route(shape, source, target, group.index)
        if source.is_whole and len(sends) == 1:
            return part[sends[0][1]]
        return self._assemble(move, sends, receives)

    def _assemble(
        self, move: TensorMove, sends: Sequence[tuple[int, Box]], receives: Sequence[tuple[int, Box]]
    ) -> Tensor:
        rank, device = self._group.index, self._group.network.device
        result = move.part.new_empty(move.target.local_shape(move.shape, rank), device=device)
        kept = (move.part[box] for peer, box in sends if peer == rank)
        self._going += [(peer, move.part[box].to(device).contiguous()) for peer, box in sends if peer != rank]
        for peer, box in receives:
            view = result[box]
            if peer == rank:
                view.copy_(next(kept))
            elif view.is_contiguous():
                self._coming.append((peer, view))
            else:
                buffer = torch.empty_like(view, memory_format=torch.contiguous_format)
                self._coming.append((peer, buffer))
                self._copies.append((view, buffer))
        return result

    def wait(self) -> list[Tensor]:
        """Each tensor's shard at its target. It may share memory with the one at its source."""
        for pending in self._pending:
            pending.wait()
        for view, buffer in self._copies:
            view.copy_(buffer)
        return [x.to(device) for x, device in zip(self._results, self._devices, strict=True)]
