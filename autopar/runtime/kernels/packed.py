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


def move_tokens(x: Tensor, dim: int, number: int, combines: bool, arrangement: Arrangement) -> Tensor:
    """Dispatches a rank's own packed tokens to the ranks that compute them, or `combines` them from there again."""
    exchange = arrangement.exchange
    return exchange(x.movedim(dim, 0), number, combines).movedim(0, dim) if exchange else x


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
    (sources, targets), kind, together = edges, arrangement.indices[number], running_together(group, arrangement)
    # A dense tensor has the rows of all microbatches, while each counts its packed tokens from zero.
    first = group.index - together.index
    sources = sources[0 if kind.source else first :][: together.size + 1]
    targets = targets[0 if kind.target else first :][: together.size + 1]
    wanted = arrangement.index(number).ravel()[targets[0] : targets[-1]]
    wanted = np.where(wanted == FILLER, FILLER, np.maximum(wanted - sources[0], 0))
    if sources[0] == sources[-1]:  # a microbatch without rows has no token for its filler to copy
        wanted, fill = np.full_like(wanted, FILLER), 1 if fill is None else fill
    held, wanting = np.array(sources) - sources[0], np.array(targets) - targets[0]
    rows, places = fetch(_rows(x, dims), wanted, held, wanting, together)
    return _pick(rows, on_device(places, x.device).view(index.shape), dims, fill)


def running_together(group: Group, arrangement: Arrangement) -> Group:
    """Without the axis of the microbatches, which is the first."""
    if arrangement.shares.num_microbatches == 1:
        return group
    return group.network.group(tuple(filter(None, group.axes)), group.label)


def fetch(
    rows: Tensor, wanted: np.ndarray, sources: np.ndarray, targets: np.ndarray, group: Group
) -> tuple[Tensor, np.ndarray]:
    """Rows that include those that this rank wants, and the places of those among them.

    The ranks hold the rows between the edges `sources`, and want those in `wanted` between the edges `targets`. A row
    that a rank wants several times is sent once.
    """
    me, receivers = group.index, np.repeat(np.arange(group.size), np.diff(targets))
    senders = np.searchsorted(sources, wanted, "right") - 1
    mine, travels = slice(targets[me], targets[me + 1]), (senders != receivers) & (wanted != FILLER)
    places = np.where(wanted[mine] == FILLER, FILLER, wanted[mine] - sources[me])
    if not travels.any():
        return rows, places
    to, going = np.divmod(np.unique((receivers * sources[-1] + wanted)[travels & (senders == me)]), sources[-1])
    coming, order = np.unique(wanted[mine][travels[mine]], return_inverse=True)
    sends, receives = np.bincount(to, minlength=group.size), np.diff(np.searchsorted(coming, sources))
    sent = rows.index_select(0, on_device(going - sources[me], rows.device))
    places[travels[mine]] = len(rows) + order
    return torch.cat([rows, all_to_all(sent, group, sends.tolist(), receives.tolist())]), places
