"""The status messages by which ranks check that they are about to do the same thing.

Every run of collectives, such as a forward pass, a backward pass or a save, begins with one exchange of status. These
messages have one size and connections of their own, so none can be taken for data, whatever each rank is doing.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import enum
import pickle
import struct
import sys
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar.errors import AutoparError, RankError
from autopar.runtime.comm.collectives import Group, Network, lost
from autopar.runtime.comm.groups import DataGroups, gloo_group
from autopar.runtime.comm.sockets import HostSockets
from autopar.util.frames import users_line

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)
NUMBERS = 3  # of 32 bits each, which a status message carries for its sender
_STATUS = struct.Struct(f"{1 + NUMBERS}I")
_MAX_DIRECT_RANKS = 16  # up to here a rank sends its status to each of the others by itself
_SAME_CALLS = (
    "Call the model, backward, save, load, export and full_state_dict on every rank, in the same order and in the "
    "same train and grad mode."
)
_WITHIN = "in the midst of "
_CHANNELS: dict[tuple[Any, ...], ControlChannel] = {}
_SERIALS: collections.Counter[tuple[int, ...]] = collections.Counter()


class Role(enum.IntEnum):
    """How a rank comes to an exchange."""

    CALLING = 0
    READING = 1  # a sharded tensor. If the others are not, only the readers raise.
    AWAY = 2  # it is blocked elsewhere, and its watchdog answers for it
    FAILED = 3


class Status(NamedTuple):
    """Only its checksum travels, unless the ranks' differ."""

    activity: str
    role: Role
    aborted: bool  # whether an exception has cut a run of collectives short since the last exchange
    writes: int  # a checksum of the changes to weights and gradients since then


class Report(NamedTuple):
    """What a rank tells the others once their statuses differ."""

    text: str
    kind: type[Exception] = RankError


def portable(error: BaseException) -> Report:
    if isinstance(error, AutoparError):
        return Report(str(error), type(error))
    return Report(f"{type(error).__name__}: {error}")


def shared(error: E) -> E:
    """Mark an error that the other ranks know of, so that it need not be reported to them."""
    vars(error)["_autopar_shared"] = True
    return error


def is_shared(error: Exception) -> bool:
    return "_autopar_shared" in vars(error)


