"""Attention on one rank's share of the query heads or of the query positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    first_head: int | None,
    heads_per_key: int,
    first_query: int,
) -> Tensor:
    """`first_head` is given where the keys come with all their heads, though the queries do not."""
    if first_head is not None:
        needed = [(first_head + head) // heads_per_key for head in range(query.shape[-3])]
        if needed[0] == needed[-1]:
            key, value = key.narrow(-3, needed[0], 1), value.narrow(-3, needed[0], 1)
        else:
            index = torch.tensor(needed, device=key.device)
            key, value = key.index_select(-3, index), value.index_select(-3, index)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": query.ndim > 2 and query.shape[-3] != key.shape[-3]}
    if causal:
        seen = min(first_query + query.shape[-2], key.shape[-2])
        key, value = key.narrow(-2, 0, seen), value.narrow(-2, 0, seen)
        if first_query:
            mask = torch.ones(query.shape[-2], seen, dtype=torch.bool, device=query.device).tril_(first_query)
    return scaled_dot_product_attention(query, key, value, mask, dropout, causal and not first_query, **options)
