"""Attention whose mask shows each query only the keys within a window around its own position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 16  # of a chunk, so that a GPU's kernel takes the mask's slices as they are


def chunks_around(window: Sequence[int]) -> tuple[int, int, int]:
    """The positions in a chunk, and how many chunks before and after its own a query can see."""
    size = math.ceil(max(*window, 1) / 2 / _ALIGNMENT) * _ALIGNMENT
    return size, math.ceil(window[0] / size), math.ceil(window[1] / size)


def banded_attention(
    back: int, ahead: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Keys are split and joined, since the gradient of each slice would be as large as all of them."""
    size, before, after = chunks_around((back, ahead))
    keys, values, results = key.split(size, -2), value.split(size, -2), []
    for number, (queries, rows) in enumerate(zip(query.split(size, -2), mask.split(size, -2), strict=True)):
        start, stop = max(number - before, 0), number + after + 1
        near = torch.cat(keys[start:stop], -2), torch.cat(values[start:stop], -2)
        seen = rows[..., start * size : stop * size]
        results.append(torch.ops.aten.scaled_dot_product_attention.default(queries, *near, seen, *args, **kwargs))
    return torch.cat(results, -2)
