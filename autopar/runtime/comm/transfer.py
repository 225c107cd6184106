"""Reshards values between layouts, outside autograd. Tensors that take the same steps share their collectives."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Indices, Layout, Shape, as_array, cuts, held, intersect
from autopar.ir.route import LOCAL_KINDS, SUM_KINDS, Hop, communicates, route
from autopar.runtime.comm.collectives import Communicator, Group, Pending
from autopar.runtime.comm.sparse import move_sparse

# Among sends and receives, a tensor of this size costs less as a message of its own than as a copy into a shared one.
_ALONE_ELEMENTS = 1 << 19


class Slice:
    """The part of a local tensor that holds the given indices of the whole."""

    def __init__(self, part: list[Indices], within: list[Indices]) -> None:
        self.shape = tuple(map(len, part))
        self.numel = math.prod(self.shape)
        self.ranges: list[tuple[int, int, int]] = []
        self.scattered: dict[int, np.ndarray] = {}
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
                self.scattered[dim] = at
        # Where the slice starts in the flat tensor, if it is one run of it.
        self.offset: int | None = None
        if not self.scattered and all(math.prod(self.shape[:dim]) == 1 for dim, _, _ in self.ranges):
            sizes = list(map(len, within))
            self.offset = sum(start * math.prod(sizes[dim + 1 :]) for dim, start, _ in self.ranges)

    def _indices(self, x: Tensor) -> dict[int, Tensor]:
        if type(x) is Tensor and x.device in self._on_device:
            return self._on_device[x.device]
        indices = {dim: torch.from_numpy(at).to(x.device, non_blocking=True) for dim, at in self.scattered.items()}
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


class Side:
    """The slices that a rank sends in one hop, or those that it receives: one for each peer."""

    def __init__(self, slices: Sequence[Slice]) -> None:
        self.slices, self.counts = slices, [each.numel for each in slices]
        # Whether the slices, one after another, are the flat tensor.
        starts = zip(slices, itertools.accumulate(self.counts, initial=0), strict=False)
        self.in_order = all(each.offset == start for each, start in starts if each.numel)
        # The dimension, if any, that consists of blocks in each of which the slices are equal, consecutive runs.
        self.even_dim: Any = None
        self._num_blocks = 1
        if slices[0].ranges and slices[0].numel:
            dim, _, length = slices[0].ranges[0]
            if all(not x.scattered and x.ranges == [(dim, at * length, length)] for at, x in enumerate(slices)):
                self.even_dim = dim
        elif len(slices[0].scattered) == 1:
            self._find_blocks(*slices[0].scattered)
        self.is_even_rows = self.in_order and self.even_dim is not None  # as ZeRO's shards mostly are

    def _find_blocks(self, dim: int) -> None:
        first = self.slices[0].scattered[dim]
        length = int(np.argmax(np.diff(first) > 1)) + 1
        if len(first) % length or any(x.ranges or x.scattered.keys() != {dim} for x in self.slices):
            return
        expected = np.arange(len(first) * len(self.slices)).reshape(-1, len(self.slices), length)
        if all(np.array_equal(x.scattered[dim], expected[:, at].ravel()) for at, x in enumerate(self.slices)):
            self.even_dim, self._num_blocks = dim, len(expected)

    def by_peer(self, x: Tensor) -> Tensor:
        """Given an `even_dim`: a view of the local tensor, whose first dimension picks a peer's slice."""
        return x.unflatten(self.even_dim, (self._num_blocks, len(self.slices), -1)).movedim(self.even_dim + 1, 0)


class Leg(NamedTuple):
    """One tensor's part in one hop: what goes to each peer, and where what comes from each peer belongs."""

    shape: Shape  # of the local tensor after the hop
    sends: Side
    receives: Side


@functools.lru_cache(maxsize=4096)
def _leg(hop: Hop, shape: Shape, mesh: Shape, me: Shape) -> Leg:
    def overlap(sender: Shape, receiver: Shape) -> list[Indices]:
        return list(map(intersect, held(hop.before, shape, mesh, sender), held(hop.after, shape, mesh, receiver)))

    axis = hop.axes[0]
    local = hop.kind in LOCAL_KINDS or hop.kind == "all_reduce"
    peers = [me] if local else [(*me[:axis], at, *me[axis + 1 :]) for at in range(mesh[axis])]
    before, after = held(hop.before, shape, mesh, me), held(hop.after, shape, mesh, me)
    sends = Side([Slice(overlap(me, peer), before) for peer in peers])
    receives = Side([Slice(overlap(peer, me), after) for peer in peers])
    return Leg(tuple(map(len, after)), sends, receives)


def _pack(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0].ravel()
    return _torch.flatten_all(parts)


