"""Collectives inside a compiled region. torch.compile traces the runtime's own code, down to two opaque operators.

`start` hands a flat tensor to the real group, and `finish` waits for the result. Both count as side effects, so none is
dropped or moved to the other pass. That alone does not keep Inductor from reordering them, so each also takes a handle
that the one before has returned.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Shape
from autopar.runtime.comm.collectives import Group, Network, Pending

_SITES: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


class Site:
    """Where one region's collectives run. Equal regions share their code, so `handle` is one of its inputs."""

    def __init__(self, network: Network, label: str) -> None:
        self.network, self.label = network, label
        self.in_flight: dict[int, tuple[Pending, Tensor]] = {}
        _SITES[serial := next(_SERIALS)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([serial], device="cpu")

    @staticmethod
    def of(handle: Tensor) -> Site:
        return _SITES[int(handle)]


def _start(handle: Tensor, x: Tensor, ticket: int, kind: str, axes: list[int], first: Any, second: Any) -> Tensor:
    site = Site.of(handle)
    method = getattr(site.network.group(tuple(axes), site.label), kind)
    if kind in ("broadcast", "reduce"):  # these write to their tensor
        site.in_flight[ticket] = method(x.clone(), *first), x
    else:
        site.in_flight[ticket] = method(x, *filter(None, (first, second))), x
    return handle.clone()


def _finish(handle: Tensor, x: Tensor, ticket: int, length: int) -> tuple[Tensor, Tensor]:
    """Reading `x` here keeps the compiler from reusing its memory while it is being sent."""
    pending, sent = Site.of(handle).in_flight.pop(ticket)
    assert x.data_ptr() == sent.data_ptr(), "the compiler has moved a tensor that is in flight"
    return handle.clone(), pending.wait()


_START = _torch.effectful_operator(
    "start(Tensor handle, Tensor x, int ticket, str kind, int[] axes, int[] first, int[] second) -> Tensor",
    _start,
    lambda handle, *args: handle.clone(),
)
_FINISH = _torch.effectful_operator(
    "finish(Tensor handle, Tensor x, int ticket, int length) -> (Tensor, Tensor)",
    _finish,
    lambda handle, x, ticket, length: (handle.clone(), x.new_empty(length)),
)


class TracedNetwork(Network):
    traced = True

    def __init__(self, mesh: Shape, coordinate: Shape, device: torch.device, handle: Tensor) -> None:
        super().__init__(mesh, coordinate, device, direct=False)
        self.handle, self.tickets = handle, itertools.count()

    def group(self, axes: tuple[int, ...], label: str = "") -> Group:
        return _TracedGroup(self, tuple(sorted(axes)), label)


class _TracedGroup(Group):
    network: TracedNetwork

    def _emit(
        self, kind: str, x: Tensor, length: int, first: Sequence[int] = (), second: Sequence[int] = ()
    ) -> Pending:
        network, ticket = self.network, next(self.network.tickets)
        network.handle = _START(network.handle, x, ticket, kind, self.axes, first, second)

        def finish() -> Tensor:
            network.handle, result = _FINISH(network.handle, x, ticket, length)
            return result

        return Pending(self, [], finish)

    def all_reduce(self, x: Tensor, owned: bool = False) -> Pending:
        return self._emit("all_reduce", x, len(x))

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        return self._emit("all_gather", x, sum(counts), counts)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        return self._emit("reduce_scatter", x, counts[self.index], counts)

    def all_to_all(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "all_to_all") -> Pending:
        return self._emit("all_to_all", x, sum(receives), sends, receives)

    def broadcast(self, x: Tensor, root: int) -> Pending:
        return self._emit("broadcast", x, len(x), [root])

    def reduce(self, x: Tensor, root: int) -> Pending:
        return self._emit("reduce", x, len(x), [root])
