"""Operators that are captured as other operators. A rewrite returns NotImplemented to keep the original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    return x if p == 0 or not train else NotImplemented


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(torch.dropout(x, p, train)) if p and train else x


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Any:
    """In training the native operator hides both its reductions over the batch and its writes to the buffers."""
    if not training:
        return NotImplemented
    dims = [0, *range(2, x.ndim)]
    per_channel = (-1, *[1] * (x.ndim - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dims, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).mean(dims, keepdim=True)
    count = x.numel() // x.shape[1]
    with torch.no_grad():
        for running, batch, weight_of_batch in (
            (running_mean, mean, momentum),
            (running_var, variance, momentum * count / max(count - 1, 1)),
        ):
            if running is not None:
                running.copy_(running * (1 - momentum) + batch.view(-1) * weight_of_batch)
    scale = (variance + eps).rsqrt()
    result = centred * (scale if weight is None else scale * weight.view(per_channel))
    return (result if bias is None else result + bias.view(per_channel)).to(x.dtype)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """Class indices stay one operator. Class probabilities are a log-softmax and a weighted sum."""
    if not target.is_floating_point() or target.shape != logits.shape:
        return NotImplemented
    dim = min(1, logits.ndim - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / logits.shape[dim]
    terms = logits.log_softmax(dim) * target
    rows = -(terms if weight is None else terms * weight.view(-1, *[1] * (logits.ndim - dim - 1))).sum(dim)
    return (rows, rows.mean(), rows.sum())[reduction]


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if beta == 1 and alpha == 1:
        return NotImplemented
    return a @ b * alpha + bias * beta if beta else a @ b * alpha


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """`cat` ignores operands of shape (0,), whatever the others' shapes."""
    kept = [x for x in tensors if x.shape != (0,)]
    if not kept or len(kept) == len(tensors):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors], kept[0].dtype)
    return torch.cat([x.to(dtype) for x in kept], dim)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.dropout.default: _dropout,
    aten.dropout_.default: _dropout_in_place,
    aten.batch_norm.default: _batch_norm,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.addmm.default: _addmm,
    aten.cat.default: _cat,
}

# For in-place operators whose out-of-place forms have no derivative: the value that they write.
WRITTEN_VALUES: dict[Any, Callable[..., Tensor]] = {
    aten.copy_.default: lambda x, source, non_blocking=False: source.to(x.device, x.dtype).expand(x.shape).clone(),
    aten.fill_.Tensor: lambda x, value: value.to(x.device, x.dtype).expand(x.shape).clone(),
    aten.fill_.Scalar: torch.full_like,
    aten.zero_.default: torch.zeros_like,
}
