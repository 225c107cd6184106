"""The grouped matmul of a mixture of experts: rows are sorted by expert, and each expert's rows stop at `ends`."""

from __future__ import annotations

import torch
from torch import Tensor

from autopar import _torch


def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor, first_row: int | None = None) -> Tensor:
    """With `first_row`, `x` holds only some of the rows, from that one on."""
    if isinstance(x, _torch.FakeTensor):
        return x @ weights[0]
    if first_row is not None:
        ends = (ends - first_row).clamp_(0, len(x))
    if all(size * x.itemsize % 16 == 0 for size in weights.shape[1:]):
        dense = weights.is_contiguous() or weights.mT.is_contiguous()
        result = torch.nn.functional.grouped_mm(x.contiguous(), weights if dense else weights.contiguous(), offs=ends)
        if result.requires_grad:  # the kernel refuses a gradient that is a view with odd strides
            result.register_hook(lambda grad: grad if grad is None else grad.contiguous())
        return result
    *parts, rest = x.tensor_split(ends.tolist())
    products = [part @ weight for part, weight in zip(parts, weights.unbind(0), strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weights.shape[2])])


def own_experts(x: Tensor, weights: Tensor, ends: Tensor, first_row: int, first_expert: int) -> Tensor:
    """The matmuls of the experts from `first_expert` on, and zeros in the others' rows: a partial sum."""
    if isinstance(x, _torch.FakeTensor):
        return x @ weights[0]
    ends = torch.nn.functional.pad((ends - first_row).clamp_(0, len(x)), (1, 0))[first_expert:][: len(weights) + 1]
    start, stop = ends[[0, -1]].tolist()
    product = grouped_mm(x[start:stop], weights, ends[1:], start) if stop > start else x[:0] @ weights[0]
    return torch.nn.functional.pad(product, (0, 0, start, len(x) - stop))
