"""Gives each live token of one batch its place in the packed tensors. Every rank works out the same."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from autopar.ir.tokens import Grid, Index, Mask, Packing, Selection
from autopar.runtime.packing.balance import Assignment, Tree, tree_attention
from autopar.runtime.packing.bins import capacity, cut_evenly, fill_bins
from autopar.runtime.packing.prefixes import TokenSlice, refined, representatives, trees_of
from autopar.runtime.packing.runs import Keys, Run, keys_of, runs_of
from autopar.runtime.packing.sequences import linked_grids, live_tokens, sequences_of
from autopar.runtime.packing.survey import Survey

Exchange = Callable[[Tensor, int, bool], Tensor]  # takes rows, the exchange's number, and whether it combines
FILLER = -1
_UNEVEN = 1.04  # up to this many times an even share, a rank's extra tokens cost less than an all-to-all
COST_OF_CUTTING = 0.15  # the same share for an all-to-all of keys in every layer


class Shares(NamedTuple):
    """Among whom the tokens are shared out."""

    num_ranks: int
    num_bins: int = 1  # attention gives each rank one bin or several
    num_microbatches: int = 1  # each has an Arrangement of its own
    by_rows: bool = False  # a microbatch must hold the rows that it has of dense tensors


class Arrangement:
    """An attended selection is equal bins of sequences, or of slices of them. Any other is split token by token."""

    def __init__(self, packing: Packing, survey: Survey, shares: Shares) -> None:
        self.packing, self.survey, self.shares = packing, survey, shares
        self.indices: Sequence[Index] = ()  # those that the graph takes, by number
        self.is_cut = False  # some tokens attend to keys in another bin
        self.exchange: Exchange | None = None  # set if ranks compute one another's sequences
        self._num_assigned = 0
        # For each place of a selection, the token's number in its grid, counted row by row.
        self._tokens: dict[Selection, np.ndarray] = {}
        self._live: dict[Selection, np.ndarray] = {}  # a flag for each token
        self._representatives: dict[Selection, np.ndarray] = {}  # where tokens share entries
        self._bins: dict[Grid, list[list[TokenSlice]]] = {}
        self._trees: dict[Grid, list[list[TokenSlice]]] = {}
        self._attention: dict[int, tuple[list[list[Run]], Keys | None]] = {}
        self._arrays: dict[int, np.ndarray] = {}
        live = live_tokens(survey)
        for grids in linked_grids([*packing.masks]):
            self._bin_sequences(grids, live)
        for selection in packing.selections:
            if not selection.attended:
                self._spread_tokens(selection)

    @property
    def counts(self) -> tuple[int, ...]:
        """As if all microbatches had this one's tokens."""
        counts = [len(self._tokens[x]) for x in self.packing.selections]
        if self.packing.balanced:
            counts.append(self._num_assigned or self.num_packed(self.packing.balanced))
        return tuple(count * self.shares.num_microbatches for count in counts)

    def num_packed(self, selection: Selection) -> int:
        return len(self._tokens[selection])

    def num_live(self, selection: Selection) -> int:
        return int(np.count_nonzero(self._live[selection]))

    def num_distinct(self, selection: Selection) -> int:
        return int(np.count_nonzero(self._tokens[selection] != FILLER))

    @property
    def num_tokens(self) -> int:
        return sum({selection.grid: len(flags) for selection, flags in self._live.items()}.values())

    @property
    def num_computed(self) -> int:
        """Of those, in the first layers. Without a packed attention, they compute all."""
        attended = {x.grid: self.num_distinct(x) for x in self._live if x.attended}
        dense = {x.grid: len(flags) // self.shares.num_microbatches for x, flags in self._live.items()}
        return sum((dense | attended).values())

    def rows_by_prefix(self) -> np.ndarray | None:
        """The rows in an order in which those that share a prefix are neighbours. None if none do."""
        for selection in (x for x in self._representatives if x.attended):
            rows, length = self.survey.shape(selection.grid)
            slices = (
                token_slice
                for tree in self._trees[selection.grid]
                for token_slice in tree
                if len(token_slice.sequence) > 1
            )
            return np.array(
                [*dict.fromkeys([*(token_slice.sequence[0] // length for token_slice in slices), *range(rows)])]
            )
        return None

    def row_loads(self) -> np.ndarray:
        """How many tokens of each row are live, in the selections that have the most."""
        grids = dict.fromkeys(selection.grid for selection in self._live)
        flags = {grid: np.any([x for each, x in self._live.items() if each.grid == grid], 0) for grid in grids}
        return np.sum([x.reshape(self.survey.shape(grid)).sum(1) for grid, x in flags.items()], 0)

    def movable_trees(self) -> list[Tree] | None:
        """Those of the one bin, in order. None if attention needs this rank's masks for any of them."""
        assert self.packing.balanced
        slices = self._bins[self.packing.balanced.grid][0]
        firsts = [at for at, token_slice in enumerate(slices) if not token_slice.start]
        starts = [0, *itertools.accumulate(token_slice.length for token_slice in slices)]
        spans = [*itertools.pairwise([*firsts, len(slices)])]
        trees = [Tree(starts[end] - starts[first], []) for first, end in spans]
        for number in range(len(self.packing.masks)):
            (runs,), keys = self._attention_of(number)
            if self.is_cut or any(run.origin for run in runs):
                return None
            singles = [run._replace(num_sequences=1) for run in runs for _ in range(run.num_sequences)]
            edges = [0, *itertools.accumulate(run.num_keys for run in singles)]
            places = keys.places if keys else np.arange(edges[-1])
            for tree, (first, end) in zip(trees, spans, strict=True):
                tree.attention.append(
                    tree_attention(singles[first:end], places[edges[first] : edges[end]] - starts[first])
                )
        return trees

    def take_on(self, assignment: Assignment, exchange: Exchange) -> None:
        """Attention then works on the tokens that this rank has been assigned."""
        self.exchange, self._num_assigned = exchange, len(assignment.dispatch.places)
        self._attention = {number: ([runs], keys) for number, (runs, keys) in enumerate(assignment.attention)}

    def _bin_sequences(self, grids: list[Grid], live: dict[Grid, np.ndarray]) -> None:
        num_bins, sequences = self.shares.num_bins, sequences_of(self.survey, grids, live)
        trees = {grid: trees_of(self.survey, grid, sequences[grid], live[grid]) for grid in grids}
        lengths = {grid: np.array([sum(x.length for x in tree) for tree in trees[grid]], int) for grid in grids}
        num_rows = -(-self.survey.shape(grids[0])[0] // self.shares.num_microbatches)
        rows, rows_per_bin = np.zeros(len(trees[grids[0]]), int), -(-num_rows // num_bins)
        for grid in grids:
            firsts = [tree[0].sequence[0] for tree in trees[grid] if len(tree[0].sequence)]
            rows[lengths[grid] > 0] = np.array(firsts, int) // live[grid].shape[1] % num_rows
        # The memory limit has been checked for the bins of a batch with no dead token.
        is_uneven = len(grids) == 1 and rows_per_bin * num_bins > (1 + COST_OF_CUTTING) * num_rows
        most_rows = num_rows / num_bins if is_uneven else rows_per_bin
        most = {x: math.ceil(live[x].shape[1] * most_rows) for x in grids}
        loads = np.sum([*lengths.values()], 0)
        bins = fill_bins(loads, num_bins, rows // rows_per_bin)
        overflows = any(np.bincount(bins, lengths[grid], 1).max() > most[grid] for grid in grids)
        even = -(-loads.sum() // num_bins)
        cuts = len(grids) == 1 and (overflows or np.bincount(bins, loads, 1).max() > (1 + COST_OF_CUTTING) * even)
        bins, order = rows // rows_per_bin if overflows else bins, np.argsort(-loads, kind="stable")
        self.is_cut |= bool(cuts)
        for grid in grids:
            selection, own = Selection(grid, attended=True), trees[grid]
            if cuts:
                self._bins[grid] = cut_evenly(own, num_bins)
            else:
                slices = ([x for at in order[bins[order] == n] for x in own[at]] for n in range(num_bins))
                self._bins[grid] = [[x for x in each if x.length or len(grids) > 1] for each in slices]
            if any(len(tree) > 1 for tree in own):
                self._representatives[selection] = representatives(own, live[grid].size)
            self._trees[grid], self._live[selection] = own, live[grid].ravel()
            parts = [np.concatenate([np.empty(0, int), *(x.tokens for x in each)]) for each in self._bins[grid]]
            self._lay_out(selection, parts, most[grid])

    def _spread_tokens(self, selection: Selection) -> None:
        """They keep the order that attention has them in, so few change ranks. None does if that is nearly even."""
        num_ranks, attended = self.shares.num_ranks, Selection(selection.grid, attended=True)
        wanted = self._live[selection] = np.any([self.survey.needs[need] for need in selection.needs], 0).ravel()
        if attended in self._representatives and selection in self.packing.shared:
            found = refined(self.survey, selection.grid, self._representatives[attended], wanted)
            self._representatives[selection], wanted = found, wanted & (found == np.arange(len(found)))
        tokens, most = np.flatnonzero(wanted), -(-len(wanted) // num_ranks // self.shares.num_microbatches)
        if attended in self._tokens:
            places = self._places(attended)[tokens]
            edges = np.arange(1, self.shares.num_bins) * (len(self._tokens[attended]) // self.shares.num_bins)
        else:
            places, edges = tokens % (most * num_ranks), np.arange(1, num_ranks) * most
        tokens = tokens[places.argsort(kind="stable")]
        parts = np.split(tokens, np.searchsorted(np.sort(places), edges))
        even = min(_UNEVEN * len(tokens), most * num_ranks) / len(parts)
        if len(parts) == 1 or max(map(len, parts)) > even:
            parts = np.array_split(tokens, num_ranks)
        self._lay_out(selection, parts, most * num_ranks // len(parts))

    def _lay_out(self, selection: Selection, parts: list[np.ndarray], most: int) -> None:
        size = capacity(max(map(len, parts)), most, self.shares.num_ranks // len(parts))
        places = np.full((len(parts), size), FILLER)
        for room, part in zip(places, parts, strict=True):
            room[: len(part)] = part
        self._tokens[selection] = places.ravel()

    def _places(self, selection: Selection) -> np.ndarray:
        """For each token of the grid, and then for FILLER, the entry that holds it."""
        places = np.full(len(self._live[selection]) + 1, FILLER)
        places[self._tokens[selection]] = np.arange(len(self._tokens[selection]))
        if selection in self._representatives:
            places[:-1] = places[self._representatives[selection]]
        places[-1] = FILLER
        return places

    def index(self, number: int) -> np.ndarray:
        if number not in self._arrays:
            self._arrays[number] = self._index(self.indices[number])
        return self._arrays[number]

    def _index(self, index: Index) -> np.ndarray:
        (rows, length), (start, width) = self.survey.shape(index.grid), self.survey.sizes.fill(index.window)
        if index.target and index.counts:
            places = self._places(index.target)
            return np.bincount(places[places != FILLER], minlength=len(self._tokens[index.target]))
        if index.target:
            tokens = self._tokens[index.target].reshape(-1, 1)
        else:
            tokens = np.arange(rows * length).reshape(rows, length)[:, start : start + width]
        if index.source:
            found = self._places(index.source)[tokens]
            lacking = found == FILLER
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
        count, by_bin = self.shares.num_bins // num_shares, self._attention_of(mask_number)[0]
        return [run for each in by_bin[share * count : (share + 1) * count] for run in each]

    def keys(self, mask_number: int) -> Keys | None:
        """None if each sequence's keys are where its queries are."""
        return self._attention_of(mask_number)[1]

    def _attention_of(self, mask_number: int) -> tuple[list[list[Run]], Keys | None]:
        if mask_number not in self._attention:
            self._attention[mask_number] = self._plan_attention(self.packing.masks[mask_number])
        return self._attention[mask_number]

    def _plan_attention(self, mask: Mask) -> tuple[list[list[Run]], Keys | None]:
        reach, selections = self.survey.reaches[mask], [Selection(x, attended=True) for x in (mask.queries, mask.keys)]
        sizes = [len(self._tokens[selection]) // self.shares.num_bins for selection in selections]
        fetches = mask.queries == mask.keys and (self.is_cut or selections[1] in self._representatives)
        places, runs, fetched = self._places(selections[1]) if fetches else np.empty(0), [], []
        for number, sides in enumerate(zip(self._bins[mask.queries], self._bins[mask.keys], strict=True)):
            keys = [keys_of(token_slice, reach) for token_slice in sides[1]]
            runs.append(runs_of(mask, reach, zip((token_slice.tokens for token_slice in sides[0]), keys, strict=True)))
            spare = [
                size - sum(token_slice.length for token_slice in side) for size, side in zip(sizes, sides, strict=True)
            ]
            if any(spare):
                runs[-1].append(Run("filler", 1, spare[0], spare[1]))
            if fetches:
                end = (number + 1) * sizes[1]
                fetched.append(np.concatenate([*(places[each] for each in keys), np.arange(end - spare[1], end)]))
        return runs, Keys(np.concatenate(fetched), np.cumsum([0, *map(len, fetched)])) if fetches else None
