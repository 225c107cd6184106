"""Expert parallelism: each token goes to the ranks that hold its experts, and the results come back. None is dropped.

The ranks first tell one another how many rows they have for each expert, which the host has to read. Each rank's
experts then take turns in rounds. All rounds set out at once, and each returns as soon as it has been computed.
In backward the tokens' gradients set out before the experts' own are computed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.all_to_all import start_all_to_all
from autopar.runtime.kernels.experts import Network, Sorting, checked, plain, run_network
from autopar.runtime.kernels.grouped import Deferral, ExpertGroups, needs_ends_on_host
from autopar.runtime.kernels.packed import on_device


class _Round:
    """Some experts of each rank. `counts` has the rows that each rank has for each of them, rank by rank."""

    def __init__(self, counts: Sequence[np.ndarray], group: Group, device: torch.device) -> None:
        arriving = counts[group.index]
        self.sends = [int(each[group.index].sum()) for each in counts]
        self.receives = arriving.sum(1).tolist()
        self.num_experts, self._counts = arriving.shape[1], arriving.sum(0)
        # Rows arrive in the order of their senders, and have to be in that of their experts.
        if _torch.is_faking():
            keys = torch.empty(sum(self.receives), dtype=torch.int64, device=device)
        else:
            keys = on_device(np.tile(np.arange(self.num_experts), group.size).repeat(arriving.ravel()), device)
        self.sorting = Sorting(keys, self.num_experts)

    def ends(self, tables: Sequence[Tensor]) -> Tensor:
        return torch.from_numpy(self._counts.cumsum()) if needs_ends_on_host(tables) else self.sorting.ends


def _everyones_counts(ends: Tensor, num_rows: int, group: Group) -> np.ndarray:
    counts = ends.diff(prepend=ends.new_zeros(1))
    gathered = group.all_gather(counts, [len(counts)] * group.size).wait()
    if isinstance(gathered, _torch.FakeTensor):  # a dry run spreads the rows evenly
        return np.tile(np.diff(np.arange(len(counts) + 1) * num_rows // len(counts)), (group.size, 1))
    return np.array(gathered.tolist()).reshape(group.size, -1)


def dispatched_experts(
    choices: Tensor,
    rows: Sequence[Tensor],
    tables: Sequence[Tensor],
    shared: Sequence[Tensor],
    gates: Tensor | None,
    network: Network,
    edges: Sequence[int],
    num_rounds: int,
    group: Group,
) -> Tensor:
    """`experts`, where each rank's tables start at its entry of `edges`."""
    # For each round and rank, its experts. Rows leave in this order.
    turns = [*zip(*(np.array_split(np.arange(a, b), num_rounds) for a, b in itertools.pairwise(edges)), strict=True)]
    places = np.concatenate([*itertools.chain(*turns)]).argsort()
    with _torch.outside_any_transform():
        keys = checked(plain(choices), edges[-1])
        if num_rounds > 1 and not _torch.is_faking():
            keys = on_device(places, keys.device)[keys]
        sorting = Sorting(keys, edges[-1])
        counts = _everyones_counts(sorting.ends, len(keys), group)
        rounds = [_Round([counts[:, places[each]] for each in turn], group, keys.device) for turn in turns]

    def in_rounds(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        return x.split(sizes) if num_rounds > 1 else [x]

    leaving = [in_rounds(sorting.sort_tokens(x, choices), [sum(each.sends) for each in rounds]) for x in rows]
    arriving = [
        [start_all_to_all(parts[number], group, each.sends, each.receives) for parts in leaving]
        for number, each in enumerate(rounds)
    ]
    own_tables = [in_rounds(x, [each.num_experts for each in rounds]) for x in tables]
    del leaving
    returning = []
    for number, each in enumerate(rounds):
        own = [parts[number] for parts in own_tables]
        deferral = None if _torch.is_transforming() else Deferral(own)
        xs = [each.sorting.sort(wait()) for wait in arriving[number]]
        y = run_network(network, ExpertGroups(each.sorting.keys, each.ends(own), deferral), xs, own, shared)
        returning.append(start_all_to_all(each.sorting.unsort(y), group, each.receives, each.sends))
    results = [wait() for wait in returning]
    return sorting.unsort_tokens(torch.cat(results) if num_rounds > 1 else results[0], choices, gates, network)
