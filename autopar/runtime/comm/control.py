"""The status messages by which ranks check that they are about to do the same thing.

Every run of collectives, such as a forward pass, a backward pass or a save, begins with one exchange of status. Each
message may carry a Python value, which is how the ranks agree on anything that is not a tensor.

A rank either waits for the answer, or runs ahead: it posts what it takes to be the same on all ranks, queues its work,
and confirms later. If it was wrong, all ranks raise, and the work is cancelled.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from autopar import _torch
from autopar.errors import RankError
from autopar.runtime.comm import statuses
from autopar.runtime.comm.collectives import lost
from autopar.runtime.comm.copies import mark_queue
from autopar.runtime.comm.groups import Groups, calm_gloo_threads
from autopar.runtime.comm.hosts import Host
from autopar.runtime.comm.input_checksum import InputChecksum
from autopar.runtime.comm.startup import asks_for_native, find_interface, fresh_name, listen
from autopar.runtime.comm.statuses import Arrival, Premises, Status, StatusReport, portable, shared
from autopar.runtime.comm.wire import Wire
from autopar.runtime.signals import SIGNALS
from autopar.runtime.timeline import Doing, during
from autopar.util.frames import users_line

T = TypeVar("T")
_WITHIN = "in the midst of "
_CHANNELS: dict[tuple[object, ...], ControlChannel] = {}


@dataclass(eq=False)
class Posted:
    """A status on its way. `answer` holds every rank's value, once they are known to agree."""

    status: Status
    message: bytes
    report: StatusReport | None
    count: int  # of the exchanges before it
    queued: torch.Event  # an event behind all the work that the device had been given by then
    answer: list[Any] | None = None


class SeedForecast(NamedTuple):
    """From the latest call that drew random numbers. Each rank has posted the seed that it would have next."""

    own: int
    posted: Posted


