"""The status messages by which ranks check that they are about to do the same thing.

Every run of collectives, such as a forward pass, a backward pass or a save, begins with one exchange of status. These
messages have one size and connections of their own, so none can be taken for data, whatever each rank is doing.

A rank either waits for the answer, or runs ahead: it posts what it takes to be the same on all ranks, queues its work,
and confirms later. If it was wrong, all ranks raise, and the work is cancelled.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import struct
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar.errors import RankError
from autopar.runtime.comm import statuses
from autopar.runtime.comm.collectives import Communicator, Group, lost
from autopar.runtime.comm.copies import mark_queue
from autopar.runtime.comm.groups import Groups, calm_gloo_threads
from autopar.runtime.comm.hosts import Host
from autopar.runtime.comm.startup import asks_for_native, find_interface, fresh_name
from autopar.runtime.comm.statuses import Arrival, Status, StatusReport, portable, shared
from autopar.runtime.comm.wires import GlooWire, HostSockets, Wire
from autopar.util.frames import users_line

T = TypeVar("T")
NUMBERS = 3  # of 32 bits each, which a status message carries for its sender
_MESSAGE = struct.Struct(f"{1 + NUMBERS}I")
_MAX_DIRECT_RANKS = 16  # up to here a rank sends to each of the others by itself
_WITHIN = "in the midst of "
_CHANNELS: dict[tuple[object, ...], ControlChannel] = {}


@dataclass(eq=False)
class Posted:
    """A status on its way. `answer` holds every rank's numbers, once they are known to agree."""

    status: Status
    message: bytes
    report: StatusReport | None
    count: int  # of the exchanges before it
    queued: object  # an event behind all the work that the device had been given by then
    answer: list[list[int]] | None = None


