"""Says what attention does with the slices of one bin: which keys each reads, and in what pattern."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from autopar.ir.tokens import Mask
from autopar.runtime.packing.prefixes import TokenSlice
from autopar.runtime.packing.survey import Reach

# What a sequence's queries see: all keys, those up to themselves, a band of them, none, or whatever the mask says.
# Under "causal" and "window" the queries are the last of the keys.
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


class Keys(NamedTuple):
    """The keys of all bins' runs, by their places among the packed tokens. `edges` says where each bin's begin."""

    places: np.ndarray
    edges: np.ndarray


def keys_of(token_slice: TokenSlice, reach: Reach) -> np.ndarray:
    """The slice's own tokens, and as much more of its sequence as they see."""
    if token_slice.length == len(token_slice.sequence):
        return token_slice.sequence
    row, positions = np.divmod(token_slice.tokens, reach.seen.shape[1])
    seeing = row[0], positions[reach.seen[row[0], positions] > 0]
    ends = reach.first[seeing].min(initial=positions[0]), reach.last[seeing].max(initial=positions[-1]) + 1
    start, stop = np.searchsorted(token_slice.sequence % reach.seen.shape[1], ends)
    return token_slice.sequence[start:stop]


def runs_of(mask: Mask, reach: Reach, sides: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[Run]:
    """`sides` has the tokens of each sequence's queries and keys."""
    return merged([_run_of(mask, reach, queries, keys) for queries, keys in sides])


def merged(singles: Iterable[Run]) -> list[Run]:
    """Neighbours that are alike become one run."""
    runs = []
    for _, alike in itertools.groupby(singles, lambda run: id(run) if run.origin else run):
        first, *others = alike
        runs.append(first._replace(num_sequences=1 + len(others)))
    return runs


def _run_of(mask: Mask, reach: Reach, queries: np.ndarray, keys: np.ndarray) -> Run:
    """All the keys that a live query sees are live, so their number tells whether it sees the whole sequence."""
    if not len(queries):
        return Run("filler", 1, 0, len(keys))
    sizes = 1, len(queries), len(keys)
    row, positions = int(queries[0]) // reach.seen.shape[1], queries % reach.seen.shape[1]
    seen, origin = reach.seen[row, positions], (row, positions, keys % reach.visible.shape[1])
    if not seen.any() and not mask.spelt_out:
        return Run("blind", *sizes)
    if reach.plain[row, positions].all():
        if (seen == len(keys)).all():
            return Run("full", *sizes)
        if mask.queries == mask.keys and queries[-1] == keys[-1]:
            own = np.arange(len(keys) - len(queries), len(keys))
            if (reach.last[row, positions] == positions).all() and (seen == own + 1).all():
                return Run("causal", *sizes)
            if window := _window(own, reach, *origin):
                return Run("window", *sizes, origin, window)
    return Run("masked", *sizes, origin)


def _window(own: np.ndarray, reach: Reach, row: int, queries: np.ndarray, keys: np.ndarray) -> tuple[int, int] | None:
    """How far back and ahead the queries see, if that is alike for all. `own` has their places among the keys."""
    first, last = (np.searchsorted(keys, x[row, queries]) for x in (reach.first, reach.last))
    back, ahead = int((own - first).max()), int((last - own).max())
    is_band = (first == np.maximum(own - back, 0)) & (last == np.minimum(own + ahead, own[-1]))
    has_no_gap = reach.seen[row, queries] == last - first + 1
    return (back, ahead) if min(back, ahead) >= 0 and (is_band & has_no_gap).all() else None
