"""Moves tokens between dense and packed tensors. `dims` are the one or two dimensions that hold the tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autopar.runtime.comm.collectives import Group
from autopar.runtime.comm.copies import upload
from autopar.runtime.kernels.all_to_all import all_to_all
from autopar.runtime.packing.arrangement import FILLER, Arrangement


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(array), device)


def _rows(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.movedim(tuple(dims), tuple(range(len(dims)))).flatten(0, len(dims) - 1)


def _pick(rows: Tensor, index: Tensor, dims: Sequence[int], fill: float | None) -> Tensor:
    flat = index.reshape(-1)
    if fill is not None:  # the index marks with -1 what `rows` lacks
        rows = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])
        flat = flat % len(rows)
    picked = rows.index_select(0, flat).view(*index.shape, *rows.shape[1:])
    return picked.movedim(tuple(range(len(dims))), tuple(dims))


def take(x: Tensor, index: Tensor, dims: Sequence[int], fill: float | None, number: int) -> Tensor:
    """The tokens of `x` at `index`, whose shape takes the place of `dims`. It is the step's index of that `number`."""
    return _pick(_rows(x, dims), index, dims, fill)


def take_across_ranks(
    x: Tensor,
    index: Tensor,
    dims: Sequence[int],
    fill: float | None,
    number: int,
    edges: tuple[Sequence[int], Sequence[int]],
    group: Group,
    arrangement: Arrangement,
) -> Tensor:
    """`take`, where the ranks hold the tokens of `x` and of the result between these `edges`."""
    wanted, me, rows = arrangement.index(number).ravel(), group.index, _rows(x, dims)
    (sources, targets), found = edges, wanted != FILLER
    senders = np.searchsorted(sources, wanted, "right") - 1
    receivers = np.repeat(np.arange(group.size), np.diff(targets))
    mine = slice(targets[me], targets[me + 1])
    if (senders == receivers)[found].all():
        places = np.where(found[mine], wanted[mine] - sources[me], FILLER)
    else:
        sends = np.bincount(receivers[senders == me], minlength=group.size).tolist()
        receives = np.bincount(senders[mine][found[mine]], minlength=group.size).tolist()
        going = rows.index_select(0, on_device(wanted[senders == me] - sources[me], x.device))
        rows = all_to_all(going, group, sends, receives)
        # They arrive sender by sender. Those that no rank has sort first, and so get the places below zero.
        places = np.maximum(senders[mine].argsort(kind="stable").argsort() - np.count_nonzero(~found[mine]), FILLER)
    return _pick(rows, on_device(places, x.device).view(index.shape), dims, fill)