class ControlChannel(Communicator):
    """One for each set of ranks. All their models share it, so ranks that call different models notice.

    It never uses a GPU. `lock` lets the watchdog's thread in.
    """

    def __init__(self, ranks: tuple[int, ...], device: torch.device) -> None:
        is_few, store, rank = len(ranks) <= _MAX_DIRECT_RANKS, _torch.default_store(), dist.get_rank()
        self._default_timeout, self._data_device = _torch.default_timeout(), device
        self.ranks, self.name = ranks, f"autopar/{fresh_name(store, ranks, rank, self._default_timeout)}"
        super().__init__((len(ranks),), (ranks.index(rank),), torch.device("cpu"), is_few and not asks_for_native())
        self.default_group = dist.group.WORLD
        self.data = Groups(self.name, device, find_interface(dist.PrefixStore(self.name, store), len(ranks)))
        self.lock = threading.Lock()
        # The threads that last used it, from the script and from a backward pass. On a GPU autograd has its own.
        self.thread = self.backward_thread = threading.get_ident()
        self.count = 0  # of the exchanges that have succeeded or are expected to, which is the same on every rank
        self.rounds = 0  # of messages collected
        self.open: collections.deque[Posted] = collections.deque()
        self.gates: list[Any] = []  # of the runs ahead
        self.seed_forecast: Any = None  # by which a run ahead knows the first rank's seed
        self.activity = "starting"
        self.writes = 0
        self.aborted = False
        self.unfinished = 0  # runs of collectives that have begun and not ended
        self.timeout: float | None = None
        self._failure: Exception | None = None  # which the watchdog has found, and the script has not seen yet
        self._before_abort: Any = None  # `Posted.queued` of the latest run that began soundly
        self.hosts = [Host.own()]  # each rank's
        if len(ranks) > 1:
            self._process_group = self.data.make(ranks, "control")
            self.hosts = self._gather_pickles(pickle.dumps(Host.own()))
            self.data.neighbours = [each for each, host in zip(ranks, self.hosts, strict=True) if host == Host.own()]
            calm_gloo_threads(self.data.neighbours)
            sockets = HostSockets.connect(self.coordinate[0], ranks, self._gather_numbers) if is_few else None
            self._wire: Wire = sockets or GlooWire(self.data.make(ranks, "status"))

    @staticmethod
    def of(ranks: tuple[int, ...], device: torch.device) -> ControlChannel:
        key = ranks, device, asks_for_native()
        if (known := _CHANNELS.get(key)) is None or known.default_group is not dist.group.WORLD:
            known = _CHANNELS[key] = ControlChannel(ranks, device)
        return known

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Any) -> list[object]:
        for work in launch(self._process_group):
            work.wait(_torch.as_duration(self.timeout)) if self.timeout else work.wait()
        return []

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            when = self.activity if self.activity.startswith(_WITHIN) else f"before {self.activity}"
            where = f"the status check {when}, which must happen on every rank"
            self.open.clear()
            raise shared(lost(where, error)) from error

    def _all_gather(self, data: bytes, lengths: Sequence[int]) -> Tensor:
        with self._talking(), _torch.real_tensors():
            return self.group((0,)).all_gather(torch.frombuffer(bytearray(data), dtype=torch.uint8), lengths).wait()

    def _gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        mine, size = np.array(numbers, dtype=np.uint32).tobytes(), len(self.ranks)
        return self._all_gather(mine, [len(mine)] * size).numpy().view(np.uint32).reshape(size, -1).tolist()

    def _gather_pickles(self, data: bytes, lengths: Sequence[int] | None = None) -> list[Any]:
        lengths = lengths or [length for (length,) in self._gather_numbers([len(data)])]
        return [*map(pickle.loads, np.split(self._all_gather(data, lengths).numpy(), np.cumsum(lengths)[:-1]))]  # type: ignore[arg-type]

    def _post(
        self, activity: str, role: Arrival, numbers: Sequence[int], report: StatusReport | None, premises: Any = None
    ) -> Posted:
        status = Status(activity, role, self.aborted, self.writes, premises)
        message = _MESSAGE.pack(status.digest, *numbers, *[0] * (NUMBERS - len(numbers)))
        posted = Posted(status, message, report, self.count, mark_queue(self._data_device))
        with self._talking():
            self._wire.post(message)
        self.open.append(posted)
        if not self.aborted:
            self._before_abort = posted.queued
        return posted

    def _next_round(self) -> list[list[int]]:
        with self._talking():
            messages = self._wire.collect(self.timeout or self._default_timeout)
        self.rounds += 1
        return [*map(list, _MESSAGE.iter_unpack(messages))]

    def _collect(self) -> None:
        """Take the answer to the oldest open status. Raises if the ranks differ, or posts again if others only read."""
        posted, rows = self.open[0], self._next_round()
        mine, everyone = posted.status, [posted.status]
        if mine.role >= Arrival.AWAY or any(row[0] != mine.digest for row in rows):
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
        posted.answer = [row[1:] for row in rows]

    def _compare(self, posted: Posted) -> tuple[list[Status], list[StatusReport]]:
        """Every rank's whole status. The later ones of ranks that have run ahead are taken off the wire."""
        report = posted.report or StatusReport(posted.status.activity + users_line(sys._getframe()))
        everyone, reports, depths = zip(
            *self._gather_pickles(pickle.dumps((posted.status, report, len(self.open)))), strict=True
        )
        for _ in range(max(depths) - len(self.open)):
            self._wire.post(posted.message)
        for _ in range(max(depths) - 1):
            self._next_round()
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
        if self._data_device.type != "cpu":
            self._before_abort.synchronize()
            self._gather_numbers([0])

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
            self.gates.clear()
            self.data.renew()
        if error := statuses.unequal_writes(self.ranks, everyone):
            raise shared(error)

    def _confirm(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure
        while self.open:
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
        """For the watchdog, since a rank that has run ahead may be stuck in a collective that no other has joined."""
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

    def exchange(self, activity: str, numbers: Sequence[int], role: Arrival = Arrival.CALLING) -> list[list[int]]:
        """Every rank's numbers, once all are about to do `activity`. Otherwise an error that says what each does."""
        if len(self.ranks) == 1:
            return [[*numbers, *[0] * (NUMBERS - len(numbers))]]
        with self.lock:
            self._confirm()
            self._begin(activity)
            posted = self._post(activity, role, numbers, None)
            self._confirm()
        assert posted.answer
        return posted.answer

    def run_ahead(self, activity: str, premises: Mapping[str, str], numbers: Sequence[int]) -> Posted:
        """As `exchange`, with no wait. `premises` must be equal on all ranks, and each key names one for a message."""
        with self.lock:
            if self._failure:
                self._confirm()
            self._begin(activity)
            report = StatusReport(activity + users_line(sys._getframe()))
            posted = self._post(activity, Arrival.CALLING, numbers, report, (*premises.items(),))
            self.count += 1
        return posted

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's 32-bit numbers. Use it right after an exchange which has shown that all have as many."""
        with self.lock:
            return self._gather_numbers(numbers)

    def gather_objects(self, value: T) -> list[T]:
        if len(self.ranks) == 1:
            return [value]
        data, activity = pickle.dumps(value), self.activity.removeprefix(_WITHIN)
        lengths = [theirs[0] for theirs in self.exchange(_WITHIN + activity, [len(data)])]
        with self.lock:
            return self._gather_pickles(data, lengths)

    def report(self, error: Exception) -> None:
        """Tell the ranks that wait at the next exchange why this one will not go on."""
        if len(self.ranks) > 1:
            with self.lock:
                self._confirm()
                self._post("failing", Arrival.FAILED, (), portable(error))
                self._collect()

    def report_absence(self, rounds: int, doing: str) -> None:
        """For the watchdog: tell a rank that waits, after so many `rounds`, where this one is instead."""
        with self.lock:
            if self.rounds == rounds and not self.open:
                self._post("away", Arrival.AWAY, (), StatusReport(doing))
                self._collect()

    def note_write(self, *description: object) -> None:
        """Within a backward pass their order does not count: with offload, autograd runs on two threads."""
        if _torch.backward_pass() < 0:
            self.writes = zlib.crc32(repr(description).encode(), self.writes)
        else:
            checksum = zlib.crc32(repr(description).encode())
            self.writes = (self.writes + checksum) % (1 << 32)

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
