"""Moves values between layouts, outside autograd. Tensors that take the same steps share their collectives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from autopar.layout import Cuts, Indices, Layout, Shape, as_array, cuts, held, intersect
from autopar.route import LOCAL_KINDS, Hop, route
from autopar.runtime.collectives import Group, Network

T = TypeVar("T")
# Yields once a collective is on its way, and returns the moved tensors.
Flight = Generator[None, None, list[Tensor]]


class Piece:
    """The part of a local tensor that holds the given indices of the whole."""

    def __init__(self, part: list[Indices], within: list[Indices]) -> None:
        self.shape = tuple(map(len, part))
        self.numel = math.prod(self.shape)
        self.ranges: list[tuple[int, int, int]] = []
        self._scattered: dict[int, np.ndarray] = {}
        self._on_device: dict[torch.device, dict[int, Tensor]] = {}
        for dim, (some, every) in enumerate(zip(part, within, strict=True)):
            if len(some) == len(every):
                continue
            if len(some) == 0:
                self.ranges.append((dim, 0, 0))
            elif isinstance(some, range) and isinstance(every, range):
                self.ranges.append((dim, some.start - every.start, len(some)))
            elif (at := np.searchsorted(as_array(every), as_array(some)))[-1] - at[0] == len(at) - 1:
                self.ranges.append((dim, int(at[0]), len(at)))
            else:
                self._scattered[dim] = at
        # Where the piece starts in the flat tensor, if it is one run of it.
        self.offset: int | None = None
        if not self._scattered and all(math.prod(self.shape[:dim]) == 1 for dim, _, _ in self.ranges):
            sizes = list(map(len, within))
            self.offset = sum(start * math.prod(sizes[dim + 1 :]) for dim, start, _ in self.ranges)

    def _indices(self, x: Tensor) -> dict[int, Tensor]:
        if x.device in self._on_device:
            return self._on_device[x.device]
        indices = {dim: torch.from_numpy(at).to(x.device) for dim, at in self._scattered.items()}
        if type(x) is Tensor:
            self._on_device[x.device] = indices
        return indices

    def take(self, x: Tensor) -> Tensor:
        for dim, start, length in self.ranges:
            x = x.narrow(dim, start, length)
        for dim, index in self._indices(x).items():
            x = x.index_select(dim, index)
        return x

    def put(self, x: Tensor, value: Tensor) -> None:
        for dim, start, length in self.ranges:
            x = x.narrow(dim, start, length)
        indices = self._indices(x)
        if not indices:
            x.copy_(value)
        elif len(indices) == 1:
            x.index_copy_(*next(iter(indices.items())), value)
        else:
            grid = [index.view(-1, *[1] * (len(indices) - 1 - i)) for i, index in enumerate(indices.values())]
            front = tuple(range(len(indices)))
            x.movedim(tuple(indices), front).index_put_(tuple(grid), value.movedim(tuple(indices), front))


@dataclass(frozen=True)
class Leg:
    """One tensor's part in one hop: what goes to each peer, and where what comes from each peer belongs."""

    shape: Shape
    sends: tuple[Piece, ...]
    receives: tuple[Piece, ...]


@functools.lru_cache(maxsize=4096)
def _leg(hop: Hop, shape: Shape, mesh: Shape, me: Shape) -> Leg:
    def overlap(sender: Shape, receiver: Shape) -> list[Indices]:
        return list(map(intersect, held(hop.before, shape, mesh, sender), held(hop.after, shape, mesh, receiver)))

    axis = hop.axes[0]
    local = hop.kind in LOCAL_KINDS or hop.kind == "all_reduce"
    peers = [me] if local else [(*me[:axis], at, *me[axis + 1 :]) for at in range(mesh[axis])]
    before, after = held(hop.before, shape, mesh, me), held(hop.after, shape, mesh, me)
    return Leg(
        tuple(map(len, after)),
        tuple(Piece(overlap(me, peer), before) for peer in peers),
        tuple(Piece(overlap(peer, me), after) for peer in peers),
    )


def _in_order(pieces: Sequence[Piece]) -> bool:
    """Whether the pieces, one after another, are the flat tensor."""
    position = 0
    for piece in pieces:
        if piece.numel and piece.offset != position:
            return False
        position += piece.numel
    return True


def _pack(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0].contiguous().view(-1)
    flat = parts[0].new_empty(sum(part.numel() for part in parts))
    for part, room in zip(parts, flat.split_with_sizes([part.numel() for part in parts]), strict=True):
        room.view(part.shape).copy_(part)
    return flat


