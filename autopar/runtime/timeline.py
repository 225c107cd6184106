"""Notes what a rank does when, for `autopar.profile`. Like torch's profiler, one is active for the whole process."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.ir.layout import Shape

_IDLE = contextlib.nullcontext()


class Doing(enum.Enum):
    """At every moment a rank does one of these."""

    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    HOST = "autopar's own work on the host"
    PLANNING = "capturing and planning"
    WAITING = "waiting for other ranks"
    DATA = "waiting for data"  # the script's time just before a call of the model
    SCRIPT = "the rest of the script"


class Moment(NamedTuple):
    """On a GPU, what counts is when its queue gets there."""

    seconds: float
    event: torch.Event | None


class Change(NamedTuple):
    """`label` is a module's path. A wait has its collective, unless it is for the ranks' status."""

    at: Moment
    doing: Doing
    label: str = ""
    flight: Flight | None = None


@dataclass(eq=False)
class Flight:
    """A collective, from its start until the rank has waited for it."""

    kind: str
    label: str
    mesh: Shape
    axes: tuple[int, ...]
    sent_bytes: float
    start: Moment
    stop: Moment | None = None


class Timeline:
    """One rank's."""

    active: ClassVar[Timeline | None] = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.changes = [Change(self.now(), Doing.SCRIPT)]
        self.flights: list[Flight] = []
        self.calls: list[int] = []  # the changes at which the script has called a model
        self.steps: list[int] = []  # and those at which an optimizer has finished
        self.num_backward_passes = 0
        self.num_tokens = self.num_computed = 0  # of packed graphs
        self._in_flight: dict[int, Flight] = {}
        self._backward_pass = -1

    def now(self) -> Moment:
        if self._device.type == "cpu":
            return Moment(time.perf_counter(), None)
        (event := torch.Event(self._device, enable_timing=True)).record(torch.accelerator.current_stream(self._device))
        return Moment(time.perf_counter(), event)

    def seconds_at(self, moment: Moment) -> float:
        """Since the start. Call it once the device is idle."""
        start = self.changes[0].at
        return (
            start.event.elapsed_time(moment.event) / 1e3
            if start.event and moment.event
            else moment.seconds - start.seconds
        )

    def switch(self, doing: Doing, label: str = "", flight: Flight | None = None) -> None:
        self.changes.append(Change(self.now(), doing, label, flight))

    @contextlib.contextmanager
    def during(self, doing: Doing, label: str = "", flight: Flight | None = None) -> Iterator[None]:
        before = self.changes[-1]
        if before.doing is Doing.SCRIPT and doing is Doing.HOST:
            self.calls.append(len(self.changes))
        if before.doing is not Doing.PLANNING:
            self.switch(doing, label, flight)
        try:
            yield
        finally:
            self.switch(*before[1:])

    def on_backward(self, values: Iterable[object], doing: Doing, label: str) -> None:
        """Switch when a backward pass comes to one of these values."""

        def reach(_: object) -> None:
            if Timeline.active is not self:
                return
            if self._backward_pass < 0:
                self._backward_pass, before = _torch.backward_pass(), self.changes[-1]
                self.num_backward_passes += 1
                _torch.after_backward(lambda: self._end_backward(before))
            self.switch(doing, label)

        for node in {x.grad_fn for x in values if isinstance(x, Tensor) and x.grad_fn}:
            node.register_prehook(reach)

    def _end_backward(self, before: Change) -> None:
        self._backward_pass = -1
        self.switch(*before[1:])

    def issue(
        self, works: object, kind: str, label: str, mesh: Shape, axes: tuple[int, ...], sent_bytes: float
    ) -> None:
        self.flights.append(flight := Flight(kind, label, mesh, axes, sent_bytes, self.now()))
        self._in_flight[id(works)] = flight

    @contextlib.contextmanager
    def waiting_for(self, works: object) -> Iterator[None]:
        flight = self._in_flight.pop(id(works), None)
        with self.during(Doing.WAITING, flight.label if flight else "", flight):
            yield
        if flight:
            flight.stop = self.changes[-1].at


def during(doing: Doing, label: str = "") -> contextlib.AbstractContextManager[None]:
    return Timeline.active.during(doing, label) if Timeline.active else _IDLE


def waiting_for(works: object) -> contextlib.AbstractContextManager[None]:
    return Timeline.active.waiting_for(works) if Timeline.active else _IDLE
