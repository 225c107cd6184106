"""Collectives inside a compiled region, as two operators that are opaque to torch.compile.

`start` hands a tensor to a real reshard or process group, and `finish` waits for the result. Both count as side
effects, so none is dropped or moved to the other pass. That alone does not keep Inductor from reordering them, so each
also takes a handle that the one before has returned.
"""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Communicator, Group, Pending
from autopar.runtime.comm.transfer import PendingTransfer, Transfer

_SITES: weakref.WeakValueDictionary[int, RegionCollectives] = weakref.WeakValueDictionary()
_SERIALS = itertools.count()


class RegionCollectives:
    """One region's collectives at one set of sizes. Equal regions share their code, so `handle` is an input of it."""

    def __init__(self, network: Communicator, label: str, transfers: Sequence[Transfer]) -> None:
        self.network, self.label, self.transfers = network, label, transfers
        self.in_flight: dict[int, tuple[Any, Tensor]] = {}
        _SITES[serial := next(_SERIALS)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([serial], device="cpu")


def _start(handle: Tensor, x: Tensor, number: int, kind: str, axes: list[int], first: Any, second: object) -> Tensor:
    site = _SITES[int(handle)]
    if kind == "transfer":
        pending = PendingTransfer(site.network, [site.transfers[first[0]]], [x], site.label)
    elif kind in ("broadcast", "reduce"):  # these write to their tensor
        pending = getattr(site.network.group(tuple(axes), site.label), kind)(x.clone(), *first)
    else:
        pending = getattr(site.network.group(tuple(axes), site.label), kind)(x, *filter(None, (first, second)))
    site.in_flight[number] = pending, x
    return handle.clone()


def _finish(handle: Tensor, x: Tensor, number: int, shape: list[int]) -> tuple[Tensor, Tensor]:
    """Reading `x` here keeps the compiler from reusing its memory while it is being sent."""
    pending, sent = _SITES[int(handle)].in_flight.pop(number)
    assert x.data_ptr() == sent.data_ptr(), "the compiler has moved a tensor that is in flight"
    result = pending.wait()[0] if isinstance(pending, PendingTransfer) else pending.wait()
    fresh = result.is_contiguous() and _torch.storage_id(result) != _torch.storage_id(x)
    return handle.clone(), result if fresh else result.clone(memory_format=torch.contiguous_format)


_START = _torch.effectful_operator(
    "start(Tensor handle, Tensor x, int number, str kind, int[] axes, SymInt[] first, SymInt[] second) -> Tensor",
    _start,
    lambda handle, *args: handle.clone(),
)
_FINISH = _torch.effectful_operator(
    "finish(Tensor handle, Tensor x, int number, SymInt[] shape) -> (Tensor, Tensor)",
    _finish,
    lambda handle, x, number, shape: (handle.clone(), x.new_empty(shape)),
)


class TracedTransfer(NamedTuple):
    """Stands for a site's transfer. The compiler needs only the shape of its result, which is None without hops."""

    number: int
    shape: Sequence[int] | None

    @property
    def hops(self) -> bool:
        return self.shape is not None


class TracedNetwork(Communicator):
    """Records each collective in the graph that is being compiled."""

    traced = True

    def __init__(self, real: Communicator, handle: Tensor) -> None:
        super().__init__(real.mesh, real.coordinate, real.device, direct=False)
        self._handle, self._numbers = handle, itertools.count()

    def group(self, axes: tuple[int, ...], label: str = "") -> Group:
        return _TracedGroup(self, tuple(sorted(axes)), label)

    def start(
        self, kind: str, x: Tensor, shape: object, axes: object = (), first: object = (), second: object = ()
    ) -> Any:
        """Returns the function that waits for the result."""
        self._handle = _START(self._handle, x, number := next(self._numbers), kind, axes, first, second)

        def finish() -> Tensor:
            self._handle, result = _FINISH(self._handle, x, number, shape)
            return result

        return finish

    def start_transfer(self, transfer: TracedTransfer, x: Tensor) -> object:
        finish = self.start("transfer", x, transfer.shape, first=[transfer.number])
        return types.SimpleNamespace(wait=lambda: [finish()])


class _TracedGroup(Group):
    """For the kernels that run their own collectives."""

    network: TracedNetwork

    def _emit(self, kind: str, x: Tensor, length: int, *lists: Sequence[int]) -> Pending:
        return Pending(self, [], self.network.start(kind, x, [length], self.axes, *lists))

    def all_reduce(self, x: Tensor, owned: bool = False) -> Pending:
        return self._emit("all_reduce", x, x.shape[0])

    def all_gather(self, x: Tensor, counts: Sequence[int]) -> Pending:
        return self._emit("all_gather", x, sum(counts), counts)

    def reduce_scatter(self, x: Tensor, counts: Sequence[int]) -> Pending:
        return self._emit("reduce_scatter", x, counts[self.index], counts)

    def all_to_all(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "all_to_all") -> Pending:
        return self._emit("all_to_all", x, sum(receives), sends, receives)

    def among_few(self, x: Tensor, sends: Sequence[int], receives: Sequence[int], kind: str = "send") -> Pending:
        return self._emit("among_few", x, sum(receives), sends, receives)

    def broadcast(self, x: Tensor, root: int) -> Pending:
        return self._emit("broadcast", x, x.shape[0], [root])

    def reduce(self, x: Tensor, root: int) -> Pending:
        return self._emit("reduce", x, x.shape[0], [root])