def _pack_by_peer(xs: Sequence[Tensor], legs: Sequence[Leg]) -> Tensor:
    if len(xs) == 1 and _in_order(legs[0].sends):
        return _pack(xs)
    return _pack(
        [leg.sends[peer].take(x) for peer in range(len(legs[0].sends)) for x, leg in zip(xs, legs, strict=True)]
    )


def _unpack(flat: Tensor, legs: Sequence[Leg]) -> list[Tensor]:
    parts = flat.split_with_sizes([math.prod(leg.shape) for leg in legs])
    return [part.view(leg.shape) for part, leg in zip(parts, legs, strict=True)]


def _unpack_by_peer(flat: Tensor, legs: Sequence[Leg]) -> list[Tensor]:
    if len(legs) == 1 and _in_order(legs[0].receives):
        return _unpack(flat, legs)
    results = [flat.new_empty(leg.shape) for leg in legs]
    places = [
        (x, leg.receives[peer]) for peer in range(len(legs[0].receives)) for x, leg in zip(results, legs, strict=True)
    ]
    for (x, piece), part in zip(places, flat.split_with_sizes([piece.numel for _, piece in places]), strict=True):
        piece.put(x, part.view(piece.shape))
    return results


def _start(
    kind: str, group: Group, xs: Sequence[Tensor], legs: Sequence[Leg], owned: bool
) -> tuple[Any, Callable[..., Any]]:
    if kind == "all_reduce":
        return group.all_reduce(_pack(xs), owned or len(xs) > 1), _unpack
    sends = [sum(leg.sends[peer].numel for leg in legs) for peer in range(group.size)]
    receives = [sum(leg.receives[peer].numel for leg in legs) for peer in range(group.size)]
    if kind == "all_gather":
        return group.all_gather(_pack(xs), receives), _unpack_by_peer
    if kind == "reduce_scatter":
        return group.reduce_scatter(_pack_by_peer(xs, legs), sends), _unpack
    return group.all_to_all(_pack_by_peer(xs, legs), sends, receives), _unpack_by_peer


def _locally(kind: str, first: bool, x: Tensor, leg: Leg) -> Tensor:
    if kind == "slice":
        return leg.sends[0].take(x).clone(memory_format=torch.contiguous_format)
    if kind == "mask":
        return x if first else torch.zeros_like(x)
    result = x.new_zeros(leg.shape)
    leg.receives[0].put(result, x)
    return result


@dataclass(frozen=True)
class Transfer:
    """The way of one tensor of this whole shape between two layouts."""

    hops: tuple[Hop, ...]
    shape: Shape

    @staticmethod
    def between(source: Layout, target: Layout, shape: Shape, mesh: Shape) -> Transfer:
        return Transfer.of_cuts(cuts(source, shape, mesh), cuts(target, shape, mesh), shape)

    @staticmethod
    def of_cuts(source: Cuts, target: Cuts, shape: Shape) -> Transfer:
        return Transfer(route(source, target), shape)

    @property
    def steps(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        return tuple((hop.kind, hop.axes) for hop in self.hops)

    @property
    def communicates(self) -> bool:
        return any(hop.kind not in LOCAL_KINDS for hop in self.hops)

    def __call__(self, network: Network, x: Tensor, label: str = "") -> Tensor:
        return land(fly(network, [self], [x], label))[0]


def fly(network: Network, transfers: Sequence[Transfer], xs: list[Tensor], label: str, owned: bool = False) -> Flight:
    """Move `xs`, whose transfers have the same steps. `owned` tensors may be overwritten."""
    for number, (kind, axes) in enumerate(transfers[0].steps):
        legs = [_leg(t.hops[number], t.shape, network.mesh, network.coordinate) for t in transfers]
        if kind in LOCAL_KINDS:
            xs = [_locally(kind, network.coordinate[axes[0]] == 0, x, leg) for x, leg in zip(xs, legs, strict=True)]
        else:
            pending, unpack = _start(kind, network.group(axes, label), xs, legs, owned)
            del xs
            yield
            xs, owned = unpack(pending.wait(), legs), True
            del pending
    return xs


def land(flight: Generator[None, None, T]) -> T:
    """Run a flight to its end."""
    while True:
        try:
            next(flight)
        except StopIteration as stop:
            return stop.value
