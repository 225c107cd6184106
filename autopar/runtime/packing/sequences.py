"""Follows attention from the tokens that are needed to all that they see, and cuts those into sequences."""

from __future__ import annotations

import networkx as nx
import numpy as np

from autopar.ir.tokens import Grid, Mask
from autopar.runtime.packing.survey import Reach, Survey

# Under a sliding window each round adds one window. After this many, every visible token counts as live.
_MAX_ROUNDS = 4


def _spans(reach: Reach) -> tuple[np.ndarray, np.ndarray]:
    """Each query's first and last key. One that sees none is given a key, which its mask then hides."""
    own = np.minimum(np.arange(reach.first.shape[1]), reach.visible.shape[1] - 1)
    return np.where(reach.seen > 0, reach.first, own), np.where(reach.seen > 0, reach.last, own)


def _spanned(reach: Reach, queries: np.ndarray) -> np.ndarray:
    """The keys between the first and the last of any of these queries."""
    (first, last), (rows, length) = _spans(reach), reach.visible.shape
    offsets, size = np.arange(rows)[:, None] * length, rows * length + 1
    edges = np.bincount((offsets + first)[queries], None, size) - np.bincount((offsets + last + 1)[queries], None, size)
    return (edges.cumsum()[:-1] > 0).reshape(rows, length)


def live_tokens(survey: Survey) -> dict[Grid, np.ndarray]:
    """For each grid that attention works on, a flag for each token."""
    live = {grid: np.zeros(survey.shape(grid), bool) for mask in survey.reaches for grid in (mask.queries, mask.keys)}
    for need, flags in survey.needs.items():
        if need.grid in live:
            live[need.grid] |= flags
    rounds, grown = 0, True
    while grown:
        rounds, grown = rounds + 1, False
        for mask, reach in survey.reaches.items():
            queries = live[mask.queries]
            keys = reach.visible & (
                _spanned(reach, queries) if rounds <= _MAX_ROUNDS else queries.any(1, keepdims=True)
            )
            if (blind := queries & reach.blind).any():
                keys = keys | _spanned(reach, blind)
            grown |= bool((keys & ~live[mask.keys]).any())
            live[mask.keys] |= keys
    return live


def linked_grids(masks: list[Mask]) -> list[list[Grid]]:
    """Grids that cross-attention links. A rank must hold the same rows of each."""
    links = nx.Graph([(mask.queries, mask.keys) for mask in masks])
    return [sorted(grids, key=lambda grid: grid.number) for grids in nx.connected_components(links)]


def sequences_of(survey: Survey, grids: list[Grid], live: dict[Grid, np.ndarray]) -> dict[Grid, list[np.ndarray]]:
    """The tokens of each sequence, by their numbers in the grid. Linked grids get equally many sequences."""
    numbers = _sequence_numbers(survey, grids, live)
    total = max(int(each.max(initial=-1)) for each in numbers.values()) + 1
    ends = {grid: np.bincount(numbers[grid], minlength=total).cumsum() for grid in grids}
    return {grid: np.split(np.flatnonzero(live[grid]), ends[grid])[:-1] for grid in grids}


def _sequence_numbers(survey: Survey, grids: list[Grid], live: dict[Grid, np.ndarray]) -> dict[Grid, np.ndarray]:
    """For each live token in order, a number that rises wherever no attention crosses.

    So a row that holds several documents falls into several sequences. With cross-attention, a sequence is a row.
    """
    if len(grids) > 1:
        return {grid: np.nonzero(live[grid])[0] for grid in grids}
    (grid,) = grids
    tokens = low = high = np.flatnonzero(live[grid])
    row_starts = tokens - tokens % live[grid].shape[1]
    for mask, reach in survey.reaches.items():
        if mask.queries == grid:
            first, last = (row_starts + x[live[grid]] for x in _spans(reach))
            low, high = np.minimum(low, first), np.maximum(high, last)
    starts = np.zeros(len(tokens), bool)
    starts[1:] = np.maximum.accumulate(high)[:-1] < np.minimum.accumulate(low[::-1])[::-1][1:]
    return {grid: starts.cumsum()}
