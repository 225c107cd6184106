"""Sums of a few rows each: bags of embeddings, and products with a sparse matrix."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from autopar import _torch

SUM, MEAN, MAX = range(3)


class Settings(NamedTuple):
    """Those of an EmbeddingBag."""

    mode: int
    by_frequency: bool
    sparse: bool
    padding_idx: int | None


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    starts: Tensor,
    ends: Tensor,
    weights: Tensor | None,
    settings: Settings,
    first_row: int | None = None,
) -> Tensor:
    """The bags between `starts` and `ends`, which follow one another. With `first_row`, a partial sum over the rows."""
    mode, by_frequency, sparse, padding_idx = settings
    if isinstance(table, _torch.FakeTensor):
        return torch.embedding_bag(table, indices, starts, per_sample_weights=weights)[0]
    first, end = (int(starts[0]), int(ends[-1])) if len(starts) else (0, 0)
    indices, weights, starts, ends = (
        indices[first:end],
        weights if weights is None else weights[first:end],
        starts - first,
        ends - first,
    )
    if not table.numel() or not len(starts):
        rows = torch.embedding(table, indices[:0], sparse=sparse)
        return (rows.sum(0) + (0 if weights is None else weights[:0].sum())).expand(len(starts), -1).clone()
    if first_row is None:
        return torch.embedding_bag(table, indices, starts, by_frequency, mode, sparse, weights, False, padding_idx)[0]
    counted = torch.ones_like(indices, dtype=torch.bool) if padding_idx is None else indices != padding_idx
    own = counted & (indices >= first_row) & (indices < first_row + len(table))
    at, own_starts = own.nonzero()[:, 0], _count_before(own)[starts].to(indices.dtype)
    own_weights = None if weights is None else weights[at]
    sums = torch.embedding_bag(table, indices[at] - first_row, own_starts, False, SUM, sparse, own_weights)[0]
    if mode == SUM:
        return sums
    before = _count_before(counted)
    return sums / (before[ends] - before[starts]).clamp_(min=1).unsqueeze(1)


def _count_before(flags: Tensor) -> Tensor:
    return torch.nn.functional.pad(flags.cumsum(0), (1, 0))


def sparse_product(matrix: Tensor, x: Tensor, num_rows: int, first_row: int = 0) -> Tensor:
    """So many rows of `matrix @ x`, from `first_row` on."""
    if num_rows < len(matrix):
        matrix = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).narrow_copy(0, first_row, num_rows)
    return torch.sparse.mm(matrix, x)