def _pack_by_peer(xs: Sequence[Tensor], legs: Sequence[Leg]) -> Tensor:
    if len(xs) == 1 and legs[0].sends.in_order:
        return _pack(xs)
    if isinstance(xs[0], _torch.FakeTensor):  # a dry run has nothing to copy
        return xs[0].new_empty(sum(sum(leg.sends.counts) for leg in legs))
    num_peers = len(legs[0].sends.slices)
    if all(leg.sends.is_even_rows and x.is_contiguous() for x, leg in zip(xs, legs, strict=True)):
        return torch.cat([x.view(num_peers, -1) for x in xs], 1).view(-1)
    if all(leg.sends.even_dim is not None for leg in legs):
        flat = xs[0].new_empty(num_peers, sum(leg.sends.counts[0] for leg in legs))
        for x, leg, room in zip(xs, legs, flat.split([leg.sends.counts[0] for leg in legs], 1), strict=True):
            room.view((source := leg.sends.by_peer(x)).shape).copy_(source)
        return flat.view(-1)
    parts = [leg.sends.slices[peer].take(x) for peer in range(num_peers) for x, leg in zip(xs, legs, strict=True)]
    flat = parts[0].new_empty(sum(part.numel() for part in parts))
    for part, room in zip(parts, flat.split_with_sizes([part.numel() for part in parts]), strict=True):
        room.view(part.shape).copy_(part)
    return flat


def _unpack(flat: Tensor, legs: Sequence[Leg]) -> list[Tensor]:
    if len(legs) == 1:
        return [flat.view(legs[0].shape)]
    parts = flat.split_with_sizes([math.prod(leg.shape) for leg in legs])
    return [part if len(leg.shape) == 1 else part.view(leg.shape) for part, leg in zip(parts, legs, strict=True)]


def _unpack_by_peer(flat: Tensor, legs: Sequence[Leg]) -> list[Tensor]:
    if len(legs) == 1 and legs[0].receives.in_order:
        return _unpack(flat, legs)
    if isinstance(flat, _torch.FakeTensor):
        return [flat.new_empty(leg.shape) for leg in legs]
    num_peers = len(legs[0].receives.slices)
    if all(leg.receives.is_even_rows for leg in legs):
        counts = [leg.receives.counts[0] for leg in legs]
        wholes = torch.ops.aten.split_with_sizes_copy.default(flat.view(num_peers, -1), counts, 1)
        return [x.view(leg.shape) for x, leg in zip(wholes, legs, strict=True)]
    if all(leg.receives.even_dim is not None for leg in legs):
        results = [flat.new_empty(leg.shape) for leg in legs]
        rooms = flat.view(num_peers, -1).split([leg.receives.counts[0] for leg in legs], 1)
        for x, leg, room in zip(results, legs, rooms, strict=True):
            (place := leg.receives.by_peer(x)).copy_(room.view(place.shape))
        return results
    parts = flat.split_with_sizes([leg.receives.counts[peer] for peer in range(num_peers) for leg in legs])
    results = []
    for number, leg in enumerate(legs):
        if leg.receives.in_order:
            results.append(torch.cat(parts[number :: len(legs)]).view(leg.shape))
        else:
            results.append(flat.new_empty(leg.shape))
            for each, part in zip(leg.receives.slices, parts[number :: len(legs)], strict=True):
                each.put(results[-1], part.view(each.shape))
    return results


def _start(kind: str, group: Group, xs: Sequence[Tensor], legs: Sequence[Leg], owned: bool, divisor: int) -> Pending:
    if kind == "all_reduce":
        flat, owned = _pack(xs), owned or len(xs) > 1
        if divisor > 1:
            flat, owned = flat.div_(divisor) if owned else flat / divisor, True
        return group.all_reduce(flat, owned)
    sends, receives = legs[0].sends.counts, legs[0].receives.counts
    if len(legs) > 1:
        sends = [*map(sum, zip(*(leg.sends.counts for leg in legs), strict=True))]
        receives = [*map(sum, zip(*(leg.receives.counts for leg in legs), strict=True))]
    if kind == "all_gather" and len(xs) > 1:
        return group.all_gather_joined([x.detach().reshape(-1) for x in xs], receives)
    if kind == "all_gather":
        return group.all_gather(_pack(xs), receives)
    if kind == "reduce_scatter":
        return group.reduce_scatter(_pack_by_peer(xs, legs), sends)
    return group.all_to_all(_pack_by_peer(xs, legs), sends, receives)


def _locally(kind: str, first: bool, x: Tensor, leg: Leg) -> Tensor:
    if kind == "slice":
        return leg.sends.slices[0].take(x).clone(memory_format=torch.contiguous_format)
    if kind == "mask":
        return x if first else torch.zeros_like(x)
    result = x.new_zeros(leg.shape)
    leg.receives.slices[0].put(result, x)
    return result


