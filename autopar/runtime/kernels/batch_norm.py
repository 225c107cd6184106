"""Batch and group norms over entries that are split between ranks. The ranks exchange statistics, never the entries."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import differentiable_gradients, summed
from autopar.runtime.kernels.statistics import gather_statistics, sum_statistics, wide_dtype

Results = tuple[Tensor, Tensor, Tensor]  # the normed input, and each channel's mean and inverse deviation


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _scaled(x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor) -> Tensor:
    """`(x - mean) * scale + shift` for each channel, in one pass."""
    return torch.native_batch_norm(x, scale, shift, mean, torch.ones_like(mean), False, 0, 0)[0] if x.numel() else x * 1


class _BatchNorm(_torch.Function):
    """Made of torch's own kernels, so it takes as many passes over memory as on one device."""

    @staticmethod
    def forward(
        ctx: _torch.Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: Group
    ) -> Results:
        zeros = x.new_zeros(x.shape[1], dtype=wide_dtype(x))
        own = _torch.batch_statistics(x, zeros) if x.numel() else (zeros, zeros)
        counts, means, variances = gather_statistics(group, zeros + len(x) * math.prod(x.shape[2:]), *own)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        inverse = ((counts * (variances + (means - mean).square())).sum(0) / count + eps).rsqrt()
        scale = inverse if weight is None else inverse * weight
        ctx.save_for_backward(x, weight, bias)
        ctx.constants = mean, inverse, scale, count, eps, group
        ctx.mark_non_differentiable(*(statistics := (mean.clone(), inverse.clone())))
        return _scaled(x, scale, zeros if bias is None else bias.to(scale.dtype), mean), *statistics

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor, *_: object) -> tuple[Tensor | None, ...]:
        (x, weight, bias), (mean, inverse, scale, count, eps, group) = ctx.saved_tensors, ctx.constants
        if torch.is_grad_enabled():
            plain = functools.partial(plain_batch_norm, eps=eps, group=group)
            return differentiable_gradients(ctx, plain, (x, weight, bias), grad)
        weight_grad = bias_grad = torch.zeros_like(mean)
        if x.numel():
            _, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward.default(
                grad, x, scale, None, None, mean, inverse, True, eps, [False, True, True]
            )
        x_grad = None
        if ctx.needs_input_grad[0]:
            along, level = sum_statistics(group, weight_grad / count, bias_grad / count)
            x_grad = _scaled(x, -scale * inverse * along, -scale * level, mean).addcmul_(grad, _per_channel(scale, x))
        return x_grad, None if weight is None else weight_grad, None if bias is None else bias_grad, None, None


def plain_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: Group | None) -> Results:
    wide, dims = x.to(wide_dtype(x)), [0, *range(2, x.ndim)]
    count = summed(wide.new_full((1,), len(x) * math.prod(x.shape[2:])), group)
    mean = summed(wide.sum(dims), group) / count
    centred = wide - _per_channel(mean, x)
    inverse = (summed(centred.square().sum(dims), group) / count + eps).rsqrt()
    result = centred * _per_channel(inverse if weight is None else inverse * weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype), mean.detach(), inverse.detach()


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: Group) -> Results:
    return (plain_batch_norm if _torch.is_transforming() else _BatchNorm.apply)(x, weight, bias, eps, group)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, group: Group) -> Tensor:
    """Each group of each row is one channel of a batch norm."""
    as_channels = x.reshape(1, len(x) * groups, x.shape[1] // max(groups, 1) * math.prod(x.shape[2:]))
    result = batch_norm(as_channels, None, None, eps, group)[0].view(x.shape)
    if weight is not None and bias is not None:
        return torch.addcmul(_per_channel(bias, x), result, _per_channel(weight, x)).to(x.dtype)
    result = result if weight is None else result * _per_channel(weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def native_group_norm(x: Tensor, *others: Any) -> Results:
    """torch's kernel takes only a contiguous input, and a plan may have changed the strides."""
    return torch.native_group_norm(x.contiguous(), *others)
