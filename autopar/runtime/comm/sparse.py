"""Reshards the sparse gradients of embedding tables. Only the rows that they list travel, and they stay sparse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar._torch import sparse_parts
from autopar.ir.layout import Indices, Shape, as_array, held
from autopar.ir.route import LOCAL_KINDS, Hop
from autopar.runtime.comm.collectives import Communicator, Group

Rows = tuple[Tensor, Tensor]  # positions in the first dimension, which may repeat, and the entries there


def no_rows(like: Tensor, device: torch.device | None = None) -> Tensor:
    """A sparse gradient of zeros."""
    values = torch.zeros(0, *like.shape[1:], dtype=like.dtype, device=device or like.device)
    positions = values.new_zeros(1, 0, dtype=torch.int64)
    return torch.sparse_coo_tensor(positions, values, like.shape, check_invariants=False)


def _tensor(indices: Indices, like: Tensor) -> Tensor:
    return torch.as_tensor(as_array(indices), device=like.device)


def _in_whole(x: Tensor, own: Sequence[Indices], shape: Shape) -> Rows:
    """A shard's rows, as a term of the whole tensor."""
    x = x if x.sparse_dim() == 1 else x.to_dense().to_sparse(1)
    (positions,), values = sparse_parts(x)
    positions = positions + own[0].start if isinstance(own[0], range) else _tensor(own[0], x)[positions]
    for dim in range(1, len(shape)):
        if len(own[dim]) < shape[dim]:
            wide = values.new_zeros(*values.shape[:dim], shape[dim], *values.shape[dim + 1 :])
            values = wide.index_copy_(dim, _tensor(own[dim], x), values)
    return positions, values


def _shard(rows: Rows, own: Sequence[Indices], shape: Shape) -> Tensor:
    positions, values = rows
    if isinstance(own[0], range):
        kept, positions = (positions >= own[0].start) & (positions < own[0].stop), positions - own[0].start
    else:
        mine = _tensor(own[0], values)
        kept, positions = torch.isin(positions, mine), torch.searchsorted(mine, positions)
    if len(own[0]) < shape[0]:
        positions, values = positions[kept], values[kept]
    for dim in range(1, len(shape)):
        if len(own[dim]) < shape[dim]:
            values = values.index_select(dim, _tensor(own[dim], values))
    return torch.sparse_coo_tensor(positions[None], values, [*map(len, own)], check_invariants=False)


def _from_everyone(group: Group, tables: Sequence[Rows]) -> list[Rows]:
    own = torch.tensor([len(positions) for positions, _ in tables], device=group.network.device)
    counts = group.all_gather(own, [len(tables)] * group.size).wait().view(group.size, -1).T.tolist()

    def start(x: Tensor, lengths: Sequence[int]) -> Any:
        return group.all_gather(x.contiguous().view(-1), [length * math.prod(x.shape[1:]) for length in lengths])

    pending = [[start(x, lengths) for x in rows] for rows, lengths in zip(tables, counts, strict=True)]
    return [
        (positions.wait(), values.wait().view(sum(lengths), *rows[1].shape[1:]))
        for (positions, values), rows, lengths in zip(pending, tables, counts, strict=True)
    ]


def move_sparse(network: Communicator, ways: Sequence[tuple[Sequence[Hop], Shape, Tensor]], label: str) -> list[Tensor]:
    """Each tensor comes with its hops and its whole shape. All take the same steps, and wait for them at once."""
    steps, place = ways[0][0], (network.mesh, network.coordinate)
    if not steps:
        return [x for *_, x in ways]
    tables = [_in_whole(x, held(hops[0].before, shape, *place), shape) for hops, shape, x in ways]
    # Whether the ranks hold shards or terms of a sum, the tensor is all their rows together.
    if axes := {axis for hop in steps if hop.kind not in LOCAL_KINDS for axis in hop.axes}:
        tables = _from_everyone(network.group(tuple(sorted(axes)), label), tables)
    if any(hop.kind == "mask" and network.coordinate[hop.axes[0]] for hop in steps):
        tables = [(positions[:0], values[:0]) for positions, values in tables]
    return [
        _shard(rows, held(hops[-1].after, shape, *place), shape)
        for rows, (hops, shape, _) in zip(tables, ways, strict=True)
    ]