@dataclass(frozen=True)
class Transfer:
    """The hops that reshard one tensor of this global shape from one layout to another."""

    hops: tuple[Hop, ...]
    shape: Shape
    _legs: dict[Shape, list[Leg]] = field(default_factory=dict, compare=False, repr=False)

    def legs(self, network: Communicator) -> list[Leg]:
        me = network.coordinate
        if me not in self._legs:
            self._legs[me] = [_leg(hop, self.shape, network.mesh, me) for hop in self.hops]
        return self._legs[me]

    @staticmethod
    def between(source: Layout, target: Layout, shape: Shape, mesh: Shape) -> Transfer:
        return Transfer(route(cuts(source, shape, mesh), cuts(target, shape, mesh)), shape)

    @functools.cached_property
    def steps(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        return tuple((hop.kind, hop.axes) for hop in self.hops)

    @functools.cached_property
    def communicates(self) -> bool:
        return communicates(self.hops)

    @functools.cached_property
    def begins_with_all_reduce(self) -> bool:
        return bool(self.hops) and self.hops[0].kind == "all_reduce"

    def __call__(self, network: Communicator, x: Tensor, label: str = "") -> Tensor:
        return PendingTransfer(network, [self], [x], label).wait()[0]


class PendingTransfer:
    """Tensors in flight, whose transfers have the same steps. Making one starts the first collective."""

    def __init__(
        self,
        network: Communicator,
        transfers: Sequence[Transfer],
        xs: list[Tensor],
        label: str,
        owned: bool = False,
        divisor: int = 1,
    ) -> None:
        """`owned` tensors may be overwritten. Dense ones that begin with an all-reduce are divided before it."""
        self._sparse: dict[int, Tensor] = {}
        if sparse := [number for number, x in enumerate(xs) if x.is_sparse]:
            ways = [(transfers[number].hops, transfers[number].shape, xs[number]) for number in sparse]
            self._sparse = dict(zip(sparse, move_sparse(network, ways, label), strict=True))
            transfers = [each for number, each in enumerate(transfers) if number not in sparse]
            xs = [x for x in xs if not x.is_sparse]
        xs = [x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x for x in xs]
        self._network, self._label, self._xs, self._owned = network, label, xs, owned
        self._hops = zip(transfers[0].steps if xs else (), *(each.legs(network) for each in transfers), strict=True)
        self._pending: list[tuple[list[int], list[Leg], Pending]] = []
        self._packs = [[0]]  # the tensors that share each collective
        if len(xs) > 1:
            alone = [network.direct and math.prod(each.shape) >= _ALONE_ELEMENTS for each in transfers]
            self._packs = [[number] for number, large in enumerate(alone) if large]
            if not all(alone):
                self._packs.append([number for number, large in enumerate(alone) if not large])
        self._advance(divisor if xs and transfers[0].begins_with_all_reduce else 1)

    def _advance(self, divisor: int = 1) -> None:
        """Take the local hops up to the next collective, and start that."""
        for (kind, axes), *legs in self._hops:
            if kind in LOCAL_KINDS:
                first = self._network.coordinate[axes[0]] == 0
                self._xs = [_locally(kind, first, x, leg) for x, leg in zip(self._xs, legs, strict=True)]
                continue
            group = self._network.group(axes, self._label)
            for pack in self._packs:
                xs, own = [self._xs[number] for number in pack], [legs[number] for number in pack]
                self._pending.append((pack, own, _start(kind, group, xs, own, self._owned, divisor)))
            self._xs, self._owned, self._unpack = [], True, _unpack if kind in SUM_KINDS else _unpack_by_peer
            return

    def wait(self) -> list[Tensor]:
        while self._pending:
            arrived: dict[int, Tensor] = {}
            while self._pending:
                pack, legs, pending = self._pending.pop(0)
                arrived.update(zip(pack, self._unpack(pending.wait(), legs), strict=True))
                del pending  # it holds the flat buffer
            self._xs = [arrived.pop(number) for number in range(len(arrived))]
            self._advance()
        while self._sparse:
            self._xs.insert(number := min(self._sparse), self._sparse.pop(number))
        return self._xs


class PendingBatch:
    """Any tensors in flight. Those with the same steps and dtype share their collectives."""

    def __init__(
        self,
        network: Communicator,
        transfers: Sequence[Transfer],
        xs: Sequence[Tensor],
        label: str,
        owned: bool = False,
        divisor: int = 1,
    ) -> None:
        alike = collections.defaultdict(list)
        self._arrived: dict[int, Tensor] = {}
        for number, (transfer, x) in enumerate(zip(transfers, xs, strict=True)):
            if transfer.hops:
                alike[transfer.steps, x.dtype].append(number)
            else:
                self._arrived[number] = x
        self._pending: list[tuple[list[int], PendingTransfer]] = []
        for numbers in alike.values():
            ways, tensors = [transfers[number] for number in numbers], [xs[number] for number in numbers]
            self._pending.append((numbers, PendingTransfer(network, ways, tensors, label, owned, divisor)))

    def wait(self) -> list[Tensor]:
        arrived, self._arrived = self._arrived, {}
        while self._pending:
            numbers, pending = self._pending.pop(0)
            arrived.update(zip(numbers, pending.wait(), strict=True))
        return [arrived.pop(number) for number in range(len(arrived))]
