"""Operators that read or write at positions given by another tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autopar.ir.graph import TensorType
from autopar.rules.registry import register
from autopar.rules.rule import dims, line

aten = torch.ops.aten


def _matching(dim: int, *xs: TensorType) -> list[str]:
    """These operators do not broadcast: a dimension passes through only where all operands have it in full."""
    return dims(xs[0].ndim, [dim, *(d for d in range(xs[0].ndim) if len({x.shape[d] for x in xs}) > 1)])


@register(aten.gather.default)
def gather(x: TensorType, dim: int, index: TensorType, **options: Any) -> str | None:
    if x.ndim == 0 or x.ndim != index.ndim:
        return None
    source = _matching(dim, x, index)
    result = source.copy()
    result[dim] = "i"
    return line([source, result], [result])


@register(aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def scatter(x: TensorType, dim: int, index: TensorType, source: Any) -> str | None:
    xs = [x, index, source] if isinstance(source, TensorType) else [x, index]
    if x.ndim == 0 or any(other.ndim != x.ndim for other in xs):
        return None
    names = _matching(dim, *xs)
    return line([names] * len(xs), [names])


@register(aten.index_select.default)
def index_select(x: TensorType, dim: int, index: TensorType) -> str | None:
    if x.ndim == 0 or index.ndim == 0:
        return None
    source = dims(x.ndim, [dim])
    return line([source, ["i"]], [["i" if name == "_" else name for name in source]])


@register(aten.index.Tensor)
def index(x: TensorType, indices: Sequence[TensorType | None]) -> str | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    source = dims(x.ndim, list(given))
    kept = [name for name in source if name != "_"]
    # The indexed dimensions give way to the indices' shape, which moves to the front unless they are adjacent.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    return line([source, *[["..."]] * len(given)], [[*kept[:at], "...", *kept[at:]]])
