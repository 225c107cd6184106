"""Softmax and norms along a dimension that is sharded over a group. Ranks exchange statistics, never the rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.runtime.comm.collectives import Group
from autopar.runtime.kernels.derivatives import differentiable_gradients, greatest, summed


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def gather_statistics(group: Group, *statistics: Tensor) -> tuple[Tensor, ...]:
    """Each statistic from every rank, along a new first dimension. All ranks then combine them in the same order."""
    mine = torch.stack(statistics)
    everyone = group.all_gather(mine.view(-1), [mine.numel()] * group.size).wait()
    return everyone.view(group.size, *mine.shape).unbind(1)


def sum_statistics(group: Group | None, *statistics: Tensor) -> tuple[Tensor, ...]:
    if group is None:
        return statistics
    mine = torch.stack(statistics)
    return group.all_reduce(mine.view(-1), owned=True).wait().view(mine.shape).unbind(0)


class _Softmax(torch.autograd.Function):
    """Softmax or log-softmax, from each rank's maximum and sum of exponentials."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, dim: int, log: bool, dtype: torch.dtype, group: Group) -> Tensor:
        wide = x.to(dtype)
        wide = wide.to(wide_dtype(wide))
        top = wide.amax(dim, keepdim=True) if x.shape[dim] else wide.sum(dim, keepdim=True) - torch.inf
        top = top.clamp_(min=torch.finfo(wide.dtype).min)
        tops, masses = gather_statistics(group, top, (wide - top).exp_().sum(dim, keepdim=True))
        top = tops.amax(0)
        mass = (masses * (tops - top).exp()).sum(0)
        result = ((wide - top).sub_(mass.log()) if log else (wide - top).exp_().div_(mass)).to(dtype)
        ctx.save_for_backward(result)
        ctx.constants = dim, log, group
        return result

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, log, group = ctx.constants
        result, grad = (x.to(wide_dtype(grad)) for x in (*ctx.saved_tensors, grad))
        total = summed((grad if log else grad * result).sum(dim, keepdim=True), group)
        return grad - result.exp() * total if log else (grad - total) * result, None, None, None, None


def softmax(x: Tensor, dim: int, log: bool, dtype: torch.dtype, group: Group) -> Tensor:
    if not _torch.is_transforming():
        return _Softmax.apply(x, dim, log, dtype, group)
    wide = x.to(dtype).to(wide_dtype(x.to(dtype)))
    wide = wide - greatest(wide, dim, group)
    mass = summed(wide.exp().sum(dim, keepdim=True), group)
    return (wide - mass.log() if log else wide.exp() / mass).to(dtype)


class _Norm(torch.autograd.Function):
    """LayerNorm or RMSNorm that saves only its input and two numbers a row."""

    @staticmethod
    def forward(ctx: _torch.Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, *constants: Any) -> Tensor:
        eps, centre, size, group = constants
        wide, width = x.to(wide_dtype(x)), x.shape[-1]
        mean = None
        if centre:
            # Squares are taken about each rank's own mean, so that a large mean cancels no digits.
            own = wide.sum(-1, keepdim=True) / max(width, 1)
            squares = (wide - own).square_().sum(-1, keepdim=True)
            widths, means, squares = gather_statistics(group, torch.full_like(own, width), own, squares)
            mean = (widths / size * means).sum(0)
            squares = (squares + widths * (means - mean).square()).sum(0)
            wide = wide - mean
        else:
            (squares,) = sum_statistics(group, wide.square().sum(-1, keepdim=True))
        scale = (squares / size + eps).rsqrt()
        result = wide * scale
        if weight is not None:
            result *= weight
        if bias is not None:
            result += bias
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.constants = constants
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: _torch.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = ctx.saved_tensors
        if torch.is_grad_enabled():
            bias = grad.new_zeros(x.shape[-1:], requires_grad=True) if ctx.needs_input_grad[2] else None  # any value
            return differentiable_gradients(ctx, lambda *xs: _plain_norm(*xs, *ctx.constants), (x, weight, bias), grad)
        *_, size, group = ctx.constants
        grad = grad.to(scale.dtype)
        normed = x * scale if mean is None else (x - mean).mul_(scale)
        product = grad * normed
        weight_grad = product.sum_to_size(x.shape[-1:]) if ctx.needs_input_grad[1] else None
        bias_grad = grad.sum_to_size(x.shape[-1:]) if ctx.needs_input_grad[2] else None
        if not ctx.needs_input_grad[0]:
            return None, weight_grad, bias_grad, None, None, None, None
        if weight is not None:
            grad, product = grad * weight, product * weight
        terms = (product,) if mean is None else (product, grad)
        along, *level = sum_statistics(group, *(term.sum(-1, keepdim=True) / size for term in terms))
        result = normed.mul_(-along).add_(grad)
        if level:
            result -= level[0]
        return result.mul_(scale), weight_grad, bias_grad, None, None, None, None


def _plain_norm(x: Tensor, *others: Any) -> Tensor:
    weight, bias, eps, centre, size, group = others
    wide = x.to(wide_dtype(x))
    if centre:
        wide = wide - summed(wide.sum(-1, keepdim=True), group) / size
    result = wide * (summed(wide.square().sum(-1, keepdim=True), group) / size + eps).rsqrt()
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool, size: int, group: Group
) -> Tensor:
    """LayerNorm with `centre`, and RMSNorm without, over a last dimension whose whole length is `size`."""
    return (_plain_norm if _torch.is_transforming() else _Norm.apply)(x, weight, bias, eps, centre, size, group)
