"""Gathers units of weights as they are needed, each one a unit early."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from torch import Tensor

from autopar import _torch
from autopar.ir.layout import owner_of, replicated
from autopar.runtime.comm.transfer import Transfer
from autopar.runtime.local.axes import Axes
from autopar.runtime.local.units import Unit
from autopar.runtime.params.shards import Shards
from autopar.runtime.params.store import Gathering, ParameterStore


class Gatherer:
    """It gives whole weights, or with `slices` what the ranks of a group compute with."""

    def __init__(
        self,
        store: ParameterStore,
        units: Sequence[Unit],
        slices: Axes | None,
        regathers: bool,
        ask: Callable[[Gatherer, Sequence[Unit]], object] | None,
    ) -> None:
        """`ask` has all ranks start the gathers of some units. It is None if there is nothing to gather."""
        self._store, self._world = store, store.world
        self._units = units
        self._slices = slices
        self._ask = ask
        self.regathers = regathers and ask is not None  # gathered weights are freed after use, as under ZeRO-3
        self._arriving: dict[Unit, Callable[[], list[Tensor]]] = {}  # each waits for its weights
        self._kept: dict[Unit, list[Tensor]] = {}  # gathered weights that may be needed again soon
        self._used: set[Unit] = set()  # in forward passes whose backward pass may be still to come

    def start(self, unit: Unit, is_wanted: bool) -> None:
        """Call it on every rank. One that does not want the unit only sends its shards."""
        gathering, num_hops = self._gathering(unit)
        if not is_wanted:
            gathering.wait()
        elif num_hops > 1:  # a wait starts the next hop, so all ranks have to wait at the same point
            self._arriving[unit] = functools.partial(list, gathering.wait())
        else:
            self._arriving[unit] = gathering.wait

    def _gathering(self, unit: Unit) -> tuple[Gathering, int]:
        transfers, shards = zip(*(self._way(p.value) for p in unit.parameters), strict=True)
        num_hops = max(len(each.hops) for each in transfers)
        return Gathering(self._world, transfers, shards, unit.label, self._store.copier, None, unit.scalings), num_hops

    def _way(self, shards: Shards) -> tuple[Transfer, Tensor]:
        if self._slices:
            return self._slices.gather(shards), shards.local
        whole = replicated(self._world.mesh)
        if owner_of(shards.layout):
            return Transfer((), shards.shape), shards.part_in(whole)
        return Transfer.between(shards.layout, whole, shards.shape, self._world.mesh), shards.local

    def gather(self, unit: Unit, at_hand: Container[Unit] = ()) -> list[Tensor]:
        """The next unit's weights start to travel meanwhile, unless the caller has them `at_hand`."""
        if self._ask is None:
            weights = [p.value.local for p in unit.parameters]
            weights = self._gathering(unit)[0].wait() if self._store.copier else weights
            return self._as_seen(unit, weights)
        goes_back = _torch.backward_pass() >= 0
        if not goes_back:
            self._used.add(unit)
        if unit in self._kept:
            return self._kept[unit]
        later = self._units[: unit.number][::-1] if goes_back else self._units[unit.number + 1 :]
        ahead = next((x for x in later if x.is_block and x not in at_hand and (x in self._used or not goes_back)), None)
        wanted = [x for x in (unit, ahead) if x and x not in self._arriving and x not in self._kept]
        if self.regathers or goes_back:
            self._kept.clear()
        while wanted:
            self._ask(self, wanted)
            wanted = [] if unit in self._arriving else [unit]  # the parameters have moved, and the gather was dropped
        for stale in [x for x in self._arriving if x not in (unit, ahead)]:
            self._arriving.pop(stale)()
        with self._world.running_collectives():
            weights = self._as_seen(unit, self._arriving.pop(unit)())
        if goes_back or not self.regathers:
            self._kept[unit] = weights
        return weights

    def _as_seen(self, unit: Unit, weights: list[Tensor]) -> list[Tensor]:
        """A slice stays row-major, since it may travel on."""
        return weights if self._slices else [p.value.as_seen(x) for p, x in zip(unit.parameters, weights, strict=True)]

    def drop(self) -> None:
        """Let go of all gathered weights."""
        arriving, self._arriving, self._kept = self._arriving, {}, {}
        for wait in arriving.values():
            wait()

    def begin_backward(self) -> None:
        self._arriving.clear()  # after an exception

    def end_backward(self) -> None:
        self.drop()
        self._used.clear()
