"""With batch="local": moves whole sequences from the ranks that have many tokens to those that have few.

Each rank packs its own batch. Its attended tokens are then dispatched to the ranks that compute them, and their values
are combined on their own rank again, as for experts. So a rank's loss is its own, and the gradients' average is DDP's.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from autopar.runtime.packing.bins import capacity, even_out
from autopar.runtime.packing.runs import Keys, Run, merged

_UNEVEN = 1.08  # the busiest rank's work, over what it would be. Below this, the messages cost more than they save.


class TreeAttention(NamedTuple):
    """Under one mask."""

    runs: list[Run]  # one for each sequence
    keys: list[tuple[int, int]]  # the ranges of the tree's tokens that those read, in order


class Tree(NamedTuple):
    """Sequences that share a prefix, or one by itself. It says all that another rank needs to attend within it."""

    length: int
    attention: list[TreeAttention]


class Load(NamedTuple):
    """One rank's batch or microbatch. Its work is counted in attended tokens."""

    trees: list[Tree]
    staying: float  # the work that cannot move, such as the head's
    room: int  # the most tokens that the rank has memory for


class RankOffer(NamedTuple):
    """What a rank tells the others of its call."""

    graph: Hashable  # equal where the ranks would compute a token alike
    loads: list[Load]


class Route(NamedTuple):
    """An all-to-all. The result takes `places` among the rank's own rows, followed by those that it has received."""

    sent: np.ndarray
    sends: list[int]
    receives: list[int]
    places: np.ndarray


class Assignment(NamedTuple):
    """The tokens that one rank computes: the trees that it keeps, those that it receives, and filler."""

    dispatch: Route
    combine: Route
    attention: list[tuple[list[Run], Keys | None]]  # for each mask


def tree_attention(runs: Sequence[Run], keys: np.ndarray) -> TreeAttention:
    ranges = np.split(keys, np.flatnonzero(np.diff(keys) != 1) + 1)
    return TreeAttention([*runs], [(int(x[0]), int(x[-1]) + 1) for x in ranges if len(x)])


def assign(loads: Sequence[Load]) -> list[np.ndarray] | None:
    """For each rank, the ranks that compute its trees. None if that gains too little."""
    lengths = np.array([tree.length for load in loads for tree in load.trees], int)
    counts, staying = [len(load.trees) for load in loads], np.array([load.staying for load in loads])
    owners = np.repeat(np.arange(len(loads)), counts)
    ranks = even_out(lengths, owners, staying, np.array([load.room for load in loads]))
    before, after = ((staying + np.bincount(each, lengths, len(loads))).max() for each in (owners, ranks))
    return np.split(ranks, np.cumsum(counts)[:-1]) if before > _UNEVEN * after else None


def assignment_for(me: int, loads: Sequence[Load], ranks: Sequence[np.ndarray], num_own: int, masks: int) -> Assignment:
    """`ranks` is what `assign` gives. `num_own` counts the rank's own packed tokens with their filler."""
    mine = [
        [tree for tree, rank in zip(x.trees, to, strict=True) if rank == me] for x, to in zip(loads, ranks, strict=True)
    ]
    kept_trees, mine[me] = mine[me], []
    receives = [sum(tree.length for tree in trees) for trees in mine]
    destinations = np.repeat(ranks[me], [tree.length for tree in loads[me].trees])
    by_rank = np.argsort(destinations, kind="stable")
    kept, sent = by_rank[destinations[by_rank] == me], by_rank[destinations[by_rank] != me]
    sends = np.bincount(destinations[sent], minlength=len(loads)).tolist()
    num_live = len(kept) + sum(receives)
    num_held = capacity(num_live, loads[me].room, 1)
    held = np.concatenate([kept, num_own + np.arange(sum(receives))])
    own = np.empty(len(destinations), int)
    own[kept], own[sent] = np.arange(len(kept)), num_held + np.arange(len(sent))
    trees = [*kept_trees, *itertools.chain(*mine)]
    return Assignment(
        Route(sent, sends, receives, _with_filler(held, num_held)),
        Route(np.arange(len(kept), num_live), receives, sends, _with_filler(own, num_own)),
        [_attention(trees, mask, num_held) for mask in range(masks)],
    )


def _with_filler(places: np.ndarray, count: int) -> np.ndarray:
    """It copies the last live token."""
    return np.append(places, np.full(count - len(places), places[-1] if len(places) else 0))


def _attention(trees: Sequence[Tree], mask: int, count: int) -> tuple[list[Run], Keys | None]:
    *starts, end = itertools.accumulate((tree.length for tree in trees), initial=0)
    runs = merged([run for tree in trees for run in tree.attention[mask].runs])
    runs += [Run("filler", 1, count - end, count - end)] if end < count else []
    ranges = [at + np.arange(*x) for tree, at in zip(trees, starts, strict=True) for x in tree.attention[mask].keys]
    places = np.concatenate([*ranges, np.arange(end, count)])
    return runs, None if np.array_equal(places, np.arange(count)) else Keys(places, np.array([0, len(places)]))
