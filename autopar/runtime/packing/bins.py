"""Shares sequences out so that the ranks get equally many tokens."""

from __future__ import annotations

import heapq

import numpy as np

from autopar.runtime.packing.prefixes import TokenSlice

# A count is rounded up to this many leading bits. That costs under 2% in filler, and lets steps share their shapes.
_SIGNIFICANT_BITS = 7
_MAX_SWAPS = 16
_LONG = 1.5  # bins


def fill_bins(lengths: np.ndarray, num_bins: int, as_dense: np.ndarray) -> np.ndarray:
    """Each sequence's bin. `as_dense` has those in which a split by rows puts them, and wins a tie."""
    if num_bins == 1 or not len(lengths):
        return as_dense
    bins, lightest = np.empty_like(as_dense), [(0, number) for number in range(num_bins)]
    for sequence in np.argsort(-lengths, kind="stable"):
        load, bins[sequence] = lightest[0]
        heapq.heapreplace(lightest, (load + int(lengths[sequence]), lightest[0][1]))
    for _ in range(_MAX_SWAPS):
        if not _swap(lengths, bins, np.zeros(num_bins), np.full(num_bins, np.inf)):
            break
    return min(as_dense, bins, key=lambda each: np.bincount(each, lengths).max())


def even_out(lengths: np.ndarray, bins: np.ndarray, fixed: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Each sequence's new bin. Few leave their own. A bin also has a `fixed` load, which takes no room."""
    count, most = len(bins), _MAX_SWAPS * len(fixed) // 2
    bins = np.append(bins, np.arange(len(fixed)).repeat(most))  # a trade for an empty sequence is a move
    lengths = np.append(lengths, np.zeros(len(bins) - count, int))
    for _ in range(most):
        if not _swap(lengths, bins, fixed, room):
            break
    return bins[:count]


def _swap(lengths: np.ndarray, bins: np.ndarray, fixed: np.ndarray, room: np.ndarray) -> bool:
    """Trades the two sequences that best even out the fullest bin and the emptiest, if any do."""
    held = np.bincount(bins, lengths, len(fixed))
    loads = held + fixed
    full, empty = (np.flatnonzero(bins == at) for at in (loads.argmax(), loads.argmin()))
    moved = np.subtract.outer(lengths[full], lengths[empty])
    gaps = np.where(moved > (room - held)[loads.argmin()], np.inf, np.abs(np.ptp(loads) - 2 * moved))
    if not gaps.size or gaps.min() >= np.ptp(loads):
        return False
    row, column = np.unravel_index(gaps.argmin(), gaps.shape)
    pair = [full[row], empty[column]]
    bins[pair] = bins[pair[::-1]]
    return True


def cut_evenly(trees: list[list[TokenSlice]], num_bins: int) -> list[list[TokenSlice]]:
    """Bins of equally many tokens, whose edges may lie within a sequence.

    Later tokens attend to more keys. So where a sequence outgrows a bin, each bin gets an early part and a late one.
    """
    slices = [token_slice for tree in trees for token_slice in tree]
    total = sum(token_slice.length for token_slice in slices)
    order = [*range(num_bins)]
    if max(token_slice.length for token_slice in slices) * num_bins > _LONG * total:
        order += reversed(order)
    bins: list[list[TokenSlice]] = [[] for _ in range(num_bins)]
    remaining, token_slice = iter(slices), slices[0]._replace(stop=slices[0].start)
    for part, number in enumerate(order):
        room = total // len(order) + (part < total % len(order))
        while room:
            token_slice = token_slice if token_slice.length else next(remaining)
            taken = min(room, token_slice.length)
            bins[number] += [token_slice._replace(stop=token_slice.start + taken)] if taken else []
            token_slice, room = token_slice._replace(start=token_slice.start + taken), room - taken
    return bins


def capacity(load: int, most: int, multiple: int) -> int:
    """The size of a bin that has to hold `load` tokens, and in the fullest batch `most`.

    It is at least two `multiple`s, since a dimension of one entry broadcasts, and so cannot be split.
    """
    step = 1 << max(load.bit_length() - _SIGNIFICANT_BITS, 0)
    rounded = min(-(-load // step) * step, max(most, load))
    return max(-(-rounded // multiple), 2) * multiple
