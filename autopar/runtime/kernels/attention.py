"""Attention on one rank's shard of the query heads or of the query positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from autopar import _torch


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    first_query: int,
    first_head: int | None = None,
    heads_per_key: int = 1,
) -> Tensor:
    """`first_head` is given where the query heads are sharded and the key and value heads are replicated."""
    if first_head is not None:
        needed = [(first_head + head) // heads_per_key for head in range(query.shape[-3])]
        if needed[0] == needed[-1]:
            key, value = key.narrow(-3, needed[0], 1), value.narrow(-3, needed[0], 1)
        else:
            index = torch.tensor(needed, device="cpu").to(key.device, non_blocking=True)
            key, value = key.index_select(-3, index), value.index_select(-3, index)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": query.ndim > 2 and query.shape[-3] != key.shape[-3]}
    if causal:
        seen = min(first_query + query.shape[-2], key.shape[-2])
        if seen < key.shape[-2]:
            key, value = key.narrow(-2, 0, seen), value.narrow(-2, 0, seen)
        if first_query and query.is_cuda and seen == first_query + query.shape[-2]:
            mask, causal = _torch.causal_lower_right(query.shape[-2], seen), False
        elif first_query:
            mask = _mask_for_reversed_queries(query, seen, first_query)
            return scaled_dot_product_attention(query.flip(-2), key, value, mask, dropout, **options).flip(-2)
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options)


def _mask_for_reversed_queries(query: Tensor, num_keys: int, first_query: int) -> Tensor:
    """With the queries in reverse, an entry depends only on the sum of its indices. So one vector holds them all."""
    num_queries = query.shape[-2]
    diagonals = query.new_zeros(num_queries + num_keys)
    diagonals[first_query + num_queries :] = -torch.inf
    return diagonals.as_strided((num_queries, num_keys), (1, 1))
