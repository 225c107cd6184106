"""How a tensor lies in memory, in terms that hold for any of its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Order = tuple[int, ...] | None  # the dimensions from the outermost in memory to the innermost, unless it is row-major
Gaps = tuple[int | None, ...] | None  # by dimension, unless it is dense: 1 if it skips elements, None if it is expanded


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def strides_for(shape: Sequence[Any], order: Order, gaps: Gaps = None) -> tuple[Any, ...]:
    strides, extent = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        if (gap := gaps[dim] if gaps else 0) is not None:
            strides[dim] = extent + gap
            extent = strides[dim] * (shape[dim] if isinstance(shape[dim], torch.SymInt) else max(shape[dim], 1))
    return tuple(strides)


def order_from(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """A dimension of one entry may have any stride. It counts only where that tells kernels to work channels last."""
    if len(shape) in (4, 5) and strides_for(shape, None) != tuple(strides) == strides_for(
        shape, channels_last(len(shape))
    ):
        return channels_last(len(shape))
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    places = dict(zip(moving, sorted(moving, key=lambda dim: -strides[dim]), strict=True))
    return None if moving == [*places.values()] else tuple(places.get(dim, dim) for dim in range(len(shape)))


def order_of(x: Tensor) -> Order:
    if x.layout is not torch.strided or x.is_nested or (x.is_contiguous() and (x.ndim < 4 or x.stride(1) != 1)):
        return None
    return order_from(x.shape, x.stride())


def gaps_of(x: Tensor) -> Gaps:
    if x.layout is not torch.strided or x.is_contiguous():
        return None
    gaps: list[int | None] = [0] * x.ndim
    extent = 1
    for dim in reversed(order_of(x) or range(x.ndim)):
        if x.shape[dim] > 1:
            gaps[dim] = int(x.stride(dim) != extent) if x.stride(dim) else None
            extent = x.stride(dim) * x.shape[dim] or extent
    return tuple(gaps) if set(gaps) != {0} else None


def in_order(x: Tensor, order: Order) -> Tensor:
    """`x` with no gaps, and its dimensions in this order in memory. It is copied only if that is needed."""
    if order is None:
        return x.contiguous()
    if x.stride() == strides_for(x.shape, order):
        return x
    moved = x.permute(order).contiguous()
    return moved.view(-1).view(moved.shape).permute([order.index(dim) for dim in range(x.ndim)])


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors on one storage have a byte in common."""
    spans = [_span(x) for x in (a, b)]
    if max(span.start for span in spans) >= min(span.stop for span in spans):
        return False
    if a.itemsize != b.itemsize or not (gaps_of(a) or gaps_of(b)):
        return True
    first = min(span.start for span in spans) // a.itemsize
    marks = torch.zeros(max(span.stop for span in spans) // a.itemsize - first, dtype=torch.bool, device="cpu")
    in_a, in_b = (marks.as_strided(x.shape, x.stride(), x.storage_offset() - first) for x in (a, b))
    in_a.fill_(True)
    return bool(in_b.any())


def _span(x: Tensor) -> range:
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    return range(int(x.storage_offset()) * x.itemsize, (int(x.storage_offset()) + length) * x.itemsize)
