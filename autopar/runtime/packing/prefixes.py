"""Finds the prefixes that a batch's sequences have in common.

Sorted by their tokens, the sequences form a trie: each shares as much with the one before it as with any earlier one.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from autopar.ir.tokens import Grid
from autopar.runtime.packing.survey import Survey

# Sharing costs a copy of the keys, so it must save this much of a sequence, and of the batch. A start token does not.
_LEAST_SHARE = 1 / 16


class TokenSlice(NamedTuple):
    """The tokens of a sequence from `start` to `stop`, which are computed together. They may attend to all of it."""

    sequence: np.ndarray
    start: int
    stop: int

    @property
    def tokens(self) -> np.ndarray:
        return self.sequence[self.start : self.stop]

    @property
    def length(self) -> int:
        return self.stop - self.start


def trees_of(survey: Survey, grid: Grid, sequences: list[np.ndarray], live: np.ndarray) -> list[list[TokenSlice]]:
    """Groups of sequences that begin alike. Each slice leaves out the prefix that the one before it has too."""
    apart = [[TokenSlice(each, 0, len(each))] for each in sequences]
    columns = [marks for source, marks in survey.marks.items() if source.grid == grid and source.attended]
    if len(sequences) < 2 or not columns or not _may_share(sequences, values := np.hstack(columns)):
        return apart
    if grid in survey.packing.from_the_start:
        marks = _histories(survey, grid, live)
    else:
        marks = np.hstack([values, *_seen_keys(survey, grid, live)])
    ordered = sorted(sequences, key=lambda each: marks[each].tobytes())
    starts = [0, *(_common_length(marks[before], marks[each]) for before, each in itertools.pairwise(ordered))]
    if sum(starts) < _LEAST_SHARE * sum(map(len, sequences)):
        return apart
    trees: list[list[TokenSlice]] = []
    for sequence, start in zip(ordered, starts, strict=True):
        if not start:
            trees.append([])
        trees[-1].append(TokenSlice(sequence, start, len(sequence)))
    return trees


def _may_share(sequences: list[np.ndarray], values: np.ndarray) -> bool:
    """A quick look at the shortest prefix that would count, which settles most batches that share nothing."""
    length = 1 + int(_LEAST_SHARE * min(map(len, sequences)))
    return len({values[each[:length]].tobytes() for each in sequences}) < len(sequences)


def _num_equal(before: np.ndarray, own: np.ndarray) -> int:
    length = min(len(before), len(own))
    return int(np.append((before[:length] != own[:length]).any(1), True).argmax())


def _common_length(before: np.ndarray, own: np.ndarray) -> int:
    common = _num_equal(before, own)
    return common if common > _LEAST_SHARE * len(own) else 0


def _seen_keys(survey: Survey, grid: Grid, live: np.ndarray) -> list[np.ndarray]:
    """For each mask, how many tokens back a token's first and last keys are.

    One that looks ahead, skips a key or has a bias that is not compared gets a mark that no other token has.
    """
    ranks, positions = live.cumsum(1), np.arange(live.shape[1])
    unique, found = -1 - np.arange(live.size).reshape(live.shape), []
    for mask, reach in survey.reaches.items():
        if mask.queries == grid:
            first, last = (np.take_along_axis(ranks, x.clip(0, positions[-1]), 1) for x in (reach.first, reach.last))
            is_known = reach.plain | (mask in survey.packing.compared)
            looks_back = is_known & (reach.last <= positions) & (reach.seen == last - first + 1)
            gets_zeros = (reach.seen == 0) & (not mask.spelt_out)
            found += [np.where(looks_back, 1 + ranks - x, unique * ~gets_zeros).reshape(-1, 1) for x in (first, last)]
    return found


def _histories(survey: Survey, grid: Grid, live: np.ndarray) -> np.ndarray:
    """A mark that two tokens share if their rows are equal in every respect up to them, also in their dead tokens."""
    flags = [x.reshape(-1, 1) for x in (live, *(x for need, x in survey.needs.items() if need.grid == grid))]
    columns = [marks for source, marks in survey.marks.items() if source.grid == grid]
    rows = np.hstack([*flags, *columns, *(x * flags[0] for x in _seen_keys(survey, grid, live))]).reshape(
        *live.shape, -1
    )
    found = np.arange(live.size).reshape(live.shape)
    for before, row in itertools.pairwise(sorted(range(len(rows)), key=lambda at: rows[at].tobytes())):
        common = _num_equal(rows[before], rows[row])
        found[row, :common] = found[before, :common]
    return found.reshape(-1, 1)


def representatives(trees: list[list[TokenSlice]], num_tokens: int) -> np.ndarray:
    """For each token of the grid, the one that is computed in its place."""
    found = np.arange(num_tokens)
    for tree in trees:
        for before, token_slice in itertools.pairwise(tree):
            found[token_slice.sequence[: token_slice.start]] = found[before.sequence[: token_slice.start]]
    return found


def refined(survey: Survey, grid: Grid, attended: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`attended` has the representatives for attention. The `wanted` tokens may still differ, as in their labels."""
    found, tokens = np.arange(len(attended)), np.flatnonzero(wanted)
    tokens = tokens[np.bincount(attended[tokens], minlength=1)[attended[tokens]] > 1]
    if len(tokens):
        columns = [
            marks[tokens] for source, marks in survey.marks.items() if source.grid == grid and not source.attended
        ]
        marks = np.hstack([attended[tokens, None], *columns])
        _, firsts, classes = np.unique(marks.view(f"V{marks.strides[0]}")[:, 0], return_index=True, return_inverse=True)
        found[tokens] = tokens[firsts][classes]
    return found
