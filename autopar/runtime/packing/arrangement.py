"""Gives each live token of one batch its place in the packed tensors. Every rank works out the same."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from autopar.ir.tokens import Grid, Index, Mask, Packing, Selection
from autopar.runtime.packing.bins import capacity, fill_bins
from autopar.runtime.packing.sequences import linked_grids, live_tokens, sequence_numbers
from autopar.runtime.packing.survey import Reach, Survey

FILLER = -1
_UNEVEN = 1.04  # up to this many times an even share, a rank's extra tokens cost less than an all-to-all
# What a sequence's queries see: all keys, those up to themselves, a band of them, none, or whatever the mask says.
Pattern = Literal["full", "causal", "window", "blind", "masked", "filler"]


class Run(NamedTuple):
    """Sequences that lie one after another and can share a call of the attention kernel."""

    pattern: Pattern
    num_sequences: int
    num_queries: int  # of each
    num_keys: int
    # For "window" and "masked": the sequence's row in the batch, and the positions of its queries and of its keys.
    origin: tuple[int, np.ndarray, np.ndarray] | None = None
    window: tuple[int, int] | None = None  # for "window": the farthest that a query sees back, and ahead


class Arrangement:
    """Attention needs whole sequences, so an attended selection is `num_bins` equal bins of them.

    A rank holds one bin or several. Any other selection is split evenly, token by token.
    """

    def __init__(self, packing: Packing, survey: Survey, num_bins: int, num_ranks: int) -> None:
        self.packing, self.survey, self.num_bins, self._num_ranks = packing, survey, num_bins, num_ranks
        self.indices: Sequence[Index] = ()  # those that the graph takes, by number
        # For each place of a selection, the token's number in its grid, counted row by row.
        self._tokens: dict[Selection, np.ndarray] = {}
        # For each bin of an attended grid, its sequences' tokens.
        self._sequences: dict[Grid, list[list[np.ndarray]]] = {}
        self._runs: dict[tuple[int, int, int], list[Run]] = {}
        self._arrays: dict[int, np.ndarray] = {}
        live = live_tokens(survey)
        for grids in linked_grids([*packing.masks]):
            self._bin_sequences(grids, live)
        for selection in packing.selections:
            if not selection.attended:
                self._spread_tokens(selection)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(self._tokens[selection]) for selection in self.packing.selections)

    def num_live(self, selection: Selection) -> int:
        return int(np.count_nonzero(self._tokens[selection] != FILLER))

    def _bin_sequences(self, grids: list[Grid], live: dict[Grid, np.ndarray]) -> None:
        numbers = sequence_numbers(self.survey, grids, live)
        total = max(int(each.max(initial=-1)) for each in numbers.values()) + 1
        lengths = {grid: np.bincount(numbers[grid], minlength=total) for grid in grids}
        rows, rows_per_bin = np.zeros(total, int), -(-self.survey.shape(grids[0])[0] // self.num_bins)
        for grid in grids:
            rows[numbers[grid]] = np.nonzero(live[grid])[0]
        loads = np.sum([*lengths.values()], 0)
        bins = fill_bins(loads, self.num_bins, rows // rows_per_bin)
        if any(np.bincount(bins, lengths[x], 1).max() > rows_per_bin * live[x].shape[1] for x in grids):
            bins = rows // rows_per_bin  # the memory limit has been checked for no more than this
        order = np.argsort(-loads, kind="stable")
        for grid in grids:
            sequences = np.split(np.flatnonzero(live[grid]), lengths[grid].cumsum()[:-1])
            self._sequences[grid] = [[sequences[at] for at in order[bins[order] == n]] for n in range(self.num_bins)]
            parts = [np.concatenate([np.empty(0, int), *each]) for each in self._sequences[grid]]
            self._lay_out(Selection(grid, attended=True), parts, rows_per_bin * live[grid].shape[1])

    def _spread_tokens(self, selection: Selection) -> None:
        """They keep the order that attention has them in, so few change ranks. None does if that is nearly even."""
        wanted = np.any([self.survey.needs[need] for need in selection.needs], 0).ravel()
        most, attended = -(-len(wanted) // self._num_ranks), Selection(selection.grid, attended=True)
        order = self._tokens.get(attended, np.arange(len(wanted)))
        shares = np.array_split(order, self.num_bins if attended in self._tokens else self._num_ranks)
        parts = [share[(share != FILLER) & wanted[share]] for share in shares]
        even = min(_UNEVEN * sum(map(len, parts)), most * self._num_ranks) / len(parts)
        if len(parts) == 1 or max(map(len, parts)) > even:
            parts = np.array_split(np.concatenate(parts), self._num_ranks)
        self._lay_out(selection, parts, most * self._num_ranks // len(parts))

    def _lay_out(self, selection: Selection, parts: list[np.ndarray], most: int) -> None:
        places = np.full((len(parts), capacity(max(map(len, parts)), most, self._num_ranks // len(parts))), FILLER)
        for room, part in zip(places, parts, strict=True):
            room[: len(part)] = part
        self._tokens[selection] = places.ravel()

    def index(self, number: int) -> np.ndarray:
        if number not in self._arrays:
            self._arrays[number] = self._index(self.indices[number])
        return self._arrays[number]

    def _index(self, index: Index) -> np.ndarray:
        (rows, length), (start, width) = self.survey.shape(index.grid), self.survey.sizes.fill(index.window)
        if index.target:
            tokens = self._tokens[index.target].reshape(-1, 1)
        else:
            tokens = np.arange(rows * length).reshape(rows, length)[:, start : start + width]
        if index.source:
            places = np.full(rows * length + 1, FILLER)
            places[self._tokens[index.source]] = np.arange(len(self._tokens[index.source]))
            found, lacking = places[tokens], places[tokens] == FILLER
        else:
            row, position = tokens // length, tokens % length - start
            one_row, one_position = index.broadcast
            found = row * (not one_row) * (1 if one_position else width) + position * (not one_position)
            lacking = (position < 0) | (position >= width)
        lacking |= tokens == FILLER
        if index.only:
            lacking |= ~self.survey.needs[index.only].ravel()[tokens]
        if index.marks_filler or not index.target:
            found = np.where(lacking, FILLER, found)
        else:  # each copies a live token before it, which is on the same rank if that has any
            real = np.where(lacking.ravel(), 0, np.arange(1, found.size + 1))
            found = np.append(np.append(found[~lacking], 0)[0], found)[np.maximum.accumulate(real)].reshape(found.shape)
        return found if index.ndim == 2 else found.ravel()

    def runs(self, mask_number: int, share: int, num_shares: int) -> list[Run]:
        """What attention does with one of the equal shares of its tokens, from their start to their end."""
        if (key := (mask_number, share, num_shares)) not in self._runs:
            count, mask = self.num_bins // num_shares, self.packing.masks[mask_number]
            bins = range(share * count, (share + 1) * count)
            self._runs[key] = [run for number in bins for run in self._runs_in_bin(mask, number)]
        return self._runs[key]

    def _runs_in_bin(self, mask: Mask, number: int) -> list[Run]:
        sides = [self._sequences[grid][number] for grid in (mask.queries, mask.keys)]
        singles = [self._run_of(mask, queries, keys) for queries, keys in zip(*sides, strict=True)]
        runs: list[Run] = []
        for _, alike in itertools.groupby(singles, lambda run: id(run) if run.origin else run):
            first, *others = alike
            runs.append(first._replace(num_sequences=1 + len(others)))
        sizes = (len(self._tokens[Selection(grid, attended=True)]) for grid in (mask.queries, mask.keys))
        spare = [size // self.num_bins - sum(map(len, side)) for size, side in zip(sizes, sides, strict=True)]
        return [*runs, Run("filler", 1, spare[0], spare[1])] if any(spare) else runs

    def _run_of(self, mask: Mask, queries: np.ndarray, keys: np.ndarray) -> Run:
        """All the keys that a live query sees are live, so their number tells whether it sees the whole sequence."""
        if not len(queries):
            return Run("filler", 1, 0, len(keys))
        reach, sizes = self.survey.reaches[mask], (1, len(queries), len(keys))
        row, positions = int(queries[0]) // reach.seen.shape[1], queries % reach.seen.shape[1]
        seen, origin = reach.seen[row, positions], (row, positions, keys % reach.visible.shape[1])
        if not seen.any() and not mask.spelt_out:
            return Run("blind", *sizes)
        if reach.plain[row, positions].all():
            if (seen == len(keys)).all():
                return Run("full", *sizes)
            up_to_itself = mask.queries == mask.keys and (reach.last[row, positions] == positions).all()
            if up_to_itself and (seen == np.arange(1, len(seen) + 1)).all():
                return Run("causal", *sizes)
            if mask.queries == mask.keys and (window := _window(positions, reach, row)):
                return Run("window", *sizes, origin, window)
        return Run("masked", *sizes, origin)


def _window(positions: np.ndarray, reach: Reach, row: int) -> tuple[int, int] | None:
    """How far back and ahead the tokens at these positions see among one another, if that is alike for all."""
    own, (first, last) = np.arange(len(positions)), (np.searchsorted(positions, x[row, positions]) for x in reach[:2])
    back, ahead = int((own - first).max()), int((last - own).max())
    is_band = (first == np.maximum(own - back, 0)) & (last == np.minimum(own + ahead, own[-1]))
    has_no_gap = reach.seen[row, positions] == last - first + 1
    return (back, ahead) if min(back, ahead) >= 0 and (is_band & has_no_gap).all() else None
