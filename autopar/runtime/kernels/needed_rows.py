"""Picks rows from, or adds rows into, a tensor whose rows are split. Only those that another rank holds travel.

Every rank has the whole index, and so can tell without a message what each of the others needs. In a batch of graphs
most edges stay within one rank's nodes, and few rows travel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.all_to_all import start_rows
from autopar.runtime.kernels.derivatives import linear_map
from autopar.runtime.kernels.ops import check_indices

Edges = tuple[Sequence[int], Sequence[int]]  # where each rank's rows start, and where its entries of the index do


class _Routes(NamedTuple):
    """Which rows travel, as they do for picking. Adding is its transpose, and takes them the other way."""

    group: Group
    num_rows: int  # of this rank
    places: Tensor  # of this rank's entries among its rows. Those of another rank's row point past the end.
    foreign: Tensor  # the positions of those entries
    borrowed: Tensor  # and for each, which of the rows that arrive it needs
    lent: Tensor  # this rank's rows that the others need, rank by rank
    counts: list[list[int]]  # how many rows each rank needs of each

    def _start(self, rows: Tensor, sends: list[int], receives: list[int]) -> Callable[[], Tensor]:
        return start_rows(self.group, sends, receives, rows) if any(map(any, self.counts)) else lambda: rows

    @property
    def _ways(self) -> tuple[list[int], list[int]]:
        return [each[self.group.index] for each in self.counts], self.counts[self.group.index]

    def pick(self, rows: Tensor) -> Tensor:
        arrive = self._start(rows.index_select(0, self.lent), *self._ways)
        own = rows if len(rows) else rows.new_zeros(1, *rows.shape[1:])
        result = own.index_select(0, self.places.clamp(max=len(own) - 1))
        return result.index_copy_(0, self.foreign, arrive().index_select(0, self.borrowed))

    def add(self, entries: Tensor) -> Tensor:
        leaving = entries.new_zeros(sum(self._ways[1]), *entries.shape[1:])
        leaving.index_add_(0, self.borrowed, entries.index_select(0, self.foreign))
        arrive = self._start(leaving, *self._ways[::-1])
        sums = entries.new_zeros(self.num_rows + 1, *entries.shape[1:]).index_add_(0, self.places, entries)
        return sums[:-1].index_add_(0, self.lent, arrive())


def _work_out(index: Tensor, edges: Edges, group: Group) -> _Routes:
    (rows, entries), me, size = edges, group.index, group.size
    mine, num_rows = slice(entries[me], entries[me + 1]), rows[me + 1] - rows[me]
    if isinstance(index, _torch.FakeTensor):  # a dry run takes a tenth of the others' rows to be needed
        counts = [[rows[1] // 10 * (reader != owner) for owner in range(size)] for reader in range(size)]
        some = index.new_empty(sum(counts[me]), dtype=torch.int64)
        return _Routes(group, num_rows, index[mine], some, some, some, counts)
    check_indices(index, rows[-1], None, "The index")
    index = index.long()
    ends, lengths = index.new_tensor(rows[1:-1]), index.new_tensor(entries).diff()
    readers = torch.repeat_interleave(lengths, output_size=len(index))
    (foreign,) = (torch.bucketize(index, ends, right=True) != readers).nonzero(as_tuple=True)
    # Each row travels once to each reader, in the order of readers and then of rows.
    pairs, which = (readers[foreign] * rows[-1] + index[foreign]).unique(return_inverse=True)
    is_mine, wanted = readers[foreign] == me, pairs % rows[-1]
    owners = torch.bucketize(wanted, ends, right=True)
    counts = torch.bincount(pairs // rows[-1] * size + owners, minlength=size * size).view(size, size).tolist()
    foreign, borrowed = foreign[is_mine] - entries[me], which[is_mine] - sum(map(sum, counts[:me]))
    places = (index[mine] - rows[me]).index_fill_(0, foreign, num_rows)
    return _Routes(group, num_rows, places, foreign, borrowed, wanted[owners == me] - rows[me], counts)


def _routes(index: Tensor, edges: Edges, group: Group) -> _Routes:
    with _torch.outside_any_transform():
        return _work_out(_torch.layers_of(index)[-1], edges, group)


def pick_rows(x: Tensor, dim: int, index: Tensor, edges: Edges, group: Group) -> Tensor:
    """This rank's part of `index_select`."""
    routes = _routes(index, edges, group)
    return linear_map(x.movedim(dim, 0), routes.pick, routes.add).movedim(0, dim)


def add_rows(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float, edges: Edges, group: Group) -> Tensor:
    """This rank's part of `index_add`."""
    routes = _routes(index, edges, group)
    return x.add(linear_map(source.movedim(dim, 0), routes.add, routes.pick).movedim(0, dim), alpha=alpha)
