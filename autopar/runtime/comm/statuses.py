"""What a rank says of itself in an exchange, and the errors for ranks that say different things."""

from __future__ import annotations

import collections
import enum
import zlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from autopar.errors import AutoparError, RankError

E = TypeVar("E", bound=BaseException)
Premises = tuple[tuple[str, str], ...]  # what must be equal on all ranks, by name
_SAME_CALLS = (
    "Call the model, backward, save, load, export and full_state_dict on every rank, in the same order and in the "
    "same train and grad mode. For work on one rank, let all enter autopar.unsharded(model) first."
)
_SAME_BATCH = (
    'With batch="global" every rank passes the same whole batch to the same model. If each rank loads its own rows, '
    'pass batch="per_rank", or batch="local" for DDP\'s meaning.'
)


class ReadAlone(RankError):
    """This rank has read a value that the others have not. They go on undisturbed."""


class Arrival(enum.IntEnum):
    """How a rank comes to an exchange."""

    CALLING = 0
    READING = 1  # a sharded tensor. If the others are not, only the readers raise.
    AWAY = 2  # it is blocked elsewhere, and its watchdog answers for it
    FAILED = 3


class Status(NamedTuple):
    """Only its digest travels, unless the ranks' differ."""

    activity: str
    role: Arrival
    aborted: bool  # whether an exception has cut a run of collectives short since the last exchange
    writes: int  # a checksum of the changes to weights and gradients so far
    premises: Premises | None  # of a rank that runs ahead
    has_saved_shards: bool  # by pickling them, since the last exchange

    @property
    def digest(self) -> int:
        return zlib.crc32(f"{self.activity} {self.role:d} {self[2:]}".encode())


class StatusReport(NamedTuple):
    """What a rank tells the others once their statuses differ."""

    text: str
    kind: type[Exception] = RankError


def portable(error: BaseException) -> StatusReport:
    if isinstance(error, AutoparError):
        return StatusReport(str(error), type(error))
    return StatusReport(f"{type(error).__name__}: {error}")


def shared(error: E) -> E:
    """Mark an error that the other ranks know of, so that it need not be reported to them."""
    vars(error)["_autopar_shared"] = True
    return error


def is_shared(error: Exception) -> bool:
    return "_autopar_shared" in vars(error)


def lone_shards(rank: int) -> RankError:
    return RankError(
        f"Rank {rank} has pickled its own shards of the weights, as by torch.save, and another rank has not. That file "
        "holds only a part of the model. Use autopar.save, or save on one rank inside autopar.unsharded(model)."
    )


def unequal_writes(ranks: Sequence[int], everyone: Sequence[Status]) -> RankError | None:
    if len({theirs.has_saved_shards for theirs in everyone}) > 1:
        return lone_shards(next(rank for rank, theirs in zip(ranks, everyone, strict=True) if theirs.has_saved_shards))
    for rank, theirs in zip(ranks, everyone, strict=False):
        if theirs.writes != everyone[0].writes:
            return RankError(
                f"Rank {rank} has changed weights or gradients in another way than rank {ranks[0]}, so they no longer "
                "hold one model. Make each write and each optimizer step on every rank, with the same numbers."
            )
    return None


def explain(
    ranks: Sequence[int],
    mine: Status,
    everyone: Sequence[Status],
    reports: Sequence[StatusReport],
    abort_reason: str | None,
) -> Exception:
    doing = collections.defaultdict(list)
    for rank, status, report in zip(ranks, everyone, reports, strict=True):
        if status.role == Arrival.FAILED:
            return report.kind(f"On rank {rank}: {report.text}")
        doing[report.text].append(rank)
    if all(theirs[:2] == mine[:2] for theirs in everyone):
        if abort_reason:
            return RankError(f"Another rank has left its last step with an exception. {abort_reason}")
        return unequal_writes(ranks, everyone) or RankError(_wrong_premise(ranks, everyone, mine.activity))
    parts = [
        f"rank {some[0]} {f'and {len(some) - 1} more are' if some[1:] else 'is'} {text}" for text, some in doing.items()
    ]
    message = f"The ranks are at different calls: {'; '.join(parts)}."
    if mine.role is Arrival.READING:
        what = mine.activity.removeprefix("reading ")
        advice = 'Read it on every rank, and print the result on one. Outputs are whole with outputs="full", '
        advice += "and weights inside autopar.unsharded(model)."
        return ReadAlone(f"{message} The value of {what} was read on only some ranks, but is sharded. {advice}")
    return RankError(" ".join(filter(None, (message, _SAME_CALLS, abort_reason))))


def _wrong_premise(ranks: Sequence[int], everyone: Sequence[Status], activity: str) -> str:
    rank, own = next((rank, x.premises) for rank, x in zip(ranks, everyone, strict=True) if x.premises is not None)
    other, theirs = next((rank, x.premises) for rank, x in zip(ranks, everyone, strict=True) if x.premises != own)
    if theirs is None:
        return (
            f"While {activity}, rank {rank} has repeated an earlier step, but rank {other} passed different inputs, or "
            f"has a hook or a setting of the model's that has changed on it alone. {_SAME_BATCH}"
        )
    a, b = dict(own), dict(theirs)
    name = next(name for name in a | b if a.get(name) != b.get(name))
    values = f"{a.get(name, 'none')} on rank {rank}, but {b.get(name, 'none')} on rank {other}"
    return f"While {activity}, the ranks have {name}: {values}. {_SAME_BATCH if 'inputs' in name else _SAME_CALLS}"