class ControlChannel:
    """One for each set of ranks. All their models share it, so ranks that call different models notice.

    It never uses a GPU. `lock` lets the watchdog's thread in.
    """

    def __init__(self, ranks: tuple[int, ...], device: torch.device) -> None:
        store, self._default_timeout = _torch.default_store(), _torch.default_timeout()
        self.ranks = ranks
        self.own_rank = dist.get_rank()
        self._device = device
        self.name = f"autopar/{fresh_name(store, ranks, dist.get_rank(), self._default_timeout)}"
        self.default_group = dist.group.WORLD
        store = dist.PrefixStore(self.name, store)
        self.data = Groups(self.name, device, find_interface(store, len(ranks)))
        self.lock = threading.Lock()
        # The threads that last used it, from the script and from a backward pass. On a GPU autograd has its own.
        self.thread = self.backward_thread = threading.get_ident()
        self.count = 0  # of the exchanges that have succeeded or are expected to, which is the same on every rank
        self.rounds = 0  # of messages collected
        self.open: collections.deque[Posted] = collections.deque()
        self.input_checksums: list[InputChecksum] = []  # of the runs ahead
        self.seed_forecast: SeedForecast | None = None  # by which a run ahead knows the first rank's seed
        self.activity = "starting"
        self.writes = 0
        self.has_saved_shards = False  # since the last exchange
        self.signal = 0  # one that some rank holds back
        self.aborted = False
        self.unfinished = 0  # runs of collectives that have begun and not ended
        self.timeout: float | None = None
        self._failure: Exception | None = None  # which the watchdog has found, and the script has not seen yet
        self._before_abort: torch.Event | None = None  # `Posted.queued` of the latest run that began soundly
        self.hosts = [Host.own()]  # each rank's
        if len(ranks) > 1:
            self._wire = self.connect("status")
            self.hosts = self._all_gather(Host.own())
            self.data.neighbours = [each for each, host in zip(ranks, self.hosts, strict=True) if host == Host.own()]
            calm_gloo_threads(self.data.neighbours)

    def connect(self, purpose: str) -> Wire:
        """Call it on every rank. A wire outlives the process group."""
        store = dist.PrefixStore(f"{self.name}/{purpose}", _torch.default_store())
        with self._talking(), listen(self.data.interface) as listener:
            listener.settimeout(self._default_timeout)
            return Wire(store, self.ranks, self.ranks.index(dist.get_rank()), listener)

    def deliver_signal(self) -> None:
        """Run the script's handler, if any rank has held a signal back. All ranks have heard of it by the same call."""
        number, self.signal = self.signal if len(self.ranks) > 1 else SIGNALS.news, 0
        if number:
            SIGNALS.deliver(number)

    @staticmethod
    def of(ranks: tuple[int, ...], device: torch.device) -> ControlChannel:
        key = ranks, device, asks_for_native()
        if (known := _CHANNELS.get(key)) is None or known.default_group is not dist.group.WORLD:
            known = _CHANNELS[key] = ControlChannel(ranks, device)
        return known

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            when = self.activity if self.activity.startswith(_WITHIN) else f"before {self.activity}"
            where = f"the status check {when}, which must happen on every rank"
            self.open.clear()
            raise shared(lost(where, error)) from error

    def _all_gather(self, value: T) -> list[T]:
        """Only while no status is open, and all ranks are known to be here."""
        self._wire.post(pickle.dumps(value))
        return self._next_round()

    def _post(
        self, activity: str, role: Arrival, value: object, report: StatusReport | None, premises: Premises | None = None
    ) -> Posted:
        status = Status(activity, role, self.aborted, self.writes, premises, self.has_saved_shards)
        self.has_saved_shards &= role is not Arrival.CALLING
        posted = Posted(
            status, pickle.dumps((status.digest, SIGNALS.news, value)), report, self.count, mark_queue(self._device)
        )
        self._wire.post(posted.message)
        self.open.append(posted)
        if not self.aborted:
            self._before_abort = posted.queued
        return posted

    def _next_round(self) -> list[Any]:
        with self._talking():
            messages = self._wire.collect(self.timeout or self._default_timeout)
        self.rounds += 1
        return [*map(pickle.loads, messages)]

    def _collect(self) -> None:
        """Take the answer to the oldest open status. Raises if the ranks differ, or posts again if others only read."""
        posted, rows = self.open[0], self._next_round()
        mine, everyone = posted.status, [posted.status]
        self.signal = self.signal or max(number for _, number, _ in rows)
        if mine.role >= Arrival.AWAY or any(digest != mine.digest for digest, *_ in rows):
            everyone, reports = self._compare(posted)
            others = {theirs[:2] for theirs in everyone if theirs.role != Arrival.READING}
            are_apart = any(theirs[:2] != mine[:2] for theirs in everyone)
            if are_apart and len(others) == 1 and mine.role == Arrival.CALLING:
                for each in self.open:
                    self._wire.post(each.message)
                return
            self.open.clear()
            has_run_ahead = any(theirs.premises is not None for theirs in everyone)
            if has_run_ahead and not (are_apart and len(others) == 1):
                self._cancel(posted, everyone)
            if mine.role >= Arrival.AWAY:
                return
            if are_apart or has_run_ahead:
                reason = self.abort_reason() if any(theirs.aborted for theirs in everyone) else None
                raise shared(statuses.explain(self.ranks, mine, everyone, reports, reason))
        else:
            self.open.popleft()
        if mine.premises is None:
            self.count += 1
            self._settle(everyone)
        posted.answer = [value for *_, value in rows]

    def _compare(self, posted: Posted) -> tuple[list[Status], list[StatusReport]]:
        """Every rank's whole status. The later ones of ranks that have run ahead are taken off the wire."""
        report = posted.report or StatusReport(posted.status.activity + users_line(sys._getframe()))
        # Each rank says it in every round after its open ones, until a round has them all. It carries no digest.
        for number in itertools.count(1):
            if number >= len(self.open):
                self._wire.post(pickle.dumps((None, 0, (posted.status, report))))
            rows = self._next_round()
            if all(digest is None for digest, *_ in rows):
                break
        everyone, reports = zip(*(value for *_, value in rows), strict=True)
        if len({theirs.writes for theirs in everyone}) > 1 and len({theirs[:2] for theirs in everyone}) == 1:
            self.writes = 0  # the error is raised once
        return [*everyone], [*reports]

    def _cancel(self, posted: Posted, everyone: Sequence[Status]) -> None:
        """End the collectives that ranks have queued since `posted`. The next exchange makes new groups."""
        self._require_recoverable(everyone)
        self.count, self.aborted = posted.count, True
        self._before_abort = self._before_abort if posted.status.aborted else posted.queued
        self._finish_sound_work()
        self.data.disconnect()

    def _finish_sound_work(self) -> None:
        """A GPU may still be busy with earlier steps, which closing their connections would spoil."""
        if self._device.type != "cpu" and self._before_abort:
            self._before_abort.synchronize()
            self._all_gather(None)

    def _require_recoverable(self, everyone: Sequence[Status]) -> None:
        if self.data.backend != "gloo" and len({theirs.aborted for theirs in everyone}) > 1:
            problem = "NCCL cannot go on after a step that only some ranks finished, so restart the job."
            raise shared(RankError(f"{problem} {self.abort_reason()}"))

    def _settle(self, everyone: Sequence[Status]) -> None:
        """Act on what has happened since the last exchange that all ranks came to."""
        self._require_recoverable(everyone)
        if any(theirs.aborted for theirs in everyone):
            self._finish_sound_work()
            self.aborted = False
            self.input_checksums.clear()
            self.data.renew()
        if error := statuses.unequal_writes(self.ranks, everyone):
            raise shared(error)

    def _confirm(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure
        while self.open:
            with during(Doing.WAITING):
                self._collect()

    def confirm(self) -> None:
        """Raise unless every rank has been where this one took it to be."""
        if self.open or self._failure or self.lock.locked():
            with self.lock:
                self._confirm()

    def take_failure(self) -> Exception | None:
        """Why the watchdog has closed the connections, if that was for ranks at different calls."""
        with self.lock:
            failure, self._failure = self._failure, None
        return failure

    def collect_arrived(self) -> None:
        """Never waits. The watchdog calls it too, since a rank that has run ahead may be stuck in a collective."""
        if self.lock.acquire(blocking=False):
            try:
                while self.open and self._wire.has_arrived():
                    self._collect()
            except RankError as error:
                self._failure = error
            finally:
                self.lock.release()

    def _begin(self, activity: str) -> None:
        self.activity, self.backward_thread = activity, threading.get_ident()
        if _torch.backward_pass() < 0:
            self.thread = threading.get_ident()

    def exchange(self, activity: str, value: T, role: Arrival = Arrival.CALLING) -> list[T]:
        """Every rank's value, once all are about to do `activity`. Otherwise an error that says what each does."""
        if len(self.ranks) == 1:
            self.count += 1
            return [value]
        with self.lock:
            self._confirm()
            self._begin(activity)
            posted = self._post(activity, role, value, None)
            self._confirm()
        assert posted.answer
        return posted.answer

    def run_ahead(self, activity: str, premises: Mapping[str, str], value: object) -> Posted:
        """As `exchange`, with no wait. `premises` must be equal on all ranks, and each key names one for a message."""
        with self.lock:
            if self._failure:
                self._confirm()
            self._begin(activity)
            report = StatusReport(activity + users_line(sys._getframe()))
            posted = self._post(activity, Arrival.CALLING, value, report, (*premises.items(),))
            self.count += 1
        return posted

    def gather_objects(self, value: T) -> list[T]:
        """A further exchange within what the ranks are doing."""
        return self.exchange(_WITHIN + self.activity.removeprefix(_WITHIN), value)

    def report(self, error: Exception) -> None:
        """Tell the ranks that wait at the next exchange why this one will not go on."""
        if len(self.ranks) > 1:
            with self.lock:
                self._confirm()
                self._post("failing", Arrival.FAILED, None, portable(error))
                self._collect()

    def report_absence(self, rounds: int, doing: str) -> None:
        """For the watchdog: tell a rank that waits, after so many `rounds`, where this one is instead."""
        with self.lock:
            if self.rounds == rounds and not self.open:
                self._post("away", Arrival.AWAY, None, StatusReport(doing))
                self._collect()

    def note_write(self, *description: object) -> None:
        """Within a backward pass their order does not count: with offload, autograd runs on two threads."""
        if _torch.backward_pass() < 0:
            self.writes = zlib.crc32(repr(description).encode(), self.writes)
        else:
            checksum = zlib.crc32(repr(description).encode())
            self.writes = (self.writes + checksum) % (1 << 32)

    def note_saved_shard(self) -> None:
        """That loses nothing if every rank saves its own. The next exchange checks it, or else the script's end."""
        self.has_saved_shards = True
        _check_shards_at_exit()

    def abort(self, reason: str) -> None:
        """This rank has left a run of collectives halfway. The watchdog of a rank that waits for it finds `reason`."""
        if len(self.ranks) > 1 and not self.aborted:
            self.aborted = True
            with contextlib.suppress(RuntimeError):  # the store may have gone with another rank
                _torch.default_store().compare_set(self.abort_key, "", f"On rank {dist.get_rank()}: {reason}")

    @property
    def abort_key(self) -> str:
        return f"{self.name}/aborted/{self.data.generation}"

    def abort_reason(self) -> str | None:
        with contextlib.suppress(RuntimeError):
            if (store := _torch.default_store()).check([self.abort_key]):
                return store.get(self.abort_key).decode()
        return None


def require_all_shards_saved() -> None:
    """Call it when the script has ended."""
    for channel in [each for each in _CHANNELS.values() if each.has_saved_shards]:
        try:
            channel.exchange("at the end of its script", None)
        except (RankError, ValueError) as error:  # the latter if the process group has gone
            raise statuses.lone_shards(channel.own_rank) from error


@functools.cache
def _check_shards_at_exit() -> None:
    def check() -> None:
        try:
            require_all_shards_saved()
        except RankError as error:  # Python would print it, and exit as if all were well
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    atexit.register(check)
