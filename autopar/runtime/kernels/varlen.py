"""torch's `varlen_attn` on a range of the packed queries, which may begin and end within a sequence.

Its kernel aligns a sequence's last query with its last key. So queries can be left out at the start as they are, and at
the end along with as many keys if the mask is causal. Under any other window, stand-ins take their place.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.all_to_all import moved_rows
from autopar.runtime.kernels.packed import on_device


class _Share(NamedTuple):
    """What a range of queries attends to. Its sequences' edges count from its own first query and key."""

    keys: range
    query_edges: np.ndarray
    key_edges: np.ndarray


def _share(queries: range, edges: Sequence[np.ndarray], settings: Sequence[Any]) -> _Share:
    (query_edges, key_edges), (causal, _, window) = edges, (*settings, None, None, None)[:3]
    first, stop = np.searchsorted(query_edges, queries.start, "right") - 1, np.searchsorted(query_edges, queries.stop)
    own, keys = query_edges[first : stop + 1].copy(), key_edges[first : stop + 1].copy()
    if not queries or len(own) < 2:
        return _Share(range(0), own[:0], keys[:0])
    own[0], beyond = queries.start, max(own[-1] - queries.stop, 0)
    left, right = window or (-1, -1)
    if causal or right == 0:
        keys[-1] = max(keys[-1] - beyond, keys[-2])
    if causal or right == 0 or left == right == -1:
        own[-1] -= beyond
    return _Share(range(keys[0], keys[-1]), own - own[0], keys - keys[0])


def _on_host(query_edges: Tensor, key_edges: Tensor | None, totals: Sequence[int], parts: int) -> list[np.ndarray]:
    if isinstance(query_edges, _torch.FakeTensor):  # a dry run takes the sequences to be equally long
        return [np.linspace(0, total, max(len(query_edges), parts + 2)).astype(int) for total in totals]
    return [np.array(x.tolist()) for x in (query_edges, query_edges if key_edges is None else key_edges)]


def _attend(query: Tensor, key: Tensor, value: Tensor, share: _Share, settings: Sequence[object]) -> Sequence[Tensor]:
    """`key` and `value` hold just the share's keys."""
    count, state = len(query), torch.zeros(2, dtype=torch.uint64, device=query.device)
    if not share.keys:
        return query * 0 + (key.sum() + value.sum()), query.new_zeros(query.shape[1], count, dtype=torch.float32), state
    if missing := max(int(share.query_edges[-1]) - count, 0):
        query = torch.nn.functional.pad(query, (0, 0, 0, 0, 0, missing))
    edges = [
        query.new_empty(len(x), dtype=torch.int32)
        if _torch.is_faking()
        else on_device(x.astype(np.int32), query.device)
        for x in share[1:]
    ]
    longest = [int(np.diff(x).max()) for x in share[1:]]
    out, log_sum, _ = _torch.varlen_operator()(query, key, value, *edges, *longest, *settings)
    return out[:count], log_sum[:, :count], state


def varlen_for_queries(
    query: Tensor, key: Tensor, value: Tensor, edges: Sequence[Any], settings: Sequence[Any], first: int, total: int
) -> Sequence[Tensor]:
    """With all keys at hand. `settings` are the operator's arguments from `is_causal` on."""
    share = _share(range(first, first + len(query)), _on_host(*edges, (total, len(key)), 1), settings)  # type: ignore[call-arg]
    key, value = (x[share.keys.start : share.keys.stop] for x in (key, value))
    return _attend(query, key, value, share, settings)


def varlen_with_needed_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edges: Sequence[Any],
    settings: Sequence[object],
    cuts: Sequence[Sequence[int]],
    group: Group,
) -> Sequence[Tensor]:
    """`cuts` say where each rank's queries start, and its keys. Only a sequence that crosses a cut sends any keys."""
    queries, held = ([range(*span) for span in itertools.pairwise(each)] for each in cuts)
    on_host = _on_host(*edges, [each[-1] for each in cuts], group.size)  # type: ignore[call-arg]
    shares = [_share(span, on_host, settings) for span in queries]
    key, value = (moved_rows(x, held, [share.keys for share in shares], group) for x in (key, value))
    return _attend(query, key, value, shares[group.index], settings)