class ControlChannel(Network):
    """One for each set of ranks. All their models share it, so ranks that call different models notice."""

    def __init__(self, ranks: tuple[int, ...], device: torch.device) -> None:
        backend = str(dist.get_backend())
        self.data_on_gloo = backend == "gloo" or ("gloo" in backend and device.type == "cpu")
        self.on_gloo = self.data_on_gloo or ("gloo" in backend and len(ranks) <= _MAX_DIRECT_RANKS)
        device, direct = torch.device("cpu") if self.on_gloo else device, len(ranks) <= _MAX_DIRECT_RANKS
        super().__init__((len(ranks),), (ranks.index(dist.get_rank()),), device, direct and self.on_gloo)
        _SERIALS[ranks] += 1
        self.ranks, self.name = ranks, f"autopar/{hash(ranks):x}/{_SERIALS[ranks]}"
        self.default_group, self.data = dist.group.WORLD, DataGroups(self.name)
        self.lock, self.thread = threading.Lock(), threading.get_ident()
        self.count = 0  # of exchanges so far, which is the same on every rank
        self.activity = "starting"
        self.writes = 0
        self.aborted = False
        self.unfinished = 0  # runs of collectives that have begun and not ended
        self.timeout: float | None = None
        self._process_group: Any = None
        self._sockets: HostSockets | None = None
        if len(ranks) > 1 and self.on_gloo:
            self._process_group = gloo_group(ranks, f"{self.name}/control", None)
            self._default_timeout = _torch.default_timeout().total_seconds()
            if direct:
                self._sockets = HostSockets.connect(self.coordinate[0], len(ranks), self._gather_numbers)
        elif len(ranks) > 1:
            self._process_group = dist.new_group(list(ranks), use_local_synchronization=True)

    @staticmethod
    def of(ranks: tuple[int, ...], device: torch.device) -> ControlChannel:
        if (known := _CHANNELS.get((ranks, device))) is None or known.default_group is not dist.group.WORLD:
            known = _CHANNELS[ranks, device] = ControlChannel(ranks, device)
        return known

    def issue(self, group: Group, kind: str, num_bytes: float, launch: Any) -> list[Any]:
        works = launch(self._process_group)
        for work in works:
            work.wait(datetime.timedelta(seconds=self.timeout)) if self.timeout and self.on_gloo else work.wait()
        return []

    def _lost(self, error: Exception) -> RankError:
        return shared(lost(f"the status check before {self.activity}, which must happen on every rank", error))

    def _all_gather(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        try:
            return self.group((0,)).all_gather(x.to(self.device), counts).wait()
        except RuntimeError as error:
            raise self._lost(error) from error

    def _gather_statuses(self, numbers: Sequence[int]) -> Sequence[Sequence[int]]:
        if self._sockets is None:
            return self._gather_numbers(numbers)
        try:
            messages = self._sockets.all_gather(_STATUS.pack(*numbers), self.timeout or self._default_timeout)
        except OSError as error:
            raise self._lost(error) from error
        return [*_STATUS.iter_unpack(messages)]

    def _gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        mine, size = torch.from_numpy(np.array(numbers, dtype=np.uint32).view(np.int32)), len(self.ranks)
        return self._all_gather(mine, [len(numbers)] * size).cpu().numpy().view(np.uint32).reshape(size, -1).tolist()

    def _gather_pickles(self, data: bytes, lengths: Sequence[int]) -> list[Any]:
        parts = self._all_gather(torch.frombuffer(bytearray(data), dtype=torch.uint8), lengths).cpu().split([*lengths])
        return [pickle.loads(part.numpy().tobytes()) for part in parts]

    def round(
        self, activity: str, role: Role, numbers: Sequence[int] = (), report: Report | None = None
    ) -> tuple[list[Status], list[list[int]], list[Report]]:
        """One exchange, under the lock. Unless all ranks are there for the same thing, they add their reports."""
        mine = Status(activity, role, self.aborted, self.writes)
        digest = zlib.crc32(f"{activity} {role:d} {self.aborted} {self.writes}".encode())
        rows = self._gather_statuses([digest, *numbers, *[0] * (NUMBERS - len(numbers))])
        statuses, reports = [mine] * len(rows), []
        if role >= Role.AWAY or any(row[0] != digest for row in rows):
            data = pickle.dumps((mine, report or Report(activity + users_line(sys._getframe()))))
            everyone = self._gather_pickles(data, [length for (length,) in self._gather_numbers([len(data)])])
            statuses = [status for status, _ in everyone]
            if role >= Role.AWAY or any(theirs[:2] != mine[:2] for theirs in statuses):
                reports = [report for _, report in everyone]
        self.count += 1
        return statuses, [[*row[1:]] for row in rows], reports

    def exchange(self, activity: str, numbers: Sequence[int], role: Role = Role.CALLING) -> list[list[int]]:
        """Every rank's numbers, once all are about to do `activity`. Otherwise an error that says what each does."""
        if len(self.ranks) == 1:
            return [[*numbers, *[0] * (NUMBERS - len(numbers))]]
        with self.lock:
            self.activity, self.thread = activity, threading.get_ident()
            while True:
                statuses, everyone, reports = self.round(activity, role, numbers)
                if not reports:
                    self._settle(statuses)
                    return everyone
                others = {theirs[:2] for theirs in statuses if theirs.role != Role.READING}
                if role is Role.READING or len(others) > 1:
                    raise shared(self._explain(statuses, reports, role))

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
                self.round("failing", Role.FAILED, report=portable(error))

    def note_write(self, *description: Any) -> None:
        self.writes = zlib.crc32(repr(description).encode(), self.writes)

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

    def _settle(self, statuses: Sequence[Status]) -> None:
        """Act on what has happened since the last exchange that all ranks came to."""
        aborted = [rank for rank, theirs in zip(self.ranks, statuses, strict=True) if theirs.aborted]
        if aborted and not self.data_on_gloo and len(aborted) < len(self.ranks):
            problem = "NCCL cannot go on after a step that only some ranks finished, so restart the job."
            raise shared(RankError(f"{problem} {self.abort_reason()}"))
        self.aborted, self.writes = False, 0
        if aborted:
            self.data.renew()
        for rank, theirs in zip(self.ranks, statuses, strict=True):
            if theirs.writes != statuses[0].writes:
                raise shared(
                    RankError(
                        f"Rank {rank} has changed weights or gradients in another way than rank {self.ranks[0]}, so "
                        "they no longer hold one model. Make each write and each optimizer step on every rank, with "
                        "the same numbers."
                    )
                )

    def _explain(self, statuses: Sequence[Status], reports: Sequence[Report], role: Role) -> Exception:
        doing = collections.defaultdict(list)
        for rank, status, report in zip(self.ranks, statuses, reports, strict=True):
            if status.role == Role.FAILED:
                return report.kind(f"On rank {rank}: {report.text}")
            doing[report.text].append(rank)
        parts = [
            f"rank {ranks[0]} {f'and {len(ranks) - 1} more are' if ranks[1:] else 'is'} {text}"
            for text, ranks in doing.items()
        ]
        message = f"The ranks are at different calls: {'; '.join(parts)}."
        if role is Role.READING:
            what = self.activity.removeprefix("reading ")
            advice = 'Read it on every rank, and print the result on one. Outputs are whole with outputs="full".'
            return RankError(f"{message} The value of {what} was read on only some ranks, but is sharded. {advice}")
        failure = self.abort_reason() if any(theirs.aborted for theirs in statuses) else None
        return RankError(" ".join(filter(None, (message, _SAME_CALLS, failure))))
