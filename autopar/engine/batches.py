"""batch="per_rank": decides which of a call's inputs hold rows, and joins those."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable

from autopar.capture.arguments.call import Call
from autopar.errors import GraphBreak, OptionError
from autopar.ir.graph import name_of, type_of
from autopar.runtime.call.rows import Rows
from autopar.runtime.comm.statuses import shared
from autopar.search.batch import BatchEvidence
from autopar.search.captured import Captured

_MAX_REMEMBERED = 256


class Joiner:
    """Remembers the decision for each kind of call.

    An input that differs between the ranks has to be joined. One that is equal may be rows that happen to be, or
    something that all rows share, such as class weights. Trial captures tell which.
    """

    def __init__(self) -> None:
        self._verdicts: dict[object, tuple[int, ...]] = {}
        self.known_rows: dict[object, set[tuple[str, str]]] = collections.defaultdict(set)  # by module

    def join(self, call: Call, rows: Rows, key: object, capture: Callable[[Call], Captured]) -> Call:
        """`capture` raises a GraphBreak on every rank if it fails."""
        joined = functools.cache(lambda position: rows.join(call.tensors[position]))

        def variant(positions: tuple[int, ...]) -> Call:
            other = call.with_tensors([joined(at) if at in positions else x for at, x in enumerate(call.tensors)])
            other.rows = rows
            other.orders[: len(rows.orders)] = rows.orders
            return other

        if rows.equal and len(rows.candidates) > 1:
            key = key, rows.candidates, rows.equal
            if key not in self._verdicts:
                if len(self._verdicts) >= _MAX_REMEMBERED:
                    self._verdicts.clear()
                self._verdicts[key] = _choose(rows, lambda positions: capture(variant(positions)))
            rows.joined = self._verdicts[key]
        return variant(rows.joined)


def _choose(rows: Rows, capture: Callable[[tuple[int, ...]], Captured]) -> tuple[int, ...]:
    @functools.cache
    def attempt(positions: tuple[int, ...]) -> Captured | bool:
        """True if the shapes fit as far as a graph can go, and False if they do not."""
        try:
            return capture(positions)
        except GraphBreak as error:
            return isinstance(error.__cause__, GraphBreak)

    certain = tuple(at for at in rows.candidates if at not in rows.equal)
    but_one = [tuple(at for at in rows.candidates if at != left_out) for left_out in reversed(rows.equal)]
    chosen = next(filter(attempt, (rows.candidates, *but_one, certain or rows.candidates[:1])), rows.candidates)
    if isinstance(captured := attempt(chosen), bool):
        return chosen
    evidence, certain = BatchEvidence(captured.analysis), certain or chosen[:1]
    for position in chosen:
        without = tuple(at for at in chosen if at != position)
        if position not in certain and not evidence.goes_with(position, certain) and attempt(without):
            chosen = without
    return chosen


def require_batch(captured: Captured, rows: Rows, is_part: bool) -> None:
    """Refuse a graph in which joining has let the ranks' sequences see each other.

    For a part of a model that runs in Python, any input that is as long as the batch may be made from the rows.
    """
    evidence = BatchEvidence(captured.analysis)
    for position, node in enumerate(evidence.inputs):
        if is_part:
            reason = evidence.attention_along(position) if type_of(node).shape[:1] == (rows.total,) else None
        else:
            reason = evidence.objection(position, rows.joined) if position in rows.joined else None
        if reason:
            raise shared(
                OptionError(
                    f'batch="per_rank" joins the ranks\' inputs along their first dimension, but that of '
                    f"{name_of(node)} is not the batch: {reason}. Put the batch first, as batch_first=True does, "
                    'or pass the whole batch on every rank, with batch="global".'
                )
            )
