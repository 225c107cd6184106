"""Adds up one rank's timeline, so that little has to travel to the others."""

from __future__ import annotations

import collections
import itertools
import resource
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from autopar.ir.layout import Shape
from autopar.plans.report.tables import without_indices
from autopar.runtime.timeline import Doing, Flight, Timeline

MOST_DRAWN_RANKS, _MOST_BARS = 32, 3000


class Bar(NamedTuple):
    """A stretch of a rank's time. A collective in flight has no `doing`."""

    start: float
    stop: float
    doing: Doing | None
    title: str


class CollectiveKey(NamedTuple):
    """The collectives of one kind for modules of one name, but for their indices."""

    kind: str
    label: str
    mesh: Shape
    axes: tuple[int, ...]

    @staticmethod
    def of(flight: Flight) -> CollectiveKey:
        return CollectiveKey(flight.kind, without_indices(flight.label), flight.mesh, flight.axes)


@dataclass
class Traffic:
    """Of one CollectiveKey, over the whole profile."""

    count: int = 0
    sent_bytes: float = 0
    waited: float = 0
    in_flight: float = 0


@dataclass
class Measurements:
    """One rank's seconds, over the whole profile."""

    num_calls: int
    num_steps: int
    num_tokens: int
    num_computed: int
    peak_bytes: int  # of the device, or on a CPU of the process
    seconds: dict[Doing, float] = field(default_factory=lambda: dict.fromkeys(Doing, 0.0))
    by_module: dict[tuple[str, Doing], float] = field(default_factory=lambda: collections.defaultdict(float))
    traffic: dict[CollectiveKey, Traffic] = field(default_factory=lambda: collections.defaultdict(Traffic))
    waits: list[float] = field(default_factory=lambda: [0.0])  # for each step of an optimizer, and then the rest
    bars: list[Bar] = field(default_factory=list)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _with_data(timeline: Timeline) -> list[Doing]:
    """What the script does between its last part of a step and a call of the model counts as loading data."""
    doings = [change.doing for change in timeline.changes]
    for call in timeline.calls:
        for at in itertools.takewhile(lambda at: doings[at] in (Doing.SCRIPT, Doing.WAITING), range(call - 1, -1, -1)):
            doings[at] = Doing.DATA if doings[at] is Doing.SCRIPT else doings[at]
    return doings


def measure(timeline: Timeline, device: torch.device, index: int) -> Measurements:
    """`index` is the rank's place among the others."""
    num_steps = len(timeline.steps) or timeline.num_backward_passes or len(timeline.calls)
    found = Measurements(
        len(timeline.calls), num_steps, timeline.num_tokens, timeline.num_computed, _peak_bytes(device)
    )
    edges, ends, bars = [timeline.seconds_at(change.at) for change in timeline.changes], set(timeline.steps), []
    for at, (change, doing, start, stop) in enumerate(
        zip(timeline.changes, _with_data(timeline), edges, edges[1:], strict=False)
    ):
        if at in ends:
            found.waits.append(0.0)
        found.seconds[doing] += stop - start
        if doing in (Doing.FORWARD, Doing.BACKWARD):
            found.by_module[without_indices(change.label), doing] += stop - start
        if doing is Doing.WAITING:
            found.waits[-1] += stop - start
        if change.flight:
            found.traffic[CollectiveKey.of(change.flight)].waited += stop - start
        bars.append(Bar(start, stop, doing, change.label))
    for flight in timeline.flights:
        start, stop = (timeline.seconds_at(moment or flight.start) for moment in (flight.start, flight.stop))
        traffic = found.traffic[CollectiveKey.of(flight)]
        traffic.count += 1
        traffic.sent_bytes += flight.sent_bytes
        traffic.in_flight += stop - start
        bars.append(Bar(start, stop, None, f"{flight.kind} for {flight.label or 'the model'}"))
    if index < MOST_DRAWN_RANKS:
        found.bars = _coarse(bars, edges[-1] / _MOST_BARS)
    return found


def _coarse(bars: list[Bar], least_seconds: float) -> list[Bar]:
    """Bars too short to see join the one before."""
    kept: list[Bar] = []
    for bar in bars:
        last = kept[-1] if kept and (kept[-1].doing is None) == (bar.doing is None) else None
        if last and last.start <= bar.start and bar.stop - last.start < least_seconds:
            kept[-1] = last._replace(stop=max(last.stop, bar.stop))
        else:
            kept.append(bar)
    return kept
